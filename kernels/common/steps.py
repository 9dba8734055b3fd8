"""Outlines a whole launch as one CTA runs it: every step, layer and phase.

`tag` numbers the layers of the launch, and `step_tag` its steps. See sync/words.py.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.attention.phase import attend
from kogtune.kernels.common.cta import CTA, Step, has_row, of_row
from kogtune.kernels.common.ops.filters import best_filtered, logits_of
from kogtune.kernels.common.ops.grid_argmax import ABORT, CONTINUE, PAUSE, grid_argmax
from kogtune.kernels.common.ops.linear import linear
from kogtune.kernels.common.ops.reorder import reorder_inputs
from kogtune.kernels.common.ops.residual import add_to_residual, embed, merge_lanes
from kogtune.kernels.common.ops.tile_group import my_row_blocks, tile_group_at
from kogtune.kernels.common.sync.words import next_tag
from kogtune.kernels.common.tracing import in_phase
from kogtune.kernels.plan import runs_in
from kogtune.kernels.sampling import noisy_scores, pack_score


@triton.jit
def run_steps(launch: CTA) -> Step:
    """Decode until every row has ended, the host pauses or a wait times out. Return the step that no row takes."""
    tag, step_tag, reductions, number, live = 1, 1, 0, 0, launch.batch.live
    tokens = (tl.cast(0, tl.int32),) * len(launch.batch.rows.start)
    running = True  # LLVM drops the next hint from a loop that may not run at all
    # Without `disable_licm` here and below, every phase's indices would be hoisted, and the kernels would spill.
    while tl.condition(running, disable_licm=True):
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
        best, verdict = score_vocabulary(in_phase(cta, "head"), step_tag)
        sampling = in_phase(cta, "election")
        if cta.batch.filtered & live != 0:
            best, reductions = apply_filters(sampling, best, reductions)
        tokens, verdict = grid_argmax(sampling, best, verdict, step_tag)
        if verdict != ABORT:
            live = emit(cta, tokens)
        step_tag, number, live = next_tag(step_tag), number + 1, tl.where(verdict == CONTINUE, live, 0)
        running = live != 0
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


@triton.jit
def score_vocabulary(cta: CTA, tag: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Run the LM head. Return this CTA's best packed candidates, laid out as results, and its verdict on the step."""
    matrix: tl.constexpr = cta.plan.head
    sharding: tl.constexpr = cta.plan.sharding
    inputs: tl.constexpr = cta.plan.buffers.merged if cta.plan.dims.merges_lanes else cta.plan.buffers.head_input
    if cta.plan.dims.merges_lanes:
        merge_lanes(cta, tag)
    reorder_inputs(cta, matrix, inputs, 0, tag)
    batch = cta.batch
    # CTAs that each read the flag could disagree, so only the leader reads it, and tells the rest in the grid argmax.
    paused = cta.exchange.host_flag(batch.pause, cta.is_leader())
    best = tile_group_at(cta, matrix, 0).zeros(tl.int64)
    for first in range(0, my_row_blocks(cta, matrix), matrix.group_blocks):
        group = tile_group_at(cta, matrix, first)
        scores, row = linear(cta, group, inputs, 0, tag, None), group.batch_row
        ids, real = cta.lane() * matrix.outputs + group.outputs, group.real
        if sharding.lanes * matrix.outputs > sharding.whole.vocab:
            real &= ids < sharding.whole.vocab
        if (batch.keep_logits | batch.filtered) != 0:
            tl.store(logits_of(cta, row) + group.outputs, scores, mask=group.real)
        if batch.noisy != 0:
            temperature, seed = of_row(batch.rows.temperature, row), of_row(batch.rows.seed, row)
            noisy = noisy_scores(scores, ids, cta.position(row), temperature, seed)
            scores = tl.where(has_row(batch.noisy, row), noisy, scores)
        best = tl.where(real, tl.maximum(best, pack_score(scores, ids)), best)
    return best, tl.where(paused, PAUSE, CONTINUE)


@triton.jit
def apply_filters(cta: CTA, best: tl.tensor, reductions: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Replace the candidates of each row that has a filter. Return them, and the launch's count of grid reduces."""
    head: tl.constexpr = cta.plan.head
    for row in tl.range(cta.plan.batch_rows, disable_licm=True):
        if has_row(cta.batch.filtered & cta.step.live, row):
            kept, reductions = best_filtered(cta, row, reductions)
            best = tl.where(tile_group_at(cta, head, 0).batch_row == row, kept, best)
    return best, reductions


@triton.jit
def emit(cta: CTA, tokens: tl.tuple) -> tl.tensor:
    """Send the step's tokens to the host, and return a mask of the rows that go on."""
    batch, step, live = cta.batch, cta.step.number, 0
    for row in tl.static_range(len(tokens)):
        # On NVIDIA, `editing_ptx` turns this into `st.relaxed.sys`. On AMD it has system scope as it is.
        chosen = batch.chosen + step * len(tokens) + row
        tl.store(chosen, tokens[row], mask=cta.is_leader() & cta.is_live(row), cache_modifier=".wt")
    for row in tl.static_range(len(tokens)):
        has_steps = cta.is_live(row) & (step + 1 < batch.rows.steps[row])
        live |= ~tl.load(batch.ends + tokens[row], mask=has_steps, other=-1).to(tl.int32) & (1 << row)
    return live
