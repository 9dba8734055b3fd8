"""Receives a token's query, key and value heads, and applies QK norm and RoPE."""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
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
    half: tl.constexpr = dims.head_dim // 2
    real, is_value = dim < dims.head_dim, source >= dims.heads + dims.kv_heads
    angle = position * half + dim % half
    cos = tl.load(cta.cache.cos + angle, mask=real, other=0.0)
    sin = tl.load(cta.cache.sin + angle, mask=real, other=0.0)
    if dims.qk_norm:
        norm_weights = cta.model.qk_norm_weight + layer * 2 * dims.head_dim + dim
        query_weight = tl.load(norm_weights, mask=real, other=0.0)
        key_weight = tl.load(norm_weights + dims.head_dim, mask=real, other=0.0)

    offsets = cta.plan.attention.reads + (row * (dims.heads + 2 * dims.kv_heads) + source) * dims.head_dim + dim
    fresh = to_values(cta.exchange.receive(offsets, tag, real & wanted))
    if dims.qk_norm:
        scale = tl.rsqrt(tl.sum(unfused(fresh * fresh), 2, keep_dims=True) / dims.head_dim + cta.model.norm_eps)
        norm_weight = tl.where(source < dims.heads, query_weight, key_weight).to(tl.float32)
        fresh = tl.where(is_value, fresh, fresh * scale * norm_weight)
    across, _ = tl.broadcast((dim + half) % dims.head_dim, source)
    partner = tl.gather(fresh, across, 2)
    return tl.where(is_value, fresh, tl.fma(fresh, cos, tl.where(dim < half, -partner, partner) * sin))
