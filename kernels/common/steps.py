"""Outlines a whole launch as one CTA runs it: every step, layer and phase.

`tag` numbers the layers of the launch, and `pass_tag` its passes from an embedding to a head. Without MTP, a step is
one pass. See sync/words.py.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.attention.phase import attend
from kogtune.kernels.common.choose import choose_tokens
from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.layer_sets import has_layer, is_in_every_layer, own_tag, slot_of
from kogtune.kernels.common.ops import mtp
from kogtune.kernels.common.ops.deltanet import prefetch_head, run_delta_rule
from kogtune.kernels.common.ops.experts import project_experts
from kogtune.kernels.common.ops.linear import project
from kogtune.kernels.common.ops.reorder import reorder_inputs
from kogtune.kernels.common.ops.residual import add_to_residual, embed, make_branch
from kogtune.kernels.common.ops.routing import Routing, choose_experts
from kogtune.kernels.common.step_state import Step, mtp_passes_in_step
from kogtune.kernels.common.sync.cta_index import first_task
from kogtune.kernels.common.sync.words import next_tag
from kogtune.kernels.common.tracing import in_phase, still_in_phase


@triton.jit
def run_steps(launch: CTA) -> Step:
    """Decode until every row has ended, the host pauses or a wait times out. Return the step that no row takes."""
    tag, pass_tag, reductions, step = 1, 1, 0, launch.step
    tokens = (tl.cast(0, tl.int32),) * len(launch.batch.rows.start)
    # Without `disable_licm` here and below, every phase's indices would be hoisted, and the kernels would spill.
    # LLVM drops the hint unless the first test is constant, and Triton drops it if the test is a variable of its own.
    while tl.condition((step.number == 0) | (step.live != 0), disable_licm=True):
        cta = launch.replacing(launch.exchange, launch.stopwatch, step)
        cta.tiles.start_step(cta)
        if cta.plan.dims.mtp:
            tokens, step, tag, pass_tag, reductions = run_passes(cta, tokens, tag, pass_tag, reductions)
        else:
            embed_tokens(cta, tokens, tag)
            tag = run_layers(cta, 0, cta.plan.dims.layers, tag, pass_tag)
            tokens, step, reductions = choose_tokens(cta.afresh(tag), pass_tag, reductions)
            pass_tag = next_tag(pass_tag)
    return step


@triton.jit
def run_passes(cta: CTA, tokens: tl.tuple, tag: tl.tensor, pass_tag: tl.tensor, reductions: tl.tensor) -> tl.tuple:
    """Run a step of a model with an MTP head: the passes that finish its drafts, the model's, and the catch-up pass.

    They are one loop, so that the head's layer runs the same instructions as the model's.
    """
    layers: tl.constexpr = cta.plan.dims.model_layers
    passes, following, done = mtp_passes_in_step(cta.batch.drafts.depth), cta.step, cta.step.mtp_passes()
    for turn in tl.range(passes + 1, disable_licm=True):
        now = cta.replacing(cta.exchange, cta.stopwatch, cta.step.with_mtp(cta.step.guessed(), done))
        is_model, is_catch_up = turn == passes - 1, turn == passes
        if is_model:
            embed_tokens(now, tokens, tag)
        else:
            mtp.start_pass(in_phase(now.afresh(tag), "mtp input"), tokens, is_catch_up, tag)
        tag = run_layers(now, tl.where(is_model, 0, layers), tl.where(is_model, layers, layers + 1), tag, pass_tag)
        if is_model:
            tokens, following, reductions = choose_tokens(now.afresh(tag), pass_tag, reductions)
        else:
            ending = in_phase(now.afresh(tag), "mtp head")
            checking = ending.step
            if is_catch_up:
                checking = _recounted(following, cta.step, done)
            guesses, number = mtp.guess_tokens(ending, pass_tag), tl.where(is_catch_up, 1, turn + 2)
            mtp.hand_on(ending, ending.replacing(ending.exchange, ending.stopwatch, checking), guesses, number)
            done += 1
        pass_tag = next_tag(pass_tag)
    return tokens, _recounted(following, cta.step, done), tag, pass_tag, reductions


@triton.jit
def _recounted(following: Step, step: Step, mtp_passes: tl.tensor) -> Step:
    """Return the step that follows `step`, with its counts worked out again. Carried through the passes, they spill."""
    numbered = Step(step.number + 1, following.live, following.accepted, following.ready, ())
    return numbered.with_mtp(following.guessed(), mtp_passes)


@triton.jit
def embed_tokens(cta: CTA, chosen: tl.tuple, tag: tl.tensor) -> None:
    tokens = chosen
    if cta.step.number < cta.batch.given_steps:
        tokens = given_tokens(cta, chosen)
    embed(in_phase(cta.afresh(tag), "embed"), tokens, tag)


@triton.jit
def given_tokens(cta: CTA, chosen: tl.tuple) -> tl.tuple:
    """Return each row's input: the token that was given for this step, or else the one that the row chose."""
    tokens = ()
    for row in tl.static_range(len(chosen)):
        given = tl.load(cta.given(row))
        tokens += (tl.where(given >= 0, given, chosen[row]),)  # type: ignore[assignment]
    return tokens


