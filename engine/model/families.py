"""Builds a `ModelSpec` from a Hugging Face `config.json`.

A setting that changes the maths and isn't implemented raises an error that names it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kogtune.engine.errors import KogtuneError
from kogtune.engine.model import gemma4, gpt_oss, laneformer
from kogtune.engine.model.deltanet import qwen_deltanet, qwen_mtp_problem
from kogtune.engine.model.experts import granite_experts, qwen3_5_experts, qwen_experts
from kogtune.engine.model.rope import read_rope, rotary_dim
from kogtune.engine.model.settings import Config, count, flag, layer_types, positive, typed
from kogtune.engine.model.spec import DTYPE_NAMES, DType, ModelSpec, Rope
from kogtune.kernels.dimensions import Dimensions, Experts, Multipliers
from kogtune.kernels.states import DeltaNet

_MAX_LAYERS = 1024


def _no_windows(config: Config, layers: int) -> list[int]:
    return [0] * layers


def _mistral_windows(config: Config, layers: int) -> list[int]:
    window = count(config, "sliding_window", 0, least=0)
    return _by_layer_type(config, layers, window) or [window] * layers


def _qwen_windows(config: Config, layers: int) -> list[int]:
    window = count(config, "sliding_window", 0, least=0) if flag(config, "use_sliding_window", False) else 0
    first = count(config, "max_window_layers", least=0) if window else 0
    return _by_layer_type(config, layers, window) or [window * (layer >= first) for layer in range(layers)]


def _qwen_moe_windows(config: Config, layers: int) -> list[int]:
    """Return one window for every layer: unlike Qwen3, this family has no `max_window_layers`."""
    return [count(config, "sliding_window", 0, least=0) if flag(config, "use_sliding_window", False) else 0] * layers


def _by_layer_type(config: Config, layers: int, window: int) -> list[int]:
    """Return each layer's window as `layer_types` gives it, or an empty list if the config has no such list."""
    kinds = layer_types(config, layers, ("full_attention", "sliding_attention"))
    return [window * (kind == "sliding_attention") for kind in kinds]


def _granite_multipliers(config: Config) -> Multipliers:
    return Multipliers(
        embedding=positive(config, "embedding_multiplier", 1.0),
        attention=positive(config, "attention_multiplier"),
        residual=positive(config, "residual_multiplier", 1.0),
        logits=1 / positive(config, "logits_scaling", 1.0),
    )


@dataclass(frozen=True)
class Family:
    """How to read the configs of one `model_type`."""

    architectures: tuple[str, ...]
    windows: Callable[[Config, int], list[int]]  # returns each layer's sliding window; 0 is full attention
    defaults: Config  # the values that transformers gives to missing keys
    switches: Mapping[str, str] = field(default_factory=dict)  # maps a flag of Dimensions to its config key
    always: tuple[str, ...] = ()  # flags of Dimensions that this family always sets
    with_standard_keys: Callable[[Config], Config] = lambda config: config  # runs before anything else is read
    finish: Callable[[Config, Dimensions], Dimensions] = lambda _, dims: dims  # adds what only this family has
    global_rope: Callable[[Config], Rope | None] = lambda _: None
    experts: Callable[[Config, int], Experts | None] | None = None  # takes the config and the number of layers
    multipliers: Callable[[Config], Multipliers] | None = None
    deltanet: Callable[[Config, int], DeltaNet | None] | None = None
    norm_offset: float = 0.0
    mtp_problem: Callable[[Config], str | None] = lambda _: "its family has none"
    end_markers: tuple[str, ...] = ()  # tokens that end a reply, although the configs leave them out


