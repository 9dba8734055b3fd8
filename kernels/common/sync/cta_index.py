"""Finds which lane a CTA belongs to, and its index there. That index decides its work, whichever SM it runs on."""

import triton
import triton.language as tl

from kogtune.kernels.common.sync.routes import Routes
from kogtune.kernels.compiler import record


@record
class CTAIndex:
    in_lane: tl.tensor  # the CTA's index among the CTAs of its lane
    local_lane: tl.tensor  # its lane's index among the lanes of this launch
    plan: tl.constexpr

    @triton.jit
    def stack_index(self, layer: tl.tensor) -> tl.tensor:
        """Return where this lane's part of a layer is in the weights or the cache, which are `[layers, lanes, ...]`."""
        return layer * self.plan.sharding.local_lanes + self.local_lane


@triton.jit
def first_task(index: CTAIndex) -> tl.tensor:
    """Return a CTA's first split or head. The last CTAs are dealt first, as they have the fewest weights."""
    return index.plan.ctas - 1 - index.in_lane


@triton.jit
def find_cta_index(routes: Routes, counters: tl.tensor, build: tl.constexpr) -> tuple[CTAIndex, Routes]:
    """Return this CTA's index, and the routes to its lane's buffers. `counters` points to a zero for each chiplet."""
    plan: tl.constexpr = build.plan
    in_lane, local_lane = tl.program_id(0), tl.cast(0, tl.int32)
    if plan.sharding.local_lanes > 1:
        if build.config.grouped:
            in_lane = _claim_near(routes, counters, tl.constexpr(plan.grid_size))
        in_lane, local_lane = in_lane % plan.ctas, in_lane // plan.ctas
    return CTAIndex(in_lane, local_lane, plan), routes.starting_at(local_lane * plan.buffers.end)


@triton.jit
def _claim_near(routes: Routes, counters: tl.tensor, ctas: tl.constexpr) -> tl.tensor:
    """Claim an index from this chiplet's equal share of the indices, or from the next chiplet's if none is left."""
    chiplets: tl.constexpr = routes.shape.copies
    chiplet, claimed = routes.polled, -1
    while claimed < 0:
        ticket = chiplet * ctas // chiplets + tl.atomic_add(counters + chiplet, 1, sem="relaxed")
        claimed = tl.where(ticket < (chiplet + 1) * ctas // chiplets, ticket, -1)
        chiplet = (chiplet + 1) % chiplets
    return claimed
