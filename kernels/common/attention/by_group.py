"""Attends with all the query heads of a KV head at once. A CTA takes one `Share` after another.

The share's tiles go through the tensor cores, in each kernel's `Tiles.attend`. The last split also takes the row's
own position and a batch's recent ones, in fp32. Tensors are `[query heads, keys that a thread holds, key width]`.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.attention.pages import page_tables, within_entry
from kogtune.kernels.common.attention.rope import output_gates, receive_heads
from kogtune.kernels.common.attention.shares import Share, deal_shares
from kogtune.kernels.common.attention.softmax import NO_SCORE, WORD_RUN, Softmax, publish_heads, publish_split, sink_of
from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.step_state import of_row
from kogtune.kernels.common.sync.cta_index import first_task


@triton.jit
def attend_by_group(cta: CTA, layer: tl.tensor, tag: tl.tensor) -> None:
    deal = deal_shares(cta.attention, cta.config, cta.each_position(), cta.batch.continuing)
    for task in tl.range(first_task(cta.index), deal.count(), cta.plan.ctas, disable_licm=True):
        owner = deal.row(task)
        share = deal.share(task, page_tables(cta), layer, owner, cta.position(owner))
        if cta.attention.shared_rows > 1 and share.rows > 1:
            _attend_for_rows(cta, layer, share, tag)
        else:
            _attend_for_row(cta, layer, share, tag)


@triton.jit
def _attend_for_row(cta: CTA, layer: tl.tensor, share: Share, tag: tl.tensor) -> None:
    plan: tl.constexpr = cta.attention
    member, age, dim = _grid(cta, max(plan.recent // plan.key_loads, 1))
    cached, is_last = share.cached, share.split == share.splits - 1
    positions = cached.position - 1 - age
    recent = is_last & cached.holds(positions) & (member < plan.group)
    # These loads are in flight while the CTA waits for its queries, or only reach L2 if they would spill.
    loads_early: tl.constexpr = plan.recent > 0 and plan.loads_early
    if loads_early:
        keys, values = cached.load(cta, positions, recent, dim)
    elif plan.recent > 0:
        cached.prefetch(cta, cached.position - 1 - member, is_last & (member < plan.recent), dim)
    state = cta.tiles.begin_share(cta, share)

    # The sequence's earlier rows of this step may not be in the cache yet, so the last split writes them too. Each
    # member takes the key and value of one row. They all run the same code, so every CTA writes the same bits.
    behind, back = 0, 0
    if plan.batch_rows > 1:
        behind = tl.where(is_last, of_row(cta.batch.rows.behind, share.row), 0)
        back = tl.where(member <= behind, member, 0)
    entry = cached.offsets(cta, cached.position - back) + within_entry(cta, dim) + member * 0
    appends = is_last & (member <= behind) & (cached.position - back >= cached.oldest) & (dim < plan.head_dim)
    head, real = share.kv_head * plan.group + member, member < plan.group
    if cta.plan.dims.sinks:
        sink = sink_of(cta, layer, head, real)
    queries, key, value = _receive(cta, layer, share, back, is_last, tag)
    tl.store(cta.cache.k + entry, key, mask=appends)
    tl.store(cta.cache.v + entry, value, mask=appends)
    if plan.batch_rows > 1 and behind > 0:
        tl.debug_barrier()
        if loads_early:
            keys, values = cached.load(cta, positions, recent, dim)
        key, value = cached.load(cta, cached.position + member * 0, member < plan.group, dim)

    nothing = (member * 0).to(tl.float32)
    softmax = Softmax(nothing + NO_SCORE, nothing, (member * dim * 0).to(tl.float32))
    if is_last:
        scaled = queries * plan.scale
        softmax = Softmax(tl.sum(scaled * key.to(tl.float32), 2, keep_dims=True), nothing + 1, value.to(tl.float32))
        for _ in tl.static_range(tl.constexpr(plan.key_loads if plan.recent > 0 else 0)):
            if not loads_early:
                recent = cached.holds(positions) & real
                keys, values = cached.load(cta, positions, recent, dim)
            softmax = softmax.absorb(scaled, keys, values, recent)
            positions -= plan.recent // plan.key_loads
        if cta.plan.dims.sinks:
            softmax = softmax.merge(sink)
    softmax = softmax.merge(cta.tiles.attend(cta, share, state, (queries,), tl.constexpr(plan.padded_group))[0])
    if share.splits == 1:
        outputs = softmax.output() * output_gates(cta, share.row, head, dim, real, tag)
        publish_heads(cta, share.row, head, dim, real, outputs, tag)
    else:
        publish_split(cta, share.row, head, share.split, dim, real, softmax, tag)


@triton.jit
def _receive(cta: CTA, layer: tl.tensor, share: Share, back: tl.tensor, is_last: tl.tensor, tag: tl.tensor) -> tl.tuple:
    """Wait for the share's queries, and in the last split for the key and the value of the row `back` before its own.

    The key and the value are rounded as the cache rounds them.
    """
    dtype: tl.constexpr = cta.cache.k.dtype.element_ty
    if cta.attention.polls_together:
        member, part, dim = _grid(cta, 4)
        fresh = _receive_part(cta, layer, share, back, is_last, member, part, dim, tag)
        parts = [cta.layouts.layer_of(fresh, index) for index in (0, 1, 2)]
    else:
        member, part, dim = _grid(cta, 1)
        parts = [_receive_part(cta, layer, share, back, is_last, member, part + it, dim, tag) for it in (0, 1, 2)]
    return parts[0], parts[1].to(dtype), parts[2].to(dtype)


@triton.jit
def _receive_part(
    cta: CTA,
    layer: tl.tensor,
    share: Share,
    back: tl.tensor,
    is_last: tl.tensor,
    member: tl.tensor,
    part: tl.tensor,
    dim: tl.tensor,
    tag: tl.tensor,
) -> tl.tensor:
    """Wait for the queries where `part` is 0, for the key where it is 1, and for the value where it is 2."""
    plan: tl.constexpr = cta.attention
    query = share.kv_head * plan.group + member
    source = tl.where(part == 0, query, plan.heads + (part - 1) * plan.kv_heads + share.kv_head)
    wanted = ((member < plan.group) | ((part > 0) & (back > 0))) & (part < tl.where(is_last, 3, 1))
    if plan.batch_rows > 1:
        back = tl.where(part == 0, 0, back)
    return receive_heads(cta, layer, share.row - back, share.cached.position - back, source, wanted, dim, tag)


@triton.jit
def _attend_for_rows(cta: CTA, layer: tl.tensor, share: Share, tag: tl.tensor) -> None:
    """Attend to a share's tiles for several rows. Each gets the bits that it would get from `_attend_for_row`."""
    plan: tl.constexpr = cta.attention
    member, query_set, dim = _grid(cta, triton.next_power_of_2(plan.query_sets))
    ahead, head, real = _query_at(cta, share, query_set, member)
    state = cta.tiles.begin_share(cta, share)
    fresh = receive_heads(cta, layer, share.row + ahead, share.cached.position + ahead, head, real, dim, tag)
    queries = ()
    for index in tl.static_range(tl.constexpr(plan.query_sets)):
        queries += (cta.layouts.layer_of(fresh, index),)  # type: ignore[assignment]
    softmaxes = cta.tiles.attend(cta, share, state, queries, tl.constexpr(plan.row_queries))
    for index in tl.static_range(len(softmaxes)):
        its_ahead, its_head, is_real = _query_at(cta, share, index, member)
        softmax = softmaxes[index].relative_to(softmaxes[index].top)  # as `Softmax.merge` would leave it
        publish_split(cta, share.row + its_ahead, its_head, share.split, dim, is_real, softmax, tag)


@triton.jit
def _query_at(cta: CTA, share: Share, query_set: tl.tensor, member: tl.tensor) -> tl.tuple:
    """Return how far ahead of the share's first row a query is, its head, and whether there is such a query."""
    plan: tl.constexpr = cta.attention
    ahead, in_group = (query_set * plan.padded_group + member) // plan.row_queries, member % plan.row_queries
    real = (ahead < share.rows) & (in_group < plan.group)
    return tl.where(real, ahead, 0), share.kv_head * plan.group + in_group + ahead * 0, real


@triton.jit
def _grid(cta: CTA, held: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return cta.layouts.grid(
        tl.constexpr(cta.attention.padded_group), held, tl.constexpr(cta.attention.key_width), WORD_RUN
    )
