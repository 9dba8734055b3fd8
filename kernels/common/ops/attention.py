"""Computes attention for one new token. A CTA takes one query head, or one split-KV part of that head's context.

Tensors are `[groups of threads, keys a thread holds, head_dim]`. Each group of threads keeps its own softmax over the
keys that it loads, so warps synchronise only once, at the end.

For a long context, the Hopper kernel streams all but the last few positions through its ring, as further splits.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.softmax import (
    NO_SCORE,
    WORD_RUN,
    Softmax,
    head_grid,
    merge_splits,
    publish_head,
    publish_split,
)
from kogtune.kernels.common.sync.words import to_values

_KEY_RUN = tl.constexpr(8)  # a thread loads 16 bytes of a key


@triton.jit
def attend(cta: CTA, layer: tl.tensor, position: tl.tensor, tag: tl.tensor) -> None:
    """Run the attention phase: attend to this CTA's splits, then merge each head's splits.

    The number of splits must never fall during a launch. If a split went unused and came back, its words could hold an
    old tag that has wrapped around. So the number ignores the layer's window, and streaming starts with at least as
    many splits as were in use before it.
    """
    plan: tl.constexpr = cta.plan
    heads: tl.constexpr = plan.dims.heads
    oldest = oldest_position(plan, cta.model.windows, layer, position)
    own_splits = tl.minimum(position // cta.config.split_positions + 1, plan.head_splits)
    splits = own_splits
    if plan.streamed_splits > 0 and position >= cta.config.stream_positions:
        streamed = tl.minimum(tl.maximum(tl.cdiv(position, plan.tile_keys), own_splits - 1), plan.streamed_splits)
        oldest = cta.tiles.attend_streamed(cta, layer, position, oldest, streamed, tag)  # type: ignore[attr-defined]
        own_splits, splits = 1, 1 + streamed
    share = tl.cdiv(position - oldest, own_splits)
    for task in range(cta.index.in_lane, heads * own_splits, plan.ctas):
        head, split = task % heads, task // heads
        begin = oldest + split * share
        softmax = _attend_span(cta, layer, position, head, split, begin, tl.minimum(begin + share, position), tag)
        if splits == 1:
            publish_head(cta, head, softmax, _KEY_RUN, tag)
        else:
            publish_split(cta, head, split, head_grid(cta, 1, _KEY_RUN)[2], True, softmax, tag)
    cta.exchange.end_phase()
    if plan.most_splits > 1 and splits > 1:
        if cta.index.in_lane < heads:
            merge_splits(cta, cta.index.in_lane, splits, tag)
        cta.exchange.end_phase()


@triton.jit
def oldest_position(plan: tl.constexpr, windows: tl.tensor, layer: tl.tensor, position: tl.tensor) -> tl.tensor:
    """Return the first position that the layer's sliding window includes."""
    oldest = 0
    if plan.dims.windowed:
        window = tl.load(windows + layer)
        oldest = tl.where(window > 0, tl.maximum(position + 1 - window, 0), 0)
    return oldest


