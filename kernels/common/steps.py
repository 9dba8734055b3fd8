"""Outlines a whole launch as one CTA runs it: every step, layer and phase.

`tag` numbers the layers of the launch, and `step_tag` its steps. See sync/words.py.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.attention.phase import attend
from kogtune.kernels.common.choose import choose_tokens
from kogtune.kernels.common.cta import CTA, Step
from kogtune.kernels.common.layer_sets import has_layer, is_in_every_layer, own_tag
from kogtune.kernels.common.ops.experts import project_experts
from kogtune.kernels.common.ops.linear import project
from kogtune.kernels.common.ops.reorder import reorder_inputs
from kogtune.kernels.common.ops.residual import add_to_residual, embed
from kogtune.kernels.common.ops.routing import Routing, choose_experts
from kogtune.kernels.common.sync.words import next_tag
from kogtune.kernels.common.tracing import in_phase, still_in_phase


@triton.jit
def run_steps(launch: CTA) -> Step:
    """Decode until every row has ended, the host pauses or a wait times out. Return the step that no row takes."""
    tag, step_tag, reductions, step = 1, 1, 0, launch.step
    tokens = (tl.cast(0, tl.int32),) * len(launch.batch.rows.start)
    # Without `disable_licm` here and below, every phase's indices would be hoisted, and the kernels would spill.
    # LLVM drops the hint unless the first test is constant, and Triton drops it if the test is a variable of its own.
    while tl.condition((step.number == 0) | (step.live != 0), disable_licm=True):
        cta = launch.replacing(launch.exchange, launch.stopwatch, step)
        cta.tiles.start_step(cta)
        if step.number < cta.batch.given_steps:
            tokens = given_tokens(cta, tokens)
        embed(in_phase(cta.afresh(tag), "embed"), tokens, tag)
        for layer in tl.range(cta.plan.dims.layers, disable_licm=True):
            run_layer(cta, layer, tag, step_tag)
            tag = next_tag(tag)
        tokens, step, reductions = choose_tokens(cta.afresh(tag), step_tag, reductions)
        step_tag = next_tag(step_tag)
    return step


@triton.jit
def given_tokens(cta: CTA, chosen: tl.tuple) -> tl.tuple:
    """Return each row's input: the token that was given for this step, or else the one that the row chose."""
    tokens = ()
    for row in tl.static_range(len(chosen)):
        given = tl.load(cta.given(row))
        tokens += (tl.where(given >= 0, given, chosen[row]),)  # type: ignore[assignment]
    return tokens


@triton.jit
def run_layer(cta: CTA, layer: tl.tensor, tag: tl.tensor, step_tag: tl.tensor) -> None:
    """Run those of the phases of `describe_layer` that this layer has."""
    plan: tl.constexpr = cta.plan
    experts: tl.constexpr = plan.dims.experts
    for index in tl.static_range(tl.constexpr(plan.unrouted_phases)):
        if has_layer(plan, tl.constexpr(plan.phases[index]), layer):
            run_phase(cta, index, None, layer, tag, step_tag)
    if experts is not None and has_layer(plan, experts, layer):
        routing = choose_experts(still_in_phase(cta, "router", layer), layer, _module_tag(cta, experts, layer, tag))
        for index in tl.static_range(tl.constexpr(plan.unrouted_phases), len(plan.phases)):
            if has_layer(plan, tl.constexpr(plan.phases[index]), layer):
                run_phase(cta, index, routing, layer, tag, step_tag)


@triton.jit
def run_phase(
    cta: CTA, index: tl.constexpr, routing: Routing | None, layer: tl.tensor, tag: tl.tensor, step_tag: tl.tensor
) -> None:
    """Run one phase. The branch is chosen at compile time."""
    phase: tl.constexpr = cta.plan.phases[index]
    cta = in_phase(cta, tl.constexpr(phase.name), layer)
    matrix: tl.constexpr = phase.matrix
    module_tag = _module_tag(cta, tl.constexpr(phase.module), layer, tag)
    reads_tag = tag if phase.reads_residual else module_tag
    if matrix is not None and not matrix.routed:
        reorder_inputs(cta, matrix, phase.reads, layer, reads_tag)
    if phase.op == "attend":
        attend(cta, layer, tag)
    elif phase.op == "add" or phase.op == "combine":
        add_to_residual(cta, phase, layer, reads_tag, tag, step_tag)
    else:
        if matrix.routed:
            project_experts(cta, phase, routing, layer, reads_tag, module_tag)
        else:
            project(cta, phase, layer, reads_tag, module_tag, None)
        cta.exchange.end_phase()


@triton.jit
def _module_tag(cta: CTA, module: tl.constexpr, layer: tl.tensor, tag: tl.tensor) -> tl.tensor:
    """Return the tag of the buffers between a module's phases."""
    return tag if is_in_every_layer(cta.plan, module) else own_tag(module, cta.step.number, layer)
