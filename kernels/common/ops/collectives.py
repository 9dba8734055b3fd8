"""Implements all-reduce and all-gather among lanes. A lane writes to every rank's peer buffer, and polls its own.

Every lane has the same plan, so a CTA exchanges rows only with the CTA that has the same index in each other lane. One
thread holds every lane's word for a row, so the words are always summed in the same order.
"""

import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.tile_group import TileGroup
from kogtune.kernels.common.stopwatch import PEERS
from kogtune.kernels.common.sync.words import TAG_MASK, to_values, to_words

_EVERY_RANK = tl.constexpr(-1)


@triton.jit
def all_reduce(cta: CTA, slot: tl.tensor, group: TileGroup, values: tl.tensor, tag: tl.tensor) -> tl.tensor:
    """Return the sum of `values` over all lanes. Every lane gets the same bits."""
    if cta.config.collective == "two-shot":
        return _two_shot_sum(cta, slot, group, values, tag)
    else:
        send(cta, slot, group, values, tag)
        return _sum_with_own(cta, slot, group, values, tag)


@triton.jit
def send(cta: CTA, slot: tl.tensor, group: TileGroup, values: tl.tensor, tag: tl.tensor) -> None:
    """Start a delayed all-reduce by sending this lane's values. `sum_of_others` finishes it."""
    _write_to_peers(
        cta, slot, cta.lane(), _section_offsets(cta, group), to_words(values) | tag, group.real, _EVERY_RANK
    )


@triton.jit
def sum_of_others(cta: CTA, slot: tl.tensor, group: TileGroup, tag: tl.tensor) -> tl.tensor:
    """Finish a delayed all-reduce: return the sum of what the other lanes sent."""
    _, received = _receive_others(cta, slot, group, tag)
    return cta.layouts.sum_lanes(to_values(received))


@triton.jit
def gather(cta: CTA, slot: tl.tensor, lane: tl.tensor, word: tl.tensor, words: tl.tensor, tag: tl.tensor) -> tl.tensor:
    """Return every lane's `words`. All CTAs of a lane must pass the same; `lane` and `word` index the result."""
    _write_to_peers(cta, slot, cta.lane(), word, words | tag, (word >= 0) & (cta.index.in_lane == 0), _EVERY_RANK)
    return _receive(cta, slot, lane * cta.peer_buffer.section_words + word, tag, lane < cta.plan.sharding.lanes)


@triton.jit
def _sum_with_own(cta: CTA, slot: tl.tensor, group: TileGroup, values: tl.tensor, tag: tl.tensor) -> tl.tensor:
    lane, received = _receive_others(cta, slot, group, tag)
    own = cta.layouts.for_each_lane(to_words(values))  # rounded as the other lanes receive it
    return cta.layouts.sum_lanes(to_values(tl.where(lane == cta.lane(), own, received)))


@triton.jit
def _two_shot_sum(cta: CTA, slot: tl.tensor, group: TileGroup, values: tl.tensor, tag: tl.tensor) -> tl.tensor:
    """Have one lane sum each CTA's rows and send the result back. This doubles the latency, but sends fewer bytes."""
    lanes: tl.constexpr = cta.plan.sharding.lanes
    in_section, reducer = _section_offsets(cta, group), cta.index.in_lane % lanes
    if reducer == cta.lane():
        words = to_words(_sum_with_own(cta, slot, group, values, tag))
        _write_to_peers(cta, slot, lanes, in_section, words | tag, group.real, _EVERY_RANK)
        total = to_values(words)
    else:
        _write_to_peers(cta, slot, cta.lane(), in_section, to_words(values) | tag, group.real, reducer)
        twice = cta.layouts.lanes(2)  # a tile group alone may have fewer words than there are threads to poll
        wanted = cta.layouts.for_each_lane(group.real) & (twice == 0)
        offsets = lanes * cta.peer_buffer.section_words + cta.layouts.for_each_lane(in_section) + twice
        total = cta.layouts.sum_lanes(to_values(_receive(cta, slot, offsets, tag, wanted)))
    return total


