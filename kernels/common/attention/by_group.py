"""Attends with all the query heads of a KV head at once. A CTA takes one `Share` after another.

The share's tiles go through the tensor cores, in each kernel's `Tiles.attend`. The last split also takes the recent
positions, in fp32. Tensors are `[query heads, keys that a thread holds, key width]`.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.attention.pages import page_tables
from kogtune.kernels.common.attention.rope import receive_heads
from kogtune.kernels.common.attention.shares import RECENT, Share, first_share, share_at, split_count
from kogtune.kernels.common.attention.softmax import NO_SCORE, WORD_RUN, Softmax, publish_heads, publish_split
from kogtune.kernels.common.cta import CTA, of_row


@triton.jit
def attend_by_group(cta: CTA, layer: tl.tensor, tag: tl.tensor) -> None:
    plan: tl.constexpr = cta.plan
    tables, dealt = page_tables(cta), 0
    for row in tl.range(plan.batch_rows, disable_licm=True):
        position = cta.position(row)
        splits = split_count(cta.config, position, plan.group_splits)
        for task in tl.range(first_share(tables, dealt), plan.dims.kv_heads * splits, plan.ctas, disable_licm=True):
            _attend_share(cta, layer, share_at(tables, layer, row, position, splits, task), tag)
        dealt += plan.dims.kv_heads * splits


@triton.jit
def _attend_share(cta: CTA, layer: tl.tensor, share: Share, tag: tl.tensor) -> None:
    dims: tl.constexpr = cta.plan.dims
    member, age, dim = _grid(cta, RECENT)
    cached, is_last = share.cached, share.split == share.splits - 1
    recent = is_last & (cached.position - age >= cached.oldest) & (member < dims.group)
    behind = tl.where(is_last, of_row(cta.batch.rows.behind, share.row), 0)

    # These loads are in flight while the CTA waits for its queries.
    keys, values = cached.load(cta, cached.position - age, recent & (age > behind), dim)
    entry = cached.offsets(cta, cached.position) + member * 0 + dim
    zeros = (member * dim * 0).to(tl.float32)
    queries = zeros
    # The sequence's earlier rows of this step aren't in the cache yet. The loop ends with the share's own row.
    for back in range(behind, -1, -1):
        queries, key, value = _receive(cta, layer, share, back, is_last, tag)
        keys, values = tl.where(age == back, key, keys), tl.where(age == back, value, values)
        appends = is_last & (back == 0) & (member == 0) & (dim < dims.head_dim)
        tl.store(cta.cache.k + entry, key, mask=appends)
        tl.store(cta.cache.v + entry, value, mask=appends)

    nothing = (member * 0).to(tl.float32)
    softmax = Softmax(nothing + NO_SCORE, nothing, zeros)
    if is_last:
        softmax = softmax.absorb(queries * dims.head_dim**-0.5, keys, tl.where(recent, values, 0.0), recent)
    softmax = softmax.merge(cta.tiles.attend(cta, share, queries))
    head, real = share.kv_head * dims.group + member, member < dims.group
    if share.splits == 1:
        publish_heads(cta, share.row, head, dim, real, softmax, tag)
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
