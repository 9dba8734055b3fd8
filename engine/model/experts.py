"""Reads the settings in `config.json` that describe a mixture of experts."""

from kogtune.engine.errors import KogtuneError
from kogtune.engine.model.settings import Config, Whole, count, flag, typed
from kogtune.kernels.dimensions import Experts

_MAX_EXPERTS = 1 << 16


def qwen_experts(config: Config, layers: int) -> Experts | None:
    """Return Qwen3 MoE's experts, or None if its settings leave every layer dense."""
    _refuse_shared(config)
    total, step = total_experts(config, default=128, least=0), count(config, "decoder_sparse_step", 1)
    dense = typed(config, "mlp_only_layers", list[Whole], "a list of layers", [])
    if any(layer < 0 for layer in dense):  # those past the end are allowed, because a model may be cut short
        raise KogtuneError(f"mlp_only_layers in config.json must count layers from 0, not {dense!r:.80}")
    sparse = tuple(layer for layer in range(step - 1, layers, step) if layer not in dense)
    if not total or not sparse:
        return None
    ffn, renormalised = count(config, "moe_intermediate_size", 768), flag(config, "norm_topk_prob", False)
    return Experts(total, top_k_of(config, total, default=8), ffn, sparse, renormalised)


def qwen3_5_experts(config: Config, layers: int) -> Experts:
    """Return Qwen3.5's experts. Every layer has them, and a shared one."""
    if config.get("mlp_only_layers") or count(config, "decoder_sparse_step", 1) > 1:
        raise KogtuneError("mlp_only_layers and decoder_sparse_step aren't supported in this family")
    total, shared = total_experts(config, default=256, least=1), count(config, "shared_expert_intermediate_size", 512)
    ffn = count(config, "moe_intermediate_size", 512)
    return Experts(total, top_k_of(config, total, default=8), ffn, tuple(range(layers)), shared_ffn=shared)


def granite_experts(config: Config, layers: int) -> Experts:
    _refuse_shared(config)
    total = total_experts(config, default=8, least=1)
    return Experts(total, top_k_of(config, total, default=2), count(config, "intermediate_size"), tuple(range(layers)))


def _refuse_shared(config: Config) -> None:
    for key in ("shared_expert_intermediate_size", "shared_intermediate_size"):
        if count(config, key, 0, least=0):
            raise KogtuneError(f"{key} isn't supported: this family has no shared expert")


def total_experts(config: Config, default: int | None, least: int) -> int:
    """Return the number of experts in a layer. Qwen's configs and those that transformers saves use two keys."""
    keys = [key for key in ("num_experts", "num_local_experts") if config.get(key) is not None]
    total, *others = {count(config, key, least=least, most=_MAX_EXPERTS) for key in keys} or {
        count(config, "num_experts", default)
    }
    if others:
        raise KogtuneError("config.json is inconsistent: num_experts and num_local_experts differ")
    return total


def top_k_of(config: Config, total: int, default: int | None, key: str = "num_experts_per_tok") -> int:
    if (top_k := count(config, key, default)) > total:
        raise KogtuneError(f"config.json is inconsistent: {key} is {top_k}, but it has {total} experts")
    return top_k
