"""From a Hugging Face `config.json` to a ModelSpec. What changes the maths and isn't built is refused by name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kogtune.engine import laneformer
from kogtune.engine.errors import KogtuneError
from kogtune.engine.settings import Config, count, positive
from kogtune.engine.spec import DTYPE_BYTES, Llama3Band, ModelSpec, Rope
from kogtune.kernels.dimensions import Dimensions

_MAX_LAYERS = 1024


def _no_windows(config: Config, layers: int) -> list[int]:
    return [0] * layers


def _mistral_windows(config: Config, layers: int) -> list[int]:
    window = count(config, "sliding_window") if config["sliding_window"] else 0
    return _by_layer_type(config, layers, window) or [window] * layers


def _qwen_windows(config: Config, layers: int) -> list[int]:
    window = count(config, "sliding_window") if config.get("use_sliding_window") and config["sliding_window"] else 0
    first = count(config, "max_window_layers", least=0) if window else 0
    return _by_layer_type(config, layers, window) or [window * (layer >= first) for layer in range(layers)]


def _by_layer_type(config: Config, layers: int, window: int) -> list[int]:
    kinds = config.get("layer_types") or []
    if not isinstance(kinds, list) or len(kinds) not in (0, layers):
        raise KogtuneError(f"layer_types in config.json must list {layers} layers")
    for kind in kinds:
        if kind not in ("full_attention", "sliding_attention"):
            raise KogtuneError(f"layers of type {kind!r} aren't supported")
    return [window * (kind == "sliding_attention") for kind in kinds]


@dataclass(frozen=True)
class Family:
    architecture: str
    windows: Callable[[Config, int], list[int]]
    defaults: Config  # as transformers fills in keys that a config leaves out
    switches: Mapping[str, str] = field(default_factory=dict)  # a flag of Dimensions, and the key that sets it
    always: tuple[str, ...] = ()  # flags of Dimensions that are always set
    delayed: bool = False  # it is Laneformer


_ATTENTION_BIAS = {"qkv_bias": "attention_bias", "out_bias": "attention_bias"}
_QWEN = {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}

FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM", _no_windows, {"max_position_embeddings": 2048}, _ATTENTION_BIAS | {"ffn_bias": "mlp_bias"}
    ),
    "mistral": Family("MistralForCausalLM", _mistral_windows, _MISTRAL),
    "qwen2": Family("Qwen2ForCausalLM", _qwen_windows, _QWEN, always=("qkv_bias",)),
    "qwen3": Family("Qwen3ForCausalLM", _qwen_windows, _QWEN | {"head_dim": 128}, _ATTENTION_BIAS, ("qk_norm",)),
    "laneformer": Family("LaneformerForCausalLM", laneformer.windows, {}, delayed=True),
    "laneformer_tp": Family("LaneformerTPForCausalLM", laneformer.windows, {}, delayed=True),
}


def read_spec(config: Config) -> ModelSpec:
    family = _family(config)
    config = {"rms_norm_eps": 1e-6, **family.defaults, **(laneformer.respelled(config) if family.delayed else config)}
    _refuse_unsupported(config)
    dtype = config.get("dtype") or config.get("torch_dtype") or "bfloat16"
    if dtype not in tuple(DTYPE_BYTES):
        raise KogtuneError(f"weights of dtype {dtype!r} aren't supported; use a bfloat16 or float16 checkpoint")
    return ModelSpec(
        dims=_dimensions(config, family),
        rope=_rope(config),
        norm_eps=positive(config, "rms_norm_eps"),
        tied=bool(config.get("tie_word_embeddings")),
        context=count(config, "max_position_embeddings"),
        dtype=dtype,
    )


def _family(config: Config) -> Family:
    name = config.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise KogtuneError(f"the architecture {name!r} isn't supported; kogtune runs {', '.join(FAMILIES)}")
    family, declared = FAMILIES[name], config.get("architectures") or []
    # The first Llama conversions spelled it LLaMAForCausalLM.
    if declared and family.architecture.lower() not in str(declared).lower():
        raise KogtuneError(f"the architecture {declared} isn't supported; use a {family.architecture} checkpoint")
    return family


def _refuse_unsupported(config: Config) -> None:
    if quantisation := config.get("quantization_config") or config.get("quantization"):
        method = quantisation.get("quant_method", "unnamed") if isinstance(quantisation, dict) else quantisation
        raise KogtuneError(f"quantisation ({method!r}) isn't supported; use a bfloat16 or float16 checkpoint")
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        raise KogtuneError(f"hidden_act {config['hidden_act']!r} isn't supported, only 'silu'")
    for key in ("rope_interleaved", "dual_chunk_attention_config"):
        if config.get(key):
            raise KogtuneError(f"{key} isn't supported")


def _dimensions(config: Config, family: Family) -> Dimensions:
    layers = count(config, "num_hidden_layers", most=_MAX_LAYERS)
    hidden, heads = count(config, "hidden_size"), count(config, "num_attention_heads")
    kv_heads = count(config, "num_key_value_heads", heads)
    head_dim = count(config, "head_dim", hidden // heads)
    if heads % kv_heads or head_dim % 2:
        raise KogtuneError(f"config.json is inconsistent: {heads} heads of {head_dim} over {kv_heads} KV heads")
    flags: dict[str, Any] = {flag: bool(config.get(key)) for flag, key in family.switches.items()}
    flags |= dict.fromkeys(family.always, True)
    dims = Dimensions(
        layers=layers,
        hidden=hidden,
        ffn=count(config, "intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        vocab=count(config, "vocab_size"),
        windows=tuple(family.windows(config, layers)),
        **flags,
    )
    return laneformer.with_delay(config, dims) if family.delayed else dims


def _rope(config: Config) -> Rope:
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if not isinstance(given, dict) or any(isinstance(value, dict) for value in given.values()):
        raise KogtuneError("RoPE settings in config.json must be one flat object for all layers")
    settings = {"original_max_position_embeddings": config.get("max_position_embeddings"), **config, **given}
    if settings.get("partial_rotary_factor") not in (None, 1):
        raise KogtuneError("partial_rotary_factor isn't supported")
    theta = positive({"rope_theta": 10000.0} | settings, "rope_theta")
    match given.get("rope_type") or given.get("type") or "default":
        case "default":
            return Rope(theta)
        case "linear":
            return Rope(theta, positive(given, "factor"))
        case "llama3":
            low, high = positive(given, "low_freq_factor"), positive(given, "high_freq_factor")
            band = Llama3Band(low, high, count(settings, "original_max_position_embeddings"))
            return Rope(theta, positive(given, "factor"), band)
        case kind:
            raise KogtuneError(f"RoPE scaling of type {kind!r} isn't supported, only 'linear' and 'llama3'")
