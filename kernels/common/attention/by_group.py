"""Attends with all the query heads of a KV head at once. A CTA takes one `Share` after another.

The share's tiles go through the tensor cores, in each kernel's `Tiles.attend`. The last split also takes the recent
positions, in fp32. Tensors are `[query heads, keys that a thread holds, key width]`.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.attention.pages import page_tables
from kogtune.kernels.common.attention.rope import receive_heads
from kogtune.kernels.common.attention.shares import RECENT, Deal, Share, first_task, packed_splits
from kogtune.kernels.common.attention.softmax import NO_SCORE, WORD_RUN, Softmax, publish_heads, publish_split
from kogtune.kernels.common.cta import CTA, of_row


@triton.jit
def attend_by_group(cta: CTA, layer: tl.tensor, tag: tl.tensor) -> None:
    plan: tl.constexpr = cta.plan
    splits = tl.cast(0, tl.int64)
    for row in tl.static_range(tl.constexpr(plan.batch_rows)):
        splits |= packed_splits(plan, cta.config, row, cta.position(row))
    deal = Deal(splits, page_tables(cta))
    for task in tl.range(first_task(cta.index), deal.count(), plan.ctas, disable_licm=True):
        owner = deal.row(task)
        _attend_share(cta, layer, deal.share(task, layer, owner, cta.position(owner)), tag)


@triton.jit
def _attend_share(cta: CTA, layer: tl.tensor, share: Share, tag: tl.tensor) -> None:
    dims: tl.constexpr = cta.plan.dims
    member, age, dim = _grid(cta, RECENT)
    cached, is_last = share.cached, share.split == share.splits - 1
    positions = cached.position - 1 - age
    recent = is_last & cached.holds(positions) & (member < dims.group)
    # These loads are in flight while the CTA waits for its queries.
    keys, values = cached.load(cta, positions, recent, dim)

    # The sequence's earlier rows of this step may not be in the cache yet, so the last split writes them too. One loop
    # handles them and its own row, which makes sure that every CTA writes the same bits.
    behind = tl.where(is_last & (cta.plan.batch_rows > 1), of_row(cta.batch.rows.behind, share.row), 0)
    zeros = (member * dim * 0).to(tl.float32)
    queries, key, value = zeros, zeros.to(keys.dtype), zeros.to(keys.dtype)
    for back in tl.range(behind, -1, -1, disable_licm=True):
        entry = cached.offsets(cta, cached.position - back) + dim
        queries, key, value = _receive(cta, layer, share, back, is_last, tag)
        appends = is_last & (cached.position - back >= cached.oldest) & (member == 0) & (dim < dims.head_dim)
        tl.store(cta.cache.k + entry + member * 0, key, mask=appends)
        tl.store(cta.cache.v + entry + member * 0, value, mask=appends)
    if behind > 0:
        tl.debug_barrier()
        keys, values = cached.load(cta, positions, recent, dim)

    nothing = (member * 0).to(tl.float32)
    softmax = Softmax(nothing + NO_SCORE, nothing, zeros)
    if is_last:
        scaled = queries * dims.attention_scale
        own = Softmax(tl.sum(scaled * key.to(tl.float32), 2, keep_dims=True), nothing + 1, value.to(tl.float32))
        softmax = own.absorb(scaled, keys, values, recent)
    softmax = softmax.merge(cta.tiles.attend(cta, share, queries))
    head, real = share.kv_head * dims.group + member, member < dims.group
    if share.splits == 1:
        publish_heads(cta, share.row, head, dim, real, softmax.output(), tag)
    else:
        publish_split(cta, share.row, head, share.split, dim, real, softmax, tag)


@triton.jit
def _receive(cta: CTA, layer: tl.tensor, share: Share, back: tl.tensor, is_last: tl.tensor, tag: tl.tensor) -> tl.tuple:
    """Wait for the queries of the row `back` before the share's, and for its key and value if the share needs them.

    The key and the value are rounded as the cache rounds them.
    """
    dims: tl.constexpr = cta.plan.dims
    dtype: tl.constexpr = cta.cache.k.dtype.element_ty
    member, part, dim = _grid(cta, 4)  # the query, the key and the value
    query = share.kv_head * dims.group + member
    source = tl.where(part == 0, query, dims.heads + (part - 1) * dims.kv_heads + share.kv_head)
    wanted = (member < dims.group) & (part < tl.where(is_last, 3, 1))
    fresh = receive_heads(cta, layer, share.row - back, share.cached.position - back, source, wanted, dim, tag)
    return (
        tl.sum(tl.where(part == 0, fresh, 0.0), 1, keep_dims=True),
        tl.sum(tl.where(part == 1, fresh, 0.0), 1, keep_dims=True).to(dtype),
        tl.sum(tl.where(part == 2, fresh, 0.0), 1, keep_dims=True).to(dtype),
    )


@triton.jit
def _grid(cta: CTA, held: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return cta.layouts.grid(tl.constexpr(cta.plan.padded_group), held, tl.constexpr(cta.plan.key_width), WORD_RUN)
