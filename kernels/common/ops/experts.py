"""Multiplies the chosen experts' matrices, and sums each batch row's results.

A team takes an expert's matrix as the whole grid takes any other, with only the rows that chose it live. A row's result
from each of its experts has a place of its own, so their sum has the same order whatever the other rows chose.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.linear import project
from kogtune.kernels.common.ops.reorder import gather_inputs
from kogtune.kernels.common.ops.routing import Routing, team_places
from kogtune.kernels.common.ops.tile_group import TileGroup
from kogtune.kernels.common.sync.words import TAG_MASK, to_values


@triton.jit
def project_experts(
    cta: CTA, phase: tl.constexpr, routing: Routing, layer: tl.tensor, reads_tag: tl.tensor, tag: tl.tensor
) -> None:
    """Run `project` for each expert of this CTA's team."""
    matrix: tl.constexpr = phase.matrix
    first, end = team_places(cta.index, routing.places)
    if matrix.is_reordered:
        for place in tl.range(first, end, cta.plan.teams, disable_licm=True):
            gather_inputs(cta.for_task(routing.task(cta, place)), matrix, phase.reads, layer, reads_tag)
        cta.exchange.end_phase()
    for place in tl.range(first, end, cta.plan.teams, disable_licm=True):
        weights = routing.weights_of(cta, place) if phase.op == "weigh" else None
        project(cta.for_task(routing.task(cta, place)), phase, layer, reads_tag, tag, weights)


@triton.jit
def combine(cta: CTA, group: TileGroup, reads: tl.constexpr, tag: tl.tensor) -> tl.tensor:
    """Wait for the weighted outputs of each row's experts, and return their sum for a tile group of the residual."""
    top_k: tl.constexpr = cta.plan.dims.experts.top_k
    hidden: tl.constexpr = cta.plan.dims.hidden
    choice = cta.layouts.lanes(tl.constexpr(cta.plan.padded_top_k))
    offsets = reads + choice * hidden + cta.layouts.for_each_lane(group.batch_row * top_k * hidden + group.outputs)
    wanted = cta.layouts.for_each_lane(group.real) & (choice < top_k)
    words = cta.exchange.receive_words(cta.exchange.routes.to_poll(offsets), tag, wanted, TAG_MASK, False)
    return cta.layouts.sum_lanes(to_values(words))
