"""Sums and gathers among lanes. A lane writes straight into every shard's inbox, and polls only its own.

Every lane has the same plan, so a program trades rows only with the programs in the same seat of the other lanes.
The lanes' words lie along an axis that one thread holds, so they are summed in the same order every time.
"""

import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.kernels.common.product import Batch
from kogtune.kernels.common.program import Program
from kogtune.kernels.common.stopwatch import PEERS
from kogtune.kernels.common.words import to_values, to_words

_EVERY_SHARD = tl.constexpr(-1)


@triton.jit
def all_reduce(program: Program, slot: tl.tensor, batch: Batch, values: tl.tensor, tag: tl.tensor) -> tl.tensor:
    """The sum over all lanes, to the same bit in each."""
    if program.config.collective == "two-shot":
        return _relayed_sum(program, slot, batch, values, tag)
    else:
        send(program, slot, batch, values, tag)
        return _sum_with_own(program, slot, batch, values, tag)


@triton.jit
def send(program: Program, slot: tl.tensor, batch: Batch, values: tl.tensor, tag: tl.tensor) -> None:
    """The first half of a delayed sum."""
    _post(program, slot, program.lane(), _places(program, batch), to_words(values) | tag, batch.real, _EVERY_SHARD)


@triton.jit
def sum_of_others(program: Program, slot: tl.tensor, batch: Batch, tag: tl.tensor) -> tl.tensor:
    """The second half."""
    _, heard = _hear_others(program, slot, batch, tag)
    return program.layouts.sum_lanes(to_values(heard))


@triton.jit
def gather(
    program: Program, slot: tl.tensor, lane: tl.tensor, word: tl.tensor, words: tl.tensor, tag: tl.tensor
) -> tl.tensor:
    """Every lane's few `words`, which all of its programs hold. `lane` and `word` are axes of the result."""
    _post(program, slot, program.lane(), word, words | tag, (word >= 0) & (program.seat.index == 0), _EVERY_SHARD)
    return _hear(program, slot, lane * program.mail.box_words + word, tag, lane < program.plan.split.lanes)


@triton.jit
def _sum_with_own(program: Program, slot: tl.tensor, batch: Batch, values: tl.tensor, tag: tl.tensor) -> tl.tensor:
    lane, heard = _hear_others(program, slot, batch, tag)
    own = program.layouts.for_each_lane(to_words(values))  # rounded as the others hear it
    return program.layouts.sum_lanes(to_values(tl.where(lane == program.lane(), own, heard)))


@triton.jit
def _relayed_sum(program: Program, slot: tl.tensor, batch: Batch, values: tl.tensor, tag: tl.tensor) -> tl.tensor:
    """One lane sums each program's rows and sends the result back: twice the latency, but fewer bytes on the links."""
    lanes: tl.constexpr = program.plan.split.lanes
    places, summer = _places(program, batch), program.seat.index % lanes
    if summer == program.lane():
        words = to_words(_sum_with_own(program, slot, batch, values, tag))
        _post(program, slot, lanes, places, words | tag, batch.real, _EVERY_SHARD)
        total = to_values(words)
    else:
        _post(program, slot, program.lane(), places, to_words(values) | tag, batch.real, summer)
        twice = program.layouts.lanes(2)  # a batch alone may have fewer words than there are threads to poll
        wanted = program.layouts.for_each_lane(batch.real) & (twice == 0)
        offsets = lanes * program.mail.box_words + program.layouts.for_each_lane(places) + twice
        total = program.layouts.sum_lanes(to_values(_hear(program, slot, offsets, tag, wanted)))
    return total


@triton.jit
def _hear_others(program: Program, slot: tl.tensor, batch: Batch, tag: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each lane's number, and its words for the batch: `[lanes, tile rows, 32]`, with zeros for this lane's."""
    lanes: tl.constexpr = program.plan.split.lanes
    lane = program.layouts.lanes(tl.constexpr(program.plan.padded_lanes))
    offsets = lane * program.mail.box_words + program.layouts.for_each_lane(_places(program, batch))
    wanted = program.layouts.for_each_lane(batch.real) & (lane < lanes) & (lane != program.lane())
    return lane, _hear(program, slot, offsets, tag, wanted)


@triton.jit
def _places(program: Program, batch: Batch) -> tl.tensor:
    """Where a batch's rows lie in a box. A warp's are side by side, so that they cross a link together."""
    rows: tl.constexpr = batch.matrix.tile_rows
    row, slot = program.layouts.results(rows)
    return (program.seat.index * rows + row) * program.mail.slots_per_program + batch.first + slot


@triton.jit
def _post(
    program: Program,
    slot: tl.tensor,
    box: tl.tensor,
    offsets: tl.tensor,
    words: tl.tensor,
    mask: tl.tensor,
    to_shard: tl.tensor,
) -> None:
    split: tl.constexpr = program.plan.split
    machine: tl.constexpr = program.exchange.routes.shape.machine
    offsets += program.mail.first_slot + slot * program.mail.slot_words + box * program.mail.box_words
    for shard in tl.static_range(tl.constexpr(split.shards)):
        wanted = mask & ((to_shard == _EVERY_SHARD) | (to_shard == shard))
        vendor.publish(machine, program.peers.inboxes[shard] + offsets, wanted, words, split.shards > 1)
    if split.rehearsed:
        tl.store(_stamp(program, slot), vendor.now_ns(machine).to(tl.int32))


@triton.jit
def _hear(program: Program, slot: tl.tensor, offsets: tl.tensor, tag: tl.tensor, mask: tl.tensor) -> tl.tensor:
    split: tl.constexpr = program.plan.split
    if split.rehearsed:
        _await_link(program, slot)
    words = program.peers.inbox + (program.mail.first_slot + slot * program.mail.slot_words) + offsets
    return program.exchange.collect(words, tag, mask, split.shards > 1)


@triton.jit
def _await_link(program: Program, slot: tl.tensor) -> None:
    """The rehearsal's peers sent when we did, and their words can't be seen until they have crossed the link."""
    machine: tl.constexpr = program.exchange.routes.shape.machine
    since = program.watch.now()
    tl.debug_barrier()  # one thread stored the time
    sent = tl.load(_stamp(program, slot))
    while (vendor.now_ns(machine).to(tl.int32) - sent).to(tl.uint32) < program.peers.link_ns:
        pass
    program.watch.add(PEERS, since)


@triton.jit
def _stamp(program: Program, slot: tl.tensor) -> tl.tensor:
    return program.peers.inbox + program.mail.stamps + slot * program.plan.launch_programs + tl.program_id(0)