@triton.jit
def receive_heads(
    cta: CTA,
    layer: tl.tensor,
    position: tl.tensor,
    source: tl.tensor,
    wanted: tl.tensor,
    dim: tl.tensor,
    tag: tl.tensor,
) -> tl.tensor:
    """Wait for this token's heads, and return a row for each `source`, after QK norm and RoPE.

    `source` numbers the query heads first, then the keys, then the values. Values are returned unchanged.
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

    offsets = cta.plan.attention.reads + source * dims.head_dim + dim
    fresh = to_values(cta.exchange.receive(offsets, tag, real & wanted))
    if dims.qk_norm:
        scale = tl.rsqrt(tl.sum(fresh * fresh, 2, keep_dims=True) / dims.head_dim + cta.model.norm_eps)
        norm_weight = tl.where(source < dims.heads, query_weight, key_weight).to(tl.float32)
        fresh = tl.where(is_value, fresh, fresh * scale * norm_weight)
    across, _ = tl.broadcast((dim + half) % dims.head_dim, source)
    partner = tl.gather(fresh, across, 2)
    return tl.where(is_value, fresh, fresh * cos + tl.where(dim < half, -partner, partner) * sin)


@triton.jit
def _attend_span(
    cta: CTA,
    layer: tl.tensor,
    position: tl.tensor,
    head: tl.tensor,
    split: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    tag: tl.tensor,
) -> Softmax:
    """Attend to the cached positions in [begin, end). Split 0 also attends to the new token."""
    dims: tl.constexpr = cta.plan.dims
    width: tl.constexpr = cta.plan.padded_head_dim
    groups: tl.constexpr = cta.layouts.threads * _KEY_RUN // width
    block: tl.constexpr = cta.config.keys_per_thread * groups
    group, held, dim = cta.layouts.grid(groups, tl.constexpr(cta.config.keys_per_thread), width, _KEY_RUN)
    kv_head = head // dims.group
    slab = (cta.index.stack_index(layer) * dims.kv_heads + kv_head).to(tl.int64) * cta.cache.capacity * dims.head_dim
    offsets = held * groups + group

    # These loads are in flight while the CTA waits for its query.
    keys, values = _load_cached(cta, slab, begin + offsets, end, dim)
    row, _, word = head_grid(cta, 4, WORD_RUN)  # the query, the key and the value
    source = tl.where(row == 0, head, dims.heads + (row - 1) * dims.kv_heads + kv_head)
    fresh = receive_heads(cta, layer, position, source, row < 3, word, tag)
    if (split == 0) & (head % dims.group == 0):
        _append_to_cache(cta, slab + position * dims.head_dim, fresh)
    query, key, value = _spread(cta, fresh)
    query *= dims.head_dim**-0.5

    takes_new = (group == 0) & (split == 0)
    softmax = Softmax(
        tl.where(takes_new, tl.sum(query * key, 2, keep_dims=True), NO_SCORE),
        takes_new.to(tl.float32),
        tl.where(takes_new, value, 0.0),
    )
    for start in range(begin, end, block):
        softmax = softmax.absorb(query, keys, values, start + offsets < end)
        keys, values = _load_cached(cta, slab, start + block + offsets, end, dim)
    return softmax.merge_rows()


@triton.jit
def _load_cached(
    cta: CTA, slab: tl.tensor, positions: tl.tensor, end: tl.tensor, dim: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Load keys and values. The fences in `grid_argmax` order this launch's earlier writes before these loads."""
    offsets = positions * cta.plan.dims.head_dim + dim
    mask = (positions < end) & (dim < cta.plan.dims.head_dim)
    keys = tl.load(cta.cache.k + slab + offsets, mask=mask, other=0.0, cache_modifier=".cg")
    return keys, tl.load(cta.cache.v + slab + offsets, mask=mask, other=0.0, cache_modifier=".cg")


@triton.jit
def _append_to_cache(cta: CTA, entry: tl.tensor, fresh: tl.tensor) -> None:
    row, _, dim = head_grid(cta, 4, WORD_RUN)
    row, dim = tl.broadcast(row, dim)
    real = dim < cta.plan.dims.head_dim
    tl.store(cta.cache.k + entry + dim, fresh, mask=real & (row == 1))
    tl.store(cta.cache.v + entry + dim, fresh, mask=real & (row == 2))


@triton.jit
def _spread(cta: CTA, fresh: tl.tensor) -> tl.tuple:
    """Give every group of threads its own copy of the query, the key and the value."""
    rows = cta.layouts.regrid(fresh.permute(1, 0, 2), _KEY_RUN)
    _, row, _ = cta.layouts.grid(1, 4, tl.constexpr(cta.plan.padded_head_dim), _KEY_RUN)
    return (
        tl.sum(tl.where(row == 0, rows, 0.0), 1, keep_dims=True),
        tl.sum(tl.where(row == 1, rows, 0.0), 1, keep_dims=True),
        tl.sum(tl.where(row == 2, rows, 0.0), 1, keep_dims=True),
    )
