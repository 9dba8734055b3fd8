"""Attends in fp32 with plain loads, for a kernel of one batch row. A CTA takes one split of one query head.

Tensors are `[groups of threads, keys a thread holds, head_dim]`. Each group of threads keeps its own softmax over the
keys that it loads, so warps synchronise only once, at the end.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.attention.pages import PAGE_SIZE, CachedHead, load_entries, page_tables, within_entry
from kogtune.kernels.common.attention.rope import output_gates, receive_heads
from kogtune.kernels.common.attention.shares import split_count
from kogtune.kernels.common.attention.softmax import (
    NO_SCORE,
    WORD_RUN,
    Softmax,
    head_grid,
    publish_heads,
    publish_split,
    sink_of,
)
from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.sync.cta_index import first_task

_KEY_RUN = tl.constexpr(8)  # a thread loads 16 bytes of a key


@triton.jit
def attend_by_head(cta: CTA, layer: tl.tensor, tag: tl.tensor) -> None:
    plan: tl.constexpr = cta.attention
    position = cta.position(0)
    splits = split_count(plan, cta.config, position, plan.head_splits)
    for task in tl.range(first_task(cta.index), plan.heads * splits, plan.ctas, disable_licm=True):
        head, split = task % plan.heads, task // plan.heads
        cached = page_tables(cta).head(plan, layer, 0, head // plan.group, position)
        softmax, fresh = _attend_split(cta, layer, cached, head, split, splits, tag)
        dim = cta.layouts.head_columns(tl.constexpr(plan.padded_head_dim))
        if splits == 1:
            publish_heads(cta, 0, head, dim, True, softmax.output() * output_gates(cta, 0, head, dim, True, tag), tag)
        else:
            publish_split(cta, 0, head, split, dim, True, softmax, tag)
        if (split == 0) & (head % plan.group == 0):  # after publishing, as nothing waits for this
            _append_to_cache(cta, cached.offsets(cta, position), fresh)


@triton.jit
def _attend_split(
    cta: CTA, layer: tl.tensor, cached: CachedHead, head: tl.tensor, split: tl.tensor, splits: tl.tensor, tag: tl.tensor
) -> tuple[Softmax, tl.tensor]:
    """Attend to every `splits`-th block of the cache, and in split 0 to the new token. Also return its heads."""
    plan: tl.constexpr = cta.attention
    width: tl.constexpr = cta.attention.padded_head_dim
    groups: tl.constexpr = cta.layouts.threads * _KEY_RUN * plan.key_loads // width
    keys_held: tl.constexpr = cta.config.keys_per_thread // plan.key_loads
    block: tl.constexpr = keys_held * groups
    group, held, dim = cta.layouts.grid(groups, keys_held, width, _KEY_RUN)
    begin, offsets = (cached.oldest // block + split) * block, held * groups + group

    # These loads are in flight while the CTA waits for its query.
    keys, values = _load_block(cta, cached, begin, offsets, dim)
    if cta.plan.dims.sinks:
        sink = sink_of(cta, layer, head, split == 0)
    row, _, word = head_grid(cta, 4, WORD_RUN)  # the query, the key and the value
    source = tl.where(row == 0, head, plan.heads + (row - 1) * plan.kv_heads + head // plan.group)
    fresh = receive_heads(cta, layer, 0, cached.position, source, row < 3, word, tag)
    shared = cta.layouts.share_rows(fresh)
    query, key = cta.layouts.shared_row(shared, 0, dim) * plan.scale, cta.layouts.shared_row(shared, 1, dim)
    value = cta.layouts.shared_row(shared, 2, dim)

    takes_new = (group == 0) & (split == 0)
    softmax = Softmax(
        tl.where(takes_new, tl.sum(query * key, 2, keep_dims=True), NO_SCORE),
        takes_new.to(tl.float32),
        tl.where(takes_new, value, 0.0),
    )
    for start in range(begin, cached.position, splits * block):
        softmax = softmax.absorb(query, keys, values, cached.holds(start + offsets))
        keys, values = _load_block(cta, cached, (start + splits * block) & -block, offsets, dim)
    softmax = _merge_groups(cta, softmax)
    if cta.plan.dims.sinks:
        softmax = softmax.merge(sink)
    return softmax, fresh


@triton.jit
def _load_block(
    cta: CTA, cached: CachedHead, start: tl.tensor, offsets: tl.tensor, dim: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Load an aligned block. The keys of a page share one look at the page table, and lie at fixed offsets in it."""
    first = cached.offsets(cta, start | offsets & -PAGE_SIZE)
    within = (offsets & PAGE_SIZE - 1) * cta.attention.plane_width + within_entry(cta, dim)
    return load_entries(cta, first, within, cached.holds(start + offsets) & (dim < cta.attention.head_dim))


@triton.jit
def _append_to_cache(cta: CTA, entry: tl.tensor, fresh: tl.tensor) -> None:
    row, _, dim = head_grid(cta, 4, WORD_RUN)
    row, dim = tl.broadcast(row, dim)
    real = dim < cta.attention.head_dim
    tl.store(cta.cache.k + entry + within_entry(cta, dim), fresh, mask=real & (row == 1))
    tl.store(cta.cache.v + entry + within_entry(cta, dim), fresh, mask=real & (row == 2))


@triton.jit
def _merge_groups(cta: CTA, softmax: Softmax) -> Softmax:
    """Merge within each warp, and then give every thread all the warps' results for its `head_columns`.

    Three of Triton's sums across warps would take ten barriers.
    """
    layouts = cta.layouts
    width: tl.constexpr = softmax.weighted.shape[2]
    warps: tl.constexpr = layouts.threads // layouts.warp_size
    by_warp = [layouts.by_warp(part, width, _KEY_RUN) for part in (softmax.top, softmax.total, softmax.weighted)]
    merged = Softmax(*by_warp).merge_along(1)
    shared = [layouts.share_rows(part) for part in (merged.top, merged.total, merged.weighted)]
    return Softmax(*[layouts.every_row(part, warps, width) for part in shared]).merge_along(1)
