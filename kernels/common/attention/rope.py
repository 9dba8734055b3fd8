"""Receives a token's query, key and value heads, and applies QK norm and RoPE. It also receives the output gates."""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.norm import as_gains
from kogtune.kernels.common.sync.words import to_values, unfused
from kogtune.kernels.hardware import GROUP_WORDS

_WORD_RUN = tl.constexpr(GROUP_WORDS)
_PAIRS_IN_THREADS = tl.constexpr(2 * 32 * GROUP_WORDS)  # in a head this wide, one thread holds both values of a pair


@triton.jit
def receive_heads(
    cta: CTA,
    layer: tl.tensor,
    row: tl.tensor,
    position: tl.tensor,
    source: tl.tensor,
    wanted: tl.tensor,
    dim: tl.tensor,
    tag: tl.tensor,
) -> tl.tensor:
    """Wait for a batch row's heads, and return one for each `source`, after QK norm and RoPE.

    `source` numbers the query heads first, then the keys, then the values, which aren't rotated. No product is left
    for the compiler to fuse as it likes, so every copy of this code gives the same bits.
    """
    dims: tl.constexpr = cta.plan.dims
    plan: tl.constexpr = cta.attention
    half: tl.constexpr = plan.rotary_dim // 2
    real, is_value = dim < plan.head_dim, source >= plan.heads + plan.kv_heads
    angle = position * dims.angles + plan.first_angle + dim % half
    cos = tl.load(cta.cache.cos + angle, mask=dim < plan.rotary_dim, other=1.0)
    sin = tl.load(cta.cache.sin + angle, mask=dim < plan.rotary_dim, other=0.0)
    if dims.qk_norm:
        norm_weights = cta.model.qk_norm_weight + layer * 2 * dims.widest_head + dim
        query_weight = tl.load(norm_weights, mask=real, other=0.0)
        key_weight = tl.load(norm_weights + dims.widest_head, mask=real, other=0.0)

    stored = source + tl.minimum(source, plan.heads) if plan.gated else source
    if plan.values_from_keys:
        stored -= tl.where(is_value, plan.kv_heads, 0)
    fresh = _receive(cta, row, stored, dim, wanted, tag)
    if dims.qk_norm:
        scale = tl.rsqrt(tl.sum(unfused(fresh * fresh), 2, keep_dims=True) / plan.head_dim + cta.model.norm_eps)
        gains = as_gains(cta, tl.where(source < plan.heads, query_weight, key_weight))
        fresh = tl.where(is_value, fresh * scale if dims.value_norm else fresh, fresh * scale * gains)
    partner = _partners(cta, fresh, source, dim)
    return tl.where(is_value, fresh, tl.fma(fresh, cos, tl.where(dim < half, -partner, partner) * sin))


@triton.jit
def _partners(cta: CTA, heads: tl.tensor, source: tl.tensor, dim: tl.tensor) -> tl.tensor:
    """Return the value that each one rotates with."""
    rotated: tl.constexpr = cta.attention.rotary_dim
    if rotated == heads.shape[2] and rotated >= _PAIRS_IN_THREADS:
        first, second = heads.reshape(heads.shape[0], heads.shape[1], 2, rotated // 2).permute(0, 1, 3, 2).split()
        return cta.layouts.regrid(tl.join(second, first).permute(0, 1, 3, 2).reshape(heads.shape), rotated, _WORD_RUN)
    else:
        across, _ = tl.broadcast((dim + rotated // 2) % rotated, source)
        return tl.gather(heads, across, 2)


@triton.jit
def output_gates(
    cta: CTA, row: tl.tensor, head: tl.tensor, dim: tl.tensor, wanted: tl.tensor, tag: tl.tensor
) -> tl.tensor:
    """Return what multiplies the outputs of a batch row's query heads, which is 1 in a model with no gate."""
    if cta.attention.gated:
        gates = _receive(cta, row, 2 * head + 1, dim, wanted, tag)
        tl.debug_barrier()  # publishing the outputs allows the gates to be overwritten
        return 1.0 / (1.0 + tl.exp(-gates))
    else:
        return 1.0


@triton.jit
def _receive(
    cta: CTA, row: tl.tensor, stored: tl.tensor, dim: tl.tensor, wanted: tl.tensor, tag: tl.tensor
) -> tl.tensor:
    """Wait for some heads, numbered as the QKV matrix gives them."""
    plan: tl.constexpr = cta.attention
    offsets = plan.reads + (row * (plan.qkv_width // plan.head_dim) + stored) * plan.head_dim + dim
    return to_values(cta.exchange.receive(offsets, tag, (dim < plan.head_dim) & wanted))
