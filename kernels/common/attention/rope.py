"""Receives a token's query, key and value heads, and applies QK norm and RoPE. It also receives the output gates."""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.norm import as_gains
from kogtune.kernels.common.sync.words import to_values, unfused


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

    `source` numbers the query heads first, then the keys, then the values. Values are returned unchanged. No
    product is left for the compiler to fuse as it likes, so every copy of this code gives the same bits.
    """
    dims: tl.constexpr = cta.plan.dims
    half: tl.constexpr = dims.rotary_dim // 2
    real, is_value = dim < dims.head_dim, source >= dims.heads + dims.kv_heads
    angle = position * half + dim % half
    cos = tl.load(cta.cache.cos + angle, mask=dim < dims.rotary_dim, other=1.0)
    sin = tl.load(cta.cache.sin + angle, mask=dim < dims.rotary_dim, other=0.0)
    if dims.qk_norm:
        norm_weights = cta.model.qk_norm_weight + layer * 2 * dims.head_dim + dim
        query_weight = tl.load(norm_weights, mask=real, other=0.0)
        key_weight = tl.load(norm_weights + dims.head_dim, mask=real, other=0.0)

    stored = source + tl.minimum(source, dims.heads) if dims.attention_gate else source
    fresh = _receive(cta, row, stored, dim, wanted, tag)
    if dims.qk_norm:
        scale = tl.rsqrt(tl.sum(unfused(fresh * fresh), 2, keep_dims=True) / dims.head_dim + cta.model.norm_eps)
        gains = as_gains(cta, tl.where(source < dims.heads, query_weight, key_weight))
        fresh = tl.where(is_value, fresh, fresh * scale * gains)
    across, _ = tl.broadcast((dim + half) % dims.rotary_dim, source)
    partner = tl.gather(fresh, across, 2)
    return tl.where(is_value, fresh, tl.fma(fresh, cos, tl.where(dim < half, -partner, partner) * sin))


@triton.jit
def output_gates(
    cta: CTA, row: tl.tensor, head: tl.tensor, dim: tl.tensor, wanted: tl.tensor, tag: tl.tensor
) -> tl.tensor:
    """Return what multiplies the outputs of a batch row's query heads, which is 1 in a model with no gate."""
    if cta.plan.dims.attention_gate:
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
    dims: tl.constexpr = cta.plan.dims
    offsets = cta.plan.attention.reads + (row * dims.qkv_heads + stored) * dims.head_dim + dim
    return to_values(cta.exchange.receive(offsets, tag, (dim < dims.head_dim) & wanted))
