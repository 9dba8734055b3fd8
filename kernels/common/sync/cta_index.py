"""Which lane a program belongs to, and its place there. The work follows from the seat, whichever SM has it."""

import triton
import triton.language as tl

from kogtune.kernels.common.sync.routes import Routes
from kogtune.kernels.compiler import record


@record
class CTAIndex:
    in_lane: tl.tensor  # among the programs of its lane
    local_lane: tl.tensor  # among the lanes of its launch
    plan: tl.constexpr

    @triton.jit
    def stack_index(self, layer: tl.tensor) -> tl.tensor:
        """Weights and the cache are stacked by layer, and then by lane."""
        return layer * self.plan.sharding.local_lanes + self.local_lane


@triton.jit
def find_cta_index(routes: Routes, counters: tl.tensor, build: tl.constexpr) -> tuple[CTAIndex, Routes]:
    """Also the routes to that lane's buffers. `tickets` points to a zero for each chiplet."""
    plan: tl.constexpr = build.plan
    in_lane, local_lane = tl.program_id(0), tl.cast(0, tl.int32)
    if plan.sharding.local_lanes > 1:
        if build.config.grouped:
            in_lane = _claim_near(routes, counters, tl.constexpr(plan.grid_size))
        in_lane, local_lane = in_lane % plan.ctas, in_lane // plan.ctas
    return CTAIndex(in_lane, local_lane, plan), routes.starting_at(local_lane * plan.buffers.end)


@triton.jit
def _claim_near(routes: Routes, counters: tl.tensor, ctas: tl.constexpr) -> tl.tensor:
    """Each chiplet has an equal run of the seats. A program that finds its own run full tries the next."""
    chiplets: tl.constexpr = routes.shape.copies
    chiplet, claimed = routes.polled, -1
    while claimed < 0:
        ticket = chiplet * ctas // chiplets + tl.atomic_add(counters + chiplet, 1, sem="relaxed")
        claimed = tl.where(ticket < (chiplet + 1) * ctas // chiplets, ticket, -1)
        chiplet = (chiplet + 1) % chiplets
    return claimed