@triton.jit
def run_layers(cta: CTA, first: tl.tensor, end: tl.tensor, tag: tl.tensor, pass_tag: tl.tensor) -> tl.tensor:
    """Run some layers, and return the next tag."""
    for layer in tl.range(first, end, disable_licm=True):
        run_layer(cta, layer, tag, pass_tag)
        tag = next_tag(tag)
    return tag


@triton.jit
def run_layer(cta: CTA, layer: tl.tensor, tag: tl.tensor, pass_tag: tl.tensor) -> None:
    """Run those of the phases of `describe_layer` that this layer has."""
    plan: tl.constexpr = cta.plan
    experts: tl.constexpr = plan.dims.experts
    for index in tl.static_range(tl.constexpr(plan.unrouted_phases)):
        if has_layer(plan, tl.constexpr(plan.phases[index]), layer):
            run_phase(cta, index, None, layer, tag, pass_tag)
    if experts is not None and has_layer(plan, experts, layer):
        waiting = still_in_phase(cta, tl.constexpr(plan.phases[plan.unrouted_phases - 1].name), layer)
        routing = choose_experts(waiting, layer, _module_tag(cta, experts, layer, tag))
        for index in tl.static_range(tl.constexpr(plan.unrouted_phases), len(plan.phases)):
            if has_layer(plan, tl.constexpr(plan.phases[index]), layer):
                run_phase(cta, index, routing, layer, tag, pass_tag)


@triton.jit
def run_phase(
    cta: CTA, index: tl.constexpr, routing: Routing | None, layer: tl.tensor, tag: tl.tensor, pass_tag: tl.tensor
) -> None:
    """Run one phase. The branch is chosen at compile time."""
    phase: tl.constexpr = cta.plan.phases[index]
    cta = in_phase(cta, tl.constexpr(phase.name), layer)
    if cta.plan.batch_rows > 1 and not cta.plan.has_ring:
        cta = cta.afresh(tag)  # plain Triton would work out a batch's addresses for the whole launch, and spill them
    matrix: tl.constexpr = phase.matrix
    module_tag = _module_tag(cta, tl.constexpr(phase.module), layer, tag)
    reads_tag = tag if phase.reads_residual else module_tag
    if phase.name == "delta qkvz":
        prefetch_head(cta, slot_of(tl.constexpr(phase.module), layer), first_task(cta.index))
    if matrix is not None and not matrix.routed:
        reorder_inputs(cta, matrix, phase.reads, layer, reads_tag)
    if phase.op == "attend":
        number = slot_of(tl.constexpr(cta.plan.attention_layers), layer)
        attend(cta.for_attention(tl.constexpr(phase.attention)), number, module_tag)
    elif phase.op == "recur":
        run_delta_rule(cta, phase, slot_of(tl.constexpr(phase.module), layer), module_tag)
    elif phase.writes_branch is not None:
        make_branch(cta, phase, layer, module_tag, tag)
    elif phase.op == "add" or phase.op == "combine" or phase.op == "norm":
        add_to_residual(cta, phase, layer, reads_tag, tag, pass_tag)
    else:
        if matrix.routed:
            project_experts(cta, phase, routing, layer, reads_tag, module_tag)
        else:
            project(cta, phase, layer, reads_tag, module_tag, None)
        cta.exchange.end_phase()


@triton.jit
def _module_tag(cta: CTA, module: tl.constexpr, layer: tl.tensor, tag: tl.tensor) -> tl.tensor:
    """Return the tag of the buffers between a module's phases."""
    return tag if is_in_every_layer(cta.plan, module) else own_tag(cta, module, layer)
