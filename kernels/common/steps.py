"""Outlines a whole launch as one CTA runs it: every step, layer and phase.

`tag` numbers the layers of the launch, and `step_tag` its steps. See sync/words.py.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.attention.phase import attend
from kogtune.kernels.common.choose import choose_tokens
from kogtune.kernels.common.cta import CTA, Step
from kogtune.kernels.common.ops.linear import linear
from kogtune.kernels.common.ops.reorder import reorder_inputs
from kogtune.kernels.common.ops.residual import add_to_residual, embed
from kogtune.kernels.common.ops.tile_group import my_row_blocks, tile_group_at
from kogtune.kernels.common.sync.words import next_tag
from kogtune.kernels.common.tracing import in_phase
from kogtune.kernels.plan import runs_in


@triton.jit
def run_steps(launch: CTA) -> Step:
    """Decode until every row has ended, the host pauses or a wait times out. Return the step that no row takes."""
    tag, step_tag, reductions, number, live = 1, 1, 0, 0, launch.batch.live
    tokens = (tl.cast(0, tl.int32),) * len(launch.batch.rows.start)
    # Without `disable_licm` here and below, every phase's indices would be hoisted, and the kernels would spill.
    # LLVM drops the hint unless the first test is constant, and Triton drops it if the test is a variable of its own.
    while tl.condition((number == 0) | (live != 0), disable_licm=True):
        cta = launch.replacing(launch.exchange, launch.stopwatch, Step(number, live))
        cta.tiles.start_step(cta)
        if number < cta.batch.given_steps:
            tokens = given_tokens(cta, tokens)
        embed(in_phase(cta, "embed"), tokens, tag)
        for layer in tl.range(cta.plan.dims.layers, disable_licm=True):
            for index in tl.static_range(len(cta.plan.phases)):
                if runs_in(cta.plan, index, layer):
                    run_phase(cta, index, layer, tag, step_tag)
            tag = next_tag(tag)
        tokens, live, reductions = choose_tokens(cta, step_tag, reductions)
        step_tag, number = next_tag(step_tag), number + 1
    return Step(number, live)


@triton.jit
def given_tokens(cta: CTA, chosen: tl.tuple) -> tl.tuple:
    """Return each row's input: the token that the host gave for this step, or else the one that the row chose."""
    tokens = ()
    for row in tl.static_range(len(chosen)):
        given = tl.load(cta.batch.given + cta.step.number * len(chosen) + row)
        tokens += (tl.where(given >= 0, given, chosen[row]),)  # type: ignore[assignment]
    return tokens


@triton.jit
def run_phase(cta: CTA, index: tl.constexpr, layer: tl.tensor, tag: tl.tensor, step_tag: tl.tensor) -> None:
    """Run one phase of the layer that `describe_layer` lays out. The branch is chosen at compile time."""
    phase: tl.constexpr = cta.plan.phases[index]
    cta = in_phase(cta, tl.constexpr(phase.name), layer)
    matrix: tl.constexpr = phase.matrix
    if matrix is not None:
        reorder_inputs(cta, matrix, phase.reads, layer, tag)
    if phase.op == "attend":
        attend(cta, layer, tag)
    elif phase.op == "add":
        add_to_residual(cta, phase, layer, tag, step_tag)
    else:
        project(cta, phase, layer, tag)


@triton.jit
def project(cta: CTA, phase: tl.constexpr, layer: tl.tensor, tag: tl.tensor) -> None:
    """Run a `project` or `swiglu` phase: multiply this CTA's rows of the matrix, and publish the results."""
    matrix: tl.constexpr = phase.matrix
    for first in range(0, my_row_blocks(cta, matrix), matrix.group_blocks):
        group = tile_group_at(cta, matrix, first)
        values = linear(cta, group, phase.reads, layer, tag, None)
        if phase.op == "swiglu":
            gate, up = values, cta.layouts.from_neighbour(values)  # even row blocks hold the gate; only they publish
            values = gate / (1.0 + tl.exp(-gate)) * up
        if phase.feeds_matrix:
            group.publish(cta, phase.writes, values, tag)
        else:
            group.publish_words(cta, phase.writes, values, tag)
    cta.exchange.end_phase()
