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
from kogtune.kernels.plan import row_words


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
    experts: tl.constexpr = cta.plan.dims.experts
    stride: tl.constexpr = row_words(cta.plan.dims.hidden)
    layouts = cta.layouts
    choice = layouts.lanes(tl.constexpr(cta.plan.combined_words))
    offsets = reads + choice * stride + layouts.for_each_lane(group.batch_row * experts.top_k * stride + group.outputs)
    is_wanted = choice < experts.top_k
    if experts.has_shared_gate:  # the same poll takes the shared expert's output, and then its gate
        output = cta.plan.buffers.shared_output + group.batch_row * stride + group.outputs
        gate = group.zeros(tl.int32) + cta.plan.buffers.scores + group.batch_row * row_words(experts.scores)
        shared = layouts.for_each_lane(gate + experts.count)
        shared = tl.where(choice == experts.top_k, layouts.for_each_lane(output), shared)
        offsets, is_wanted = tl.where(is_wanted, offsets, shared), choice < experts.top_k + 2
    addresses, wanted = cta.exchange.routes.to_poll(offsets), layouts.for_each_lane(group.real) & is_wanted
    values = to_values(cta.exchange.receive_words(addresses, tag, wanted, TAG_MASK, False))
    if experts.has_shared_gate:
        score = layouts.for_each_lane(layouts.sum_lanes(tl.where(choice == experts.top_k + 1, values, 0.0)))
        gated = tl.where(choice == experts.top_k, values / (1.0 + tl.exp(-score)), 0.0)
        values = tl.where(choice < experts.top_k, values, gated)
    return layouts.sum_lanes(values)
