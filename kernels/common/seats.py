"""Which lane a program belongs to, and its place there. The work follows from the seat, whichever SM has it."""

import triton
import triton.language as tl

from kogtune.kernels.common.routes import Routes
from kogtune.kernels.compiler import record


@record
class Seat:
    index: tl.tensor  # among the programs of its lane
    local_lane: tl.tensor  # among the lanes of its launch
    plan: tl.constexpr

    @triton.jit
    def block(self, layer: tl.tensor) -> tl.tensor:
        """Weights and the cache are stacked by layer, and then by lane."""
        return layer * self.plan.split.local_lanes + self.local_lane


@triton.jit
def take_seat(routes: Routes, tickets: tl.tensor, build: tl.constexpr) -> tuple[Seat, Routes]:
    """Also the routes to that lane's buffers. `tickets` points to a zero for each chiplet."""
    plan: tl.constexpr = build.plan
    index, local_lane = tl.program_id(0), tl.cast(0, tl.int32)
    if plan.split.local_lanes > 1:
        if build.config.grouped:
            index = _draw_near(routes, tickets, tl.constexpr(plan.launch_programs))
        index, local_lane = index % plan.programs, index // plan.programs
    return Seat(index, local_lane, plan), routes.starting_at(local_lane * plan.buffers.end)


@triton.jit
def _draw_near(routes: Routes, tickets: tl.tensor, seats: tl.constexpr) -> tl.tensor:
    """Each chiplet has an equal run of the seats. A program that finds its own run full tries the next."""
    chiplets: tl.constexpr = routes.shape.copies
    chiplet, seat = routes.polled, -1
    while seat < 0:
        drawn = chiplet * seats // chiplets + tl.atomic_add(tickets + chiplet, 1, sem="relaxed")
        seat = tl.where(drawn < (chiplet + 1) * seats // chiplets, drawn, -1)
        chiplet = (chiplet + 1) % chiplets
    return seat
