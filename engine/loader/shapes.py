"""`shape:` models: real dimensions with seeded random weights, for tuning and benchmarks with no download."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from kogtune.engine.errors import KogtuneError
from kogtune.engine.loader.rounding import round_to_nearest
from kogtune.engine.loader.schemes.registry import read_scheme
from kogtune.engine.loader.slices import embedding_name, weight_slices
from kogtune.engine.loader.source import ModelSource
from kogtune.engine.loader.views import WeightSlice
from kogtune.engine.model.quantized import Quantized
from kogtune.engine.model.settings import Config, count
from kogtune.engine.model.spec import ModelSpec
from kogtune.engine.model.weights import Weights
from kogtune.engine.structured.compiler import GrammarCompiler
from kogtune.engine.text.synthetic import SyntheticTokenizer
from kogtune.engine.text.tokenizer import ByteTokenizer, Tokenizer
from kogtune.kernels.formats import WeightFormat
from kogtune.kernels.sharding import ShardingPlan

PREFIX = "shape:"


def _sized(layers: int, hidden: int, ffn: int, heads: int, kv_heads: int, tied: bool) -> dict[str, object]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": ffn,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "tie_word_embeddings": tied,
    }


def _llama3(rope_factor: float) -> dict[str, object]:
    band = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    scaling = {"rope_type": "llama3", "factor": rope_factor, **band}
    return _LLAMA | {
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "rope_theta": 5e5,
        "rope_scaling": scaling,
    }


_LLAMA: dict[str, object] = {"model_type": "llama", "rms_norm_eps": 1e-5}
_SMOLLM2 = _LLAMA | {"vocab_size": 49152, "max_position_embeddings": 8192, "rope_theta": 1e5}
_QWEN3: dict[str, object] = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
}
_QWEN3_MOE = _QWEN3 | {
    "model_type": "qwen3_moe",
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_QWEN3_5: dict[str, object] = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "rope_theta": 1e7,
    "mtp_num_hidden_layers": 1,
}
_QWEN3_5_MOE = _QWEN3_5 | {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
_GPT_OSS: dict[str, object] = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "quantization_config": {"quant_method": "mxfp4"},
}
_GEMMA4: dict[str, object] = {
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "max_position_embeddings": 262144,
    "sliding_window": 1024,
    "attention_k_eq_v": True,
    "final_logit_softcapping": 30.0,
    "hidden_size_per_layer_input": 0,
}
_GEMMA4_MOE = _GEMMA4 | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
_LANEFORMER_SIZES = _sized(15, 3072, 12288, 32, 16, tied=False) | {
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
    "sliding_window": 2048,
    "rope_theta": 1e4,
    "rms_norm_eps": 1e-5,
}
_LANEFORMER: dict[str, object] = {
    "model_type": "laneformer",
    "num_lanes": 8,
    "broadcast_delay": 2,
    "swa_layers": list(range(10)),
    "use_comm": True,
    # The released model's values for these two are unknown. This kind of LM head needs the most exchanges.
    "use_early_comm": False,
    "lm_head_type": "replicate",
}
_BLOCKING: dict[str, object] = {
    "model_type": "mistral",
    "layer_types": 10 * ["sliding_attention"] + 5 * ["full_attention"],
}

SHAPES: dict[str, Config] = {
    "smollm2-135m": _SMOLLM2 | _sized(30, 576, 1536, 9, 3, tied=True),
    "qwen3-0.6b": _QWEN3 | _sized(28, 1024, 3072, 16, 8, tied=True),
    "llama-3.2-1b": _llama3(32.0) | _sized(16, 2048, 8192, 32, 8, tied=True),
    "qwen3-1.7b": _QWEN3 | _sized(28, 2048, 6144, 16, 8, tied=True),
    "laneformer-2b": _LANEFORMER | _LANEFORMER_SIZES,
    "laneformer-2b-blocking": _BLOCKING | _LANEFORMER_SIZES,  # the same sizes with no delay, for comparison
    "llama-3.1-8b": _llama3(8.0) | _sized(32, 4096, 14336, 32, 8, tied=False),
    "qwen3-8b": _QWEN3 | _sized(36, 4096, 12288, 32, 8, tied=False),
    "qwen3-32b": _QWEN3 | _sized(64, 5120, 25600, 64, 8, tied=False),
    "qwen3-30b-a3b": _QWEN3_MOE | _sized(48, 2048, 6144, 32, 4, tied=False),
    "qwen3.5-0.8b": _QWEN3_5 | _sized(24, 1024, 3584, 8, 2, tied=True) | {"linear_num_value_heads": 16},
    "qwen3.5-27b": _QWEN3_5 | _sized(64, 5120, 17408, 24, 4, tied=False) | {"linear_num_value_heads": 48},
    "qwen3.5-35b-a3b": _QWEN3_5_MOE | _sized(40, 2048, 512, 16, 2, tied=False) | {"linear_num_value_heads": 32},
    "gpt-oss-20b": _GPT_OSS | _sized(24, 2880, 2880, 64, 8, tied=False) | {"num_local_experts": 32},
    "gpt-oss-120b": _GPT_OSS | _sized(36, 2880, 2880, 64, 8, tied=False) | {"num_local_experts": 128},
    "gemma-4-26b-a4b": _GEMMA4_MOE | _sized(30, 2816, 2112, 16, 8, tied=True) | {"num_global_key_value_heads": 2},
    "gemma-4-31b": _GEMMA4 | _sized(60, 5376, 21504, 32, 16, tied=True) | {"num_global_key_value_heads": 4},
}


class Shape(ModelSource):
    """A model with random weights, which are generated on the device from a fixed seed."""

    random_weights = True

    def __init__(self, name: str, config: Config, chat_template: str | None = None) -> None:
        self.name, self.config, self._chat_template = name, config, chat_template

    @classmethod
    def named(cls, name: str, chat_template: str | None = None) -> ModelSource:
        if (shape := name.removeprefix(PREFIX)) not in SHAPES:
            raise KogtuneError(f"there is no shape named {shape!r}; choose from {', '.join(SHAPES)}")
        return cls(name, SHAPES[shape], chat_template)

    @cached_property
    def grammars(self) -> GrammarCompiler:
        """Return a compiler for a made-up vocabulary, so that masks cost what a real model's do and replies can end."""
        tokenizer = SyntheticTokenizer(vocab := count(self.config, "vocab_size"))
        return GrammarCompiler(tokenizer, vocab, tokenizer.special_tokens)

    def with_stored_formats(self, spec: ModelSpec) -> ModelSpec:
        if (scheme := read_scheme(self.config)) is None or (held := scheme.fused_format) is None:
            return spec
        return spec.with_formats({it.name: [held] * spec.dims.layers for it in spec.dims.matrices if it.routed})

    def check(self, spec: ModelSpec) -> None:
        """Do nothing: generated weights are never incomplete."""

    def load_weights(self, spec: ModelSpec, sharding: ShardingPlan, devices: Sequence[str]) -> list[Weights]:
        ranks = (Weights.allocate(spec, sharding, rank, device) for rank, device in enumerate(devices))
        return [_randomised(weights, spec) for weights in ranks]

    def load_tokenizer(self) -> Tokenizer:
        return ByteTokenizer(self._chat_template)


