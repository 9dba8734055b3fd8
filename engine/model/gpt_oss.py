"""Maps gpt-oss's `config.json` to the model description."""

from dataclasses import replace

from kogtune.engine.model.experts import top_k_of, total_experts
from kogtune.engine.model.settings import Config, count, layer_types, positive
from kogtune.kernels.activation import Activation
from kogtune.kernels.dimensions import Dimensions, Experts

DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "sliding_window": 128,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
}
_THETA = 150000
_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


def with_standard_keys(config: Config) -> Config:
    """Return the config with the RoPE settings that transformers assumes if they are missing."""
    given = config.get("rope_parameters") or config.get("rope_scaling")
    has_theta = config.get("rope_theta") or (isinstance(given, dict) and given.get("rope_theta"))
    return {**config, **({} if given else {"rope_scaling": _YARN}), **({} if has_theta else {"rope_theta": _THETA})}


def windows(config: Config, layers: int) -> list[int]:
    kinds = layer_types(config, layers, ("full_attention", "sliding_attention"))
    is_sliding = [kind == "sliding_attention" for kind in kinds] or [layer % 2 == 0 for layer in range(layers)]
    return [count(config, "sliding_window") if slides else 0 for slides in is_sliding]


def experts(config: Config, layers: int) -> Experts:
    total, ffn = total_experts(config, default=128, least=1), count(config, "intermediate_size")
    return Experts(total, top_k_of(config, total, default=4), ffn, tuple(range(layers)), biased=True)


def finish(config: Config, dims: Dimensions) -> Dimensions:
    slope, limit = positive(config, "swiglu_alpha", 1.702), positive(config, "swiglu_limit", 7.0)
    return replace(dims, activation=Activation(slope, shift=1.0, limit=limit))
