"""Maps the `config.json` of Gemma 4's text model to the model description."""

from dataclasses import replace
from math import frexp, ldexp
from typing import Any

from kogtune.engine.errors import KogtuneError
from kogtune.engine.model.experts import top_k_of, total_experts
from kogtune.engine.model.rope import read_rope
from kogtune.engine.model.settings import Config, Whole, count, flag, layer_types, positive, typed
from kogtune.engine.model.spec import Rope
from kogtune.kernels.activation import GEGLU
from kogtune.kernels.attention import GlobalHeads
from kogtune.kernels.dimensions import Dimensions, Experts, Multipliers

DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 512,
    "tie_word_embeddings": True,
}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_ROPES = {
    _SLIDING: {"rope_theta": 1e4},
    _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_PERIOD = 6  # by default, the last of every six layers is global
_BFLOAT16_BITS = 8


def with_standard_keys(config: Config) -> Config:
    """Refuse the variants that have other maths. Return the config with the sliding layers' RoPE in the usual place."""
    if count(config, "hidden_size_per_layer_input", 256, least=0):
        raise KogtuneError("per-layer embeddings (hidden_size_per_layer_input), as in E2B and E4B, aren't supported")
    if count(config, "num_kv_shared_layers", 0, least=0):
        raise KogtuneError("layers that share keys and values (num_kv_shared_layers) aren't supported")
    if config.get("use_bidirectional_attention") == "all":
        raise KogtuneError("use_bidirectional_attention 'all' isn't supported")
    if (activation := config.get("hidden_activation") or "gelu_pytorch_tanh") != "gelu_pytorch_tanh":
        raise KogtuneError(f"hidden_activation {activation!r:.80} isn't supported, only 'gelu_pytorch_tanh'")
    if config.get("rope_scaling"):
        raise KogtuneError("rope_scaling isn't supported in this family; edit each type of layer in rope_parameters")
    ropes = typed(config, "rope_parameters", dict[str, dict[str, Any]], "an object for each type of layer", _ROPES)
    if missing := _ROPES.keys() - ropes.keys():
        raise KogtuneError(f"rope_parameters in config.json lacks {min(missing)}")
    return {**config, "rope_parameters": ropes[_SLIDING], "global_rope": ropes[_FULL]}


def windows(config: Config, layers: int) -> list[int]:
    """As in transformers, the last layer is global whatever the config says."""
    kinds = layer_types(config, layers, _ROPES)
    is_sliding = [kind == _SLIDING for kind in kinds] or [(layer + 1) % _PERIOD > 0 for layer in range(layers)]
    return [count(config, "sliding_window") if slides else 0 for slides in is_sliding[:-1]] + [0]


def experts(config: Config, layers: int) -> Experts | None:
    """The dense FFN beside the experts counts as a shared expert."""
    if not flag(config, "enable_moe_block", False):
        return None
    total, ffn = total_experts(config, default=None, least=1), count(config, "moe_intermediate_size")
    top_k, shared = top_k_of(config, total, default=None, key="top_k_experts"), count(config, "intermediate_size")
    return Experts(total, top_k, ffn, tuple(range(layers)), shared_ffn=shared, own_norms=True, scaled=True)


def finish(config: Config, dims: Dimensions) -> Dimensions:
    fraction, exponent = frexp(dims.hidden**0.5)  # the model was trained with this factor rounded to bfloat16
    embedding = ldexp(round(ldexp(fraction, _BFLOAT16_BITS)), exponent - _BFLOAT16_BITS)
    cap = "final_logit_softcapping"
    return replace(
        dims,
        multipliers=Multipliers(embedding, attention=1.0, router=dims.hidden**-0.5),
        activation=GEGLU,
        global_heads=_global_heads(config, dims),
        logit_cap=None if config.get(cap) is None else positive(config, cap),
    )


def global_rope(config: Config) -> Rope:
    settings = config["global_rope"]
    if settings.get("rope_type") == "proportional":
        share = positive(settings, "partial_rotary_factor", 1.0)
        return Rope(positive(settings, "rope_theta"), positive(settings, "factor", 1.0), turning_share=share)
    if positive(settings, "partial_rotary_factor", 1.0) != 1:
        raise KogtuneError("in global layers, partial_rotary_factor is supported only with rope_type 'proportional'")
    return read_rope({**config, "rope_parameters": settings})[0]


def _global_heads(config: Config, dims: Dimensions) -> GlobalHeads:
    """Read Google's two keys, or the `per_layer_config` that transformers saves in their place."""
    values_from_keys = flag(config, "attention_k_eq_v", False)
    kv_heads = count(config, "num_global_key_value_heads", dims.kv_heads) if values_from_keys else dims.kv_heads
    head_dim = count(config, "global_head_dim", 512)
    if config.get("per_layer_config") is not None:
        by_layer = typed(config, "per_layer_config", dict[Whole, dict[str, Any]], "an object for each layer")
        own = by_layer.get(dims.layers - 1, {})
        differs = any(by_layer.get(layer, {}) != ({} if window else own) for layer, window in enumerate(dims.windows))
        if differs or own.keys() - {"head_dim", "num_key_value_heads"}:
            raise KogtuneError("per_layer_config is supported only for the heads of all the global layers alike")
        kv_heads, head_dim = count(own, "num_key_value_heads", dims.kv_heads), count(own, "head_dim", dims.head_dim)
    if dims.heads % kv_heads:
        raise KogtuneError(f"config.json is inconsistent: {dims.heads} heads over {kv_heads} global KV heads")
    if head_dim % dims.head_dim:
        raise KogtuneError(f"global heads of {head_dim} aren't supported, only multiples of head_dim {dims.head_dim}")
    return GlobalHeads(kv_heads, head_dim, values_from_keys)