def _randomised(weights: Weights, spec: ModelSpec) -> Weights:
    """Fill a rank's weights. Every rank draws every slab, so sharding doesn't change the model."""
    like, formats = weights.embedding, spec.formats
    generator = torch.Generator(like.device).manual_seed(0)
    for weight_slice in weight_slices(weights):
        (mean, deviation), held = _distribution(weight_slice, spec), weight_slice.format_in(formats)
        for slab in weight_slice.slabs():
            values = like.new_empty(slab.stop - slab.start, *weight_slice.shape[1:])
            values.normal_(mean, deviation, generator=generator)
            weight_slice.fill(slab, _quantized(values, held) if held else values)
    return weights


def _distribution(weight: WeightSlice, spec: ModelSpec) -> tuple[float, float]:
    """Return the mean and the standard deviation of a tensor's values."""
    dims = spec.dims
    if dims.experts and weight.name == embedding_name(dims):
        # Random attention amplifies whatever a sequence's tokens have in common, until they all choose the same
        # experts. An embedding as large as all the layers' outputs together keeps the tokens apart.
        return 0.0, dims.model_layers**0.5 * dims.multipliers.residual / dims.multipliers.embedding
    if dims.experts and spec.tied and weight.name == "model.norm.weight":
        return -dims.norm_offset, 1.0  # with gains of one sign, that embedding would make the head repeat each token
    if weight.name.endswith("router.bias"):
        return 0.0, 0.01  # a larger one would favour some experts
    if weight.name.endswith(("scale", "scalar")):
        return 1.0, 0.02
    if weight.name.endswith("k_norm.weight") and dims.multipliers.attention:  # the scores keep a deviation of 1
        gain = weight.shape[0] ** -0.5 / dims.multipliers.attention
        return gain, 0.1 * gain
    if weight.name.endswith("A_log"):  # some heads remember for tens of tokens, and some for hundreds
        return -3.0, 1.0
    # Each GEMV keeps its input's scale, and the norms' gains aren't all 1, so that kernel bugs show in the logits.
    offset = 0.0 if "linear_attn" in weight.name else dims.norm_offset
    return (1.0 - offset, 0.1) if "norm" in weight.name else (0.0, weight.shape[-1] ** -0.5)


def _quantized(values: Tensor, held: WeightFormat) -> Quantized:
    """Round a slab. In a reordered format, shuffle its columns, in the same way for every slab of the same width."""
    rounded = round_to_nearest(values, held)
    if not held.reordered:
        return rounded
    order = torch.randperm(values.shape[-1], generator=torch.Generator().manual_seed(0)).to(values.device)
    return replace(rounded, codes=rounded.codes[:, order], groups=rounded.groups[order])
