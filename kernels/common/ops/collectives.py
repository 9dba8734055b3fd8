"""Sums and gathers among lanes. A lane writes straight into every shard's inbox, and polls only its own.

Every lane has the same plan, so a program trades rows only with the programs in the same seat of the other lanes.
The lanes' words lie along an axis that one thread holds, so they are summed in the same order every time.
"""

import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.gemv import TileGroup
from kogtune.kernels.common.stopwatch import PEERS
from kogtune.kernels.common.sync.words import to_values, to_words

_EVERY_RANK = tl.constexpr(-1)


@triton.jit
def all_reduce(cta: CTA, slot: tl.tensor, batch: TileGroup, values: tl.tensor, tag: tl.tensor) -> tl.tensor:
    """The sum over all lanes, to the same bit in each."""
    if cta.config.collective == "two-shot":
        return _relayed_sum(cta, slot, batch, values, tag)
    else:
        send(cta, slot, batch, values, tag)
        return _sum_with_own(cta, slot, batch, values, tag)


@triton.jit
def send(cta: CTA, slot: tl.tensor, batch: TileGroup, values: tl.tensor, tag: tl.tensor) -> None:
    """The first half of a delayed sum."""
    _post(cta, slot, cta.lane(), _places(cta, batch), to_words(values) | tag, batch.real, _EVERY_RANK)


@triton.jit
def sum_of_others(cta: CTA, slot: tl.tensor, batch: TileGroup, tag: tl.tensor) -> tl.tensor:
    """The second half."""
    _, heard = _hear_others(cta, slot, batch, tag)
    return cta.layouts.sum_lanes(to_values(heard))


@triton.jit
def gather(cta: CTA, slot: tl.tensor, lane: tl.tensor, word: tl.tensor, words: tl.tensor, tag: tl.tensor) -> tl.tensor:
    """Every lane's few `words`, which all of its programs hold. `lane` and `word` are axes of the result."""
    _post(cta, slot, cta.lane(), word, words | tag, (word >= 0) & (cta.where.index == 0), _EVERY_RANK)
    return _hear(cta, slot, lane * cta.peer_buffer.box_words + word, tag, lane < cta.plan.sharding.lanes)


@triton.jit
def _sum_with_own(cta: CTA, slot: tl.tensor, batch: TileGroup, values: tl.tensor, tag: tl.tensor) -> tl.tensor:
    lane, heard = _hear_others(cta, slot, batch, tag)
    own = cta.layouts.for_each_lane(to_words(values))  # rounded as the others hear it
    return cta.layouts.sum_lanes(to_values(tl.where(lane == cta.lane(), own, heard)))


@triton.jit
def _relayed_sum(cta: CTA, slot: tl.tensor, batch: TileGroup, values: tl.tensor, tag: tl.tensor) -> tl.tensor:
    """One lane sums each program's rows and sends the result back: twice the latency, but fewer bytes on the links."""
    lanes: tl.constexpr = cta.plan.sharding.lanes
    places, summer = _places(cta, batch), cta.where.index % lanes
    if summer == cta.lane():
        words = to_words(_sum_with_own(cta, slot, batch, values, tag))
        _post(cta, slot, lanes, places, words | tag, batch.real, _EVERY_RANK)
        total = to_values(words)
    else:
        _post(cta, slot, cta.lane(), places, to_words(values) | tag, batch.real, summer)
        twice = cta.layouts.lanes(2)  # a batch alone may have fewer words than there are threads to poll
        wanted = cta.layouts.for_each_lane(batch.real) & (twice == 0)
        offsets = lanes * cta.peer_buffer.box_words + cta.layouts.for_each_lane(places) + twice
        total = cta.layouts.sum_lanes(to_values(_hear(cta, slot, offsets, tag, wanted)))
    return total


@triton.jit
def _hear_others(cta: CTA, slot: tl.tensor, batch: TileGroup, tag: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each lane's number, and its words for the batch: `[lanes, tile rows, 32]`, with zeros for this lane's."""
    lanes: tl.constexpr = cta.plan.sharding.lanes
    lane = cta.layouts.lanes(tl.constexpr(cta.plan.padded_lanes))
    offsets = lane * cta.peer_buffer.box_words + cta.layouts.for_each_lane(_places(cta, batch))
    wanted = cta.layouts.for_each_lane(batch.real) & (lane < lanes) & (lane != cta.lane())
    return lane, _hear(cta, slot, offsets, tag, wanted)


@triton.jit
def _places(cta: CTA, batch: TileGroup) -> tl.tensor:
    """Where a batch's rows lie in a box. A warp's are side by side, so that they cross a link together."""
    rows: tl.constexpr = batch.matrix.tile_rows
    row, slot = cta.layouts.results(rows)
    return (cta.where.index * rows + row) * cta.peer_buffer.row_blocks_per_cta + batch.first + slot


@triton.jit
def _post(
    cta: CTA,
    slot: tl.tensor,
    box: tl.tensor,
    offsets: tl.tensor,
    words: tl.tensor,
    mask: tl.tensor,
    to_rank: tl.tensor,
) -> None:
    sharding: tl.constexpr = cta.plan.sharding
    machine: tl.constexpr = cta.exchange.routes.shape.machine
    offsets += cta.peer_buffer.first_slot + slot * cta.peer_buffer.slot_words + box * cta.peer_buffer.box_words
    for rank in tl.static_range(tl.constexpr(sharding.ranks)):
        wanted = mask & ((to_rank == _EVERY_RANK) | (to_rank == rank))
        vendor.publish(machine, cta.peers.buffers[rank] + offsets, wanted, words, sharding.ranks > 1)
    if sharding.rehearsed:
        tl.store(_stamp(cta, slot), vendor.now_ns(machine).to(tl.int32))


@triton.jit
def _hear(cta: CTA, slot: tl.tensor, offsets: tl.tensor, tag: tl.tensor, mask: tl.tensor) -> tl.tensor:
    sharding: tl.constexpr = cta.plan.sharding
    if sharding.rehearsed:
        _await_link(cta, slot)
    words = cta.peers.buffer + (cta.peer_buffer.first_slot + slot * cta.peer_buffer.slot_words) + offsets
    return cta.exchange.collect(words, tag, mask, sharding.ranks > 1)


@triton.jit
def _await_link(cta: CTA, slot: tl.tensor) -> None:
    """The rehearsal's peers sent when we did, and their words can't be seen until they have crossed the link."""
    machine: tl.constexpr = cta.exchange.routes.shape.machine
    since = cta.watch.now()
    tl.debug_barrier()  # one thread stored the time
    sent = tl.load(_stamp(cta, slot))
    while (vendor.now_ns(machine).to(tl.int32) - sent).to(tl.uint32) < cta.peers.link_ns:
        pass
    cta.watch.add(PEERS, since)


@triton.jit
def _stamp(cta: CTA, slot: tl.tensor) -> tl.tensor:
    return cta.peers.buffer + cta.peer_buffer.stamps + slot * cta.plan.grid_size + tl.program_id(0)
