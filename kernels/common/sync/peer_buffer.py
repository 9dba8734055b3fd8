"""The inbox: the memory into which other lanes write. Each shard has one, and its lanes poll no other.

An inbox is a row of slots, and a slot has a box for each lane's words. They are tagged words whatever the protocol.
A slot may be rewritten once its writer has heard something that each reader sent after reading it. Blocking sums
take two slots in turn, each of which shows that the other has been read. A delayed sum shows nothing, so each of
Laneformer's modules has its own, and the election frees them all.
"""

from dataclasses import dataclass
from functools import cached_property

import triton.language as tl

from kogtune.kernels.compiler import Constants
from kogtune.kernels.dimensions import ceil_div, round_up
from kogtune.kernels.plan import BUFFER_ALIGNMENT_WORDS, Plan

EMBEDDING, MERGE, CANDIDATES, REDUCTIONS, MODULES = (tl.constexpr(slot) for slot in (0, 1, 2, 4, 6))


@dataclass(frozen=True)
class PeerBuffer(Constants):
    """Offsets and sizes, in words. The inbox opens with the counters from which programs draw their seats."""

    plan: Plan

    @cached_property
    def row_blocks_per_cta(self) -> int:
        """The most bands of the residual that one program owns."""
        return ceil_div(self.plan.residual.output_blocks, self.plan.ctas)

    @cached_property
    def section_words(self) -> int:
        rows = self.plan.ctas * self.plan.residual.tile_rows * self.row_blocks_per_cta
        return round_up(rows, BUFFER_ALIGNMENT_WORDS)

    @cached_property
    def slot_words(self) -> int:
        """After the lanes' boxes comes one for a finished sum."""
        return (self.plan.sharding.lanes + 1) * self.section_words

    @cached_property
    def slots(self) -> int:
        dims = self.plan.dims
        return int(MODULES.value) + 2 * (dims.layers if dims.delay else 1)

    @property
    def first_slot(self) -> int:
        return BUFFER_ALIGNMENT_WORDS

    @cached_property
    def send_times(self) -> int:
        """In a rehearsal, when each program last sent to each slot."""
        return self.first_slot + self.slots * self.slot_words

    @property
    def words(self) -> int:
        return self.send_times + self.slots * self.plan.grid_size * self.plan.sharding.rehearsed
