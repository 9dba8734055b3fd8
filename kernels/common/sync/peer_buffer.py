"""Lays out the peer buffer: the memory into which other lanes write. Each rank has one, and polls only its own.

The buffer is a row of slots, and each slot has a section for each lane. It holds tagged words under either protocol.

A slot may be rewritten once its writer has received something that every reader sent after reading it. Blocking
all-reduces take turns with two or more slots, so finishing one proves that the one before has been read. A delayed
all-reduce proves nothing, so each of Laneformer's modules has its own slot, and the grid argmax frees them all.
"""

from dataclasses import dataclass
from functools import cached_property

import triton.language as tl

from kogtune.kernels.compiler import Constants
from kogtune.kernels.dimensions import ceil_div, round_up
from kogtune.kernels.plan import Plan

_ALIGNMENT_WORDS = 64  # no two slots share a cache line
EMBEDDING, MERGE, CANDIDATES, REDUCTIONS, MODULES = (tl.constexpr(slot) for slot in (0, 1, 2, 4, 6))


@dataclass(frozen=True)
class PeerBuffer(Constants):
    """The peer buffer's offsets and sizes, in words. It starts with the counters from which CTAs claim indices."""

    plan: Plan

    @cached_property
    def row_blocks_per_cta(self) -> int:
        """The most row blocks of the residual that one CTA owns."""
        return ceil_div(self.plan.residual.output_blocks, self.plan.ctas)

    @cached_property
    def section_words(self) -> int:
        rows = self.plan.ctas * self.plan.residual.tile_rows * self.row_blocks_per_cta
        return round_up(rows * self.plan.batch_rows, _ALIGNMENT_WORDS)

    @cached_property
    def slot_words(self) -> int:
        """The size of a slot: a section for each lane, and one for the result of a two-shot sum."""
        return (self.plan.sharding.lanes + 1) * self.section_words

    @cached_property
    def slots(self) -> int:
        dims = self.plan.dims
        return int(MODULES.value) + max(2 * (dims.layers if dims.delay else 1), dims.layer_branches)

    @property
    def first_slot(self) -> int:
        return _ALIGNMENT_WORDS

    @cached_property
    def send_times(self) -> int:
        """The offset at which a rehearsal records when each CTA last sent to each slot."""
        return self.first_slot + self.slots * self.slot_words

    @property
    def words(self) -> int:
        return self.send_times + self.slots * self.plan.grid_size * self.plan.sharding.rehearsed