_ATTENTION_BIAS = {"qkv_bias": "attention_bias", "out_bias": "attention_bias"}
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_MISTRAL = Family(
    ("MistralForCausalLM", "MinistralForCausalLM"),  # transformers saves a Mistral with layer_types as Ministral
    _mistral_windows,
    {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
)
_LLAMA_BIASES = _ATTENTION_BIAS | {"ffn_bias": "mlp_bias"}
_QWEN3_5 = Family(
    ("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"),
    _no_windows,
    {"max_position_embeddings": 32768, "num_key_value_heads": 4, "head_dim": 256, "partial_rotary_factor": 0.25},
    _ATTENTION_BIAS,
    ("qk_norm", "attention_gate"),
    deltanet=qwen_deltanet,
    norm_offset=1.0,
    mtp_problem=qwen_mtp_problem,
    end_markers=("<|im_end|>",),
)
_QWEN3_5_MOE = replace(
    _QWEN3_5,
    architectures=("Qwen3_5MoeForConditionalGeneration", "Qwen3_5MoeForCausalLM"),
    defaults={**_QWEN3_5.defaults, "num_key_value_heads": 2},
    experts=qwen3_5_experts,
)
_GEMMA4 = Family(
    ("Gemma4ForConditionalGeneration", "Gemma4ForCausalLM"),
    gemma4.windows,
    gemma4.DEFAULTS,
    _ATTENTION_BIAS,
    ("qk_norm", "value_norm", "branch_norms", "layer_scales"),
    with_standard_keys=gemma4.with_standard_keys,
    finish=gemma4.finish,
    global_rope=gemma4.global_rope,
    experts=gemma4.experts,
    end_markers=("<turn|>", "<|tool_response>"),
)
_LANEFORMER = Family(
    ("LaneformerForCausalLM",),
    laneformer.windows,
    {},
    with_standard_keys=laneformer.with_standard_keys,
    finish=laneformer.with_delay,
)

FAMILIES = {
    "llama": Family(("LlamaForCausalLM",), _no_windows, {"max_position_embeddings": 2048}, _LLAMA_BIASES),
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "qwen2": Family(("Qwen2ForCausalLM",), _qwen_windows, _QWEN, always=("qkv_bias",)),
    "qwen3": Family(("Qwen3ForCausalLM",), _qwen_windows, _QWEN | {"head_dim": 128}, _ATTENTION_BIAS, ("qk_norm",)),
    "qwen3_moe": Family(
        ("Qwen3MoeForCausalLM",),
        _qwen_moe_windows,
        {"max_position_embeddings": 32768, "num_key_value_heads": 4, "sliding_window": 4096},
        _ATTENTION_BIAS,
        ("qk_norm",),
        experts=qwen_experts,
    ),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5_MOE,
    "qwen3_5_moe_text": _QWEN3_5_MOE,
    "granitemoe": Family(
        ("GraniteMoeForCausalLM",),
        _no_windows,
        {"max_position_embeddings": 2048, "attention_multiplier": 1.0},
        _ATTENTION_BIAS,
        experts=granite_experts,
        multipliers=_granite_multipliers,
    ),
    "gpt_oss": Family(
        ("GptOssForCausalLM",),
        gpt_oss.windows,
        gpt_oss.DEFAULTS,
        _ATTENTION_BIAS,
        ("sinks",),
        with_standard_keys=gpt_oss.with_standard_keys,
        finish=gpt_oss.finish,
        experts=gpt_oss.experts,
        end_markers=("<|call|>", "<|return|>"),
    ),
    "gemma4": _GEMMA4,
    "gemma4_text": _GEMMA4,
    "laneformer": _LANEFORMER,
    "laneformer_tp": replace(_LANEFORMER, architectures=("LaneformerTPForCausalLM",)),
}


def read_spec(config: Config, stored_dtype: Callable[[], DType] = lambda: "bfloat16") -> ModelSpec:
    """Return the spec that a config describes, or raise if kogtune can't run the model.

    `stored_dtype` opens the weights to find their dtype, so it is called only if the config's dtype is "auto".
    """
    family = family_of(config)
    config = {"rms_norm_eps": 1e-6, **family.defaults, **family.with_standard_keys(text_config(config))}
    _refuse_unsupported(config)
    dims, (rope, context) = _dimensions(config, family), read_rope(config)
    return ModelSpec(
        dims=dims,
        rope=rope,
        norm_eps=positive(config, "rms_norm_eps"),
        tied=flag(config, "tie_word_embeddings", False),
        context=context,
        dtype=_dtype(config) or stored_dtype(),
        global_rope=family.global_rope(config),
    )


def text_config(config: Config) -> Config:
    """Return a multimodal config with its text model's settings at the top level, and any other config as it is."""
    text = typed(config, "text_config", dict[str, Any], "an object", {})
    own = {
        key: value for key, value in text.items() if key not in ("model_type", "architectures") and value is not None
    }
    tied = {"tie_word_embeddings": True} if flag(config, "tie_word_embeddings", False) else {}
    return {**config, **own, **tied} if text else config


def family_of(config: Config) -> Family:
    name = config.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise KogtuneError(f"the architecture {name!r} isn't supported; kogtune runs {', '.join(FAMILIES)}")
    family, declared = FAMILIES[name], config.get("architectures") or []
    # The first Llama conversions wrote LLaMAForCausalLM, so ignore case.
    if declared and not any(known.lower() in str(declared).lower() for known in family.architectures):
        raise KogtuneError(f"the architecture {declared} isn't supported; use a {family.architectures[0]} checkpoint")
    return family


def _dtype(config: Config) -> DType | None:
    """Return the config's dtype, or None for "auto". As in transformers, `dtype` overrides the older `torch_dtype`."""
    given = {key: str(config[key]).removeprefix("torch.") for key in ("dtype", "torch_dtype") if config.get(key)}
    for key, name in given.items():
        if name in DTYPE_NAMES:
            return DTYPE_NAMES[name]
        if name != "auto":
            raise KogtuneError(f"weights of {key} {name!r:.80} aren't supported; use a bfloat16 or float16 checkpoint")
    return None if given else "bfloat16"


def _refuse_unsupported(config: Config) -> None:
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise KogtuneError(f"hidden_act {config['hidden_act']!r} isn't supported, only 'silu'")
    if flag(config, "rope_interleaved", False):
        raise KogtuneError("rope_interleaved isn't supported")
    if config.get("dual_chunk_attention_config"):
        raise KogtuneError("dual_chunk_attention_config isn't supported")


def _dimensions(config: Config, family: Family) -> Dimensions:
    layers = count(config, "num_hidden_layers", most=_MAX_LAYERS)
    hidden, heads = count(config, "hidden_size"), count(config, "num_attention_heads")
    kv_heads = count(config, "num_key_value_heads", heads)
    head_dim = count(config, "head_dim", hidden // heads)
    if heads % kv_heads or head_dim % 2:
        raise KogtuneError(f"config.json is inconsistent: {heads} heads of {head_dim} over {kv_heads} KV heads")
    flags: dict[str, Any] = {name: flag(config, key, False) for name, key in family.switches.items()}
    flags |= dict.fromkeys(family.always, True)
    experts = family.experts(config, layers) if family.experts else None
    dims = Dimensions(
        layers=layers,
        hidden=hidden,
        ffn=0 if experts and len(experts.layers) == layers else count(config, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab=count(config, "vocab_size"),
        windows=tuple(family.windows(config, layers)),
        experts=experts,
        multipliers=family.multipliers(config) if family.multipliers else Multipliers(),
        deltanet=family.deltanet(config, layers) if family.deltanet else None,
        unrotated=head_dim - rotary_dim(config, head_dim, "partial_rotary_factor" in family.defaults),
        norm_offset=family.norm_offset,
        **flags,
    )
    return family.finish(config, dims)