@triton.jit
def _receive_others(cta: CTA, slot: tl.tensor, group: TileGroup, tag: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the lane indices, and each lane's words as `[lanes, tile rows, columns]`. This lane's words are zeros."""
    lanes: tl.constexpr = cta.plan.sharding.lanes
    lane = cta.layouts.lanes(tl.constexpr(cta.plan.padded_lanes))
    offsets = lane * cta.peer_buffer.section_words + cta.layouts.for_each_lane(_section_offsets(cta, group))
    wanted = cta.layouts.for_each_lane(group.real) & (lane < lanes) & (lane != cta.lane())
    return lane, _receive(cta, slot, offsets, tag, wanted)


@triton.jit
def _section_offsets(cta: CTA, group: TileGroup) -> tl.tensor:
    """Return where a tile group's rows lie in a section. A warp's are adjacent, so they cross a link together."""
    rows: tl.constexpr = group.matrix.tile_rows
    blocks: tl.constexpr = cta.peer_buffer.row_blocks_per_cta
    row, column = cta.layouts.results(rows)
    block = group.first + column % group.matrix.group_blocks
    if cta.plan.batch_rows > 1:
        return ((cta.index.in_lane * cta.plan.batch_rows + group.batch_row) * blocks + block) * rows + row
    else:
        return (cta.index.in_lane * rows + row) * blocks + block


@triton.jit
def _write_to_peers(
    cta: CTA,
    slot: tl.tensor,
    section: tl.tensor,
    offsets: tl.tensor,
    words: tl.tensor,
    mask: tl.tensor,
    to_rank: tl.tensor,
) -> None:
    sharding: tl.constexpr = cta.plan.sharding
    machine: tl.constexpr = cta.exchange.routes.shape.machine
    offsets += cta.peer_buffer.first_slot + slot * cta.peer_buffer.slot_words + section * cta.peer_buffer.section_words
    for rank in tl.static_range(tl.constexpr(sharding.ranks)):
        wanted = mask & ((to_rank == _EVERY_RANK) | (to_rank == rank))
        vendor.publish(machine, cta.peers.buffers[rank] + offsets, wanted, words, sharding.ranks > 1)
    if sharding.rehearsed:
        tl.store(_send_time(cta, slot), vendor.now_ns(machine).to(tl.int32))


@triton.jit
def _receive(cta: CTA, slot: tl.tensor, offsets: tl.tensor, tag: tl.tensor, mask: tl.tensor) -> tl.tensor:
    sharding: tl.constexpr = cta.plan.sharding
    if sharding.rehearsed:
        _await_link(cta, slot)
    words = cta.peers.buffer + (cta.peer_buffer.first_slot + slot * cta.peer_buffer.slot_words) + offsets
    return cta.exchange.receive_words(words, tag, mask, TAG_MASK, sharding.ranks > 1)


@triton.jit
def _await_link(cta: CTA, slot: tl.tensor) -> None:
    """In a rehearsal, wait until `link_ns` after this CTA's own send, when the peers' words would have arrived."""
    machine: tl.constexpr = cta.exchange.routes.shape.machine
    since = cta.stopwatch.now()
    tl.debug_barrier()  # one thread stored the time
    sent = tl.load(_send_time(cta, slot))
    while (vendor.now_ns(machine).to(tl.int32) - sent).to(tl.uint32) < cta.peers.link_ns:
        pass
    cta.stopwatch.add(PEERS, since)


@triton.jit
def _send_time(cta: CTA, slot: tl.tensor) -> tl.tensor:
    """Return the address at which a rehearsal keeps the time of this CTA's last send to a slot."""
    return cta.peers.buffer + cta.peer_buffer.send_times + slot * cta.plan.grid_size + tl.program_id(0)
