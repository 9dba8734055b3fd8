"""Outlines the end of a step: the LM head, sampling, verifying drafts, and sending the tokens to the host.

A plain row needs only the head and one grid argmax. Everything else is behind a test of a mask of rows, and works on
one row at a time from the stored logits.
"""

import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.drafts import accepted_rows, with_new_drafts
from kogtune.kernels.common.ops.filters import best_filtered
from kogtune.kernels.common.ops.grid_argmax import ABORT, CONTINUE, PAUSE, grid_argmax
from kogtune.kernels.common.ops.head import best_candidates
from kogtune.kernels.common.ops.logprobs import send_logprobs
from kogtune.kernels.common.ops.masks import fetch_masks
from kogtune.kernels.common.ops.own_logits import logits_of
from kogtune.kernels.common.ops.processors import best_processed, count_token, processed_logits_of
from kogtune.kernels.common.ops.reorder import reorder_inputs
from kogtune.kernels.common.ops.residual import merge_lanes
from kogtune.kernels.common.ops.tile_group import my_row_blocks, tile_group_at
from kogtune.kernels.common.step_state import Step, has_row, of_row
from kogtune.kernels.common.tracing import in_phase
from kogtune.kernels.drafts import REJECTED


@triton.jit
def choose_tokens(cta: CTA, tag: tl.tensor, reductions: tl.tensor) -> tuple[tl.tuple, Step, tl.tensor]:
    """Return each row's next token, the next step, and the launch's new count of grid reduces."""
    batch, live = cta.batch, cta.step.live
    best, verdict = score_vocabulary(in_phase(cta, "head"), tag)
    cta = in_phase(cta, "election")
    if (batch.processors.rows | batch.filtered) & live != 0:
        if batch.masks.rows & live != 0:
            # Late masks end the launch with no error, and the host launches this step again.
            verdict, reductions = tl.where(fetch_masks(cta, reductions), verdict, ABORT), reductions + 1
        best, reductions = rescore_rows(cta, best, reductions)
    tokens, verdict = grid_argmax(cta, best, verdict, tag)
    following = Step(cta.step.number + 1, tl.cast(0, tl.int32), cta.step.accepted, live | ~cta.step.ready, cta.step.mtp)
    if cta.plan.dims.mtp:
        following = following.with_mtp(tl.cast(0, tl.int32), cta.step.mtp_passes())
    if verdict != ABORT:
        going_on, accepted = rows_going_on(cta, tokens), live
        if cta.plan.batch_rows > 1 and batch.drafts.rows & live != 0:
            accepted = accepted_rows(cta, tokens, going_on)
        emit(cta, tokens, accepted)
        if (batch.processors.penalised | batch.logprobs.rows) & accepted != 0:
            reductions = record_rows(cta, tokens, accepted, reductions)
        following = following.with_live(tl.where(following.number < batch.steps, going_on & accepted, 0))
        if cta.plan.batch_rows > 1 and batch.drafts.rows != 0:
            # The host would wait for any draft that is promised here, and a paused launch makes no more passes.
            depth = tl.where(verdict == CONTINUE, batch.drafts.depth, 0)
            following = with_new_drafts(cta, following, tokens, accepted, depth)
    return tokens, following.with_live(tl.where(verdict == CONTINUE, following.live, 0)), reductions


@triton.jit
def score_vocabulary(cta: CTA, tag: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Run the LM head. Return this CTA's best packed candidates, laid out as results, and its verdict on the step."""
    matrix: tl.constexpr = cta.plan.head
    if cta.plan.dims.merges_lanes:
        merge_lanes(cta, tag)
    reorder_inputs(cta, matrix, tl.constexpr(cta.plan.head_reads), 0, tag)
    batch = cta.batch
    # CTAs that each read the flag could disagree, so only the leader reads it, and tells the rest in the grid argmax.
    paused = cta.exchange.host_flag(batch.pause, cta.is_leader())
    stores_logits = (batch.keep_logits | batch.filtered | batch.processors.rows | batch.logprobs.rows) != 0
    best = best_candidates(cta, matrix, my_row_blocks(cta, matrix), tag, batch.noisy, stores_logits, 0)
    return best, tl.where(paused, PAUSE, CONTINUE)


@triton.jit
def rescore_rows(cta: CTA, best: tl.tensor, reductions: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Replace the candidates of each row that has processors or filters. Return them, and the count of grid reduces."""
    head: tl.constexpr = cta.plan.head
    batch = cta.batch
    for row in tl.range(cta.plan.batch_rows, disable_licm=True):
        if has_row((batch.processors.rows | batch.filtered) & cta.step.live, row):
            kept, logits = tl.cast(0, tl.int64), logits_of(cta, row)
            if has_row(batch.processors.rows, row):
                tl.debug_barrier()  # other threads stored the logits
                kept, logits = best_processed(cta, row), processed_logits_of(cta, row)
            if has_row(batch.filtered, row):
                tl.debug_barrier()
                kept, reductions = best_filtered(cta, row, logits, reductions)
            best = tl.where(tile_group_at(cta, head, 0).batch_row == row, kept, best)
    return best, reductions


@triton.jit
def rows_going_on(cta: CTA, tokens: tl.tuple) -> tl.tensor:
    """Return a mask of the live rows whose token is neither an end token nor their last."""
    batch, going_on = cta.batch, 0
    for row in tl.static_range(len(tokens)):
        has_room = cta.is_live(row) & (cta.position(row) < batch.rows.last_position[row])
        going_on |= ~tl.load(batch.ends + tokens[row], mask=has_room, other=-1).to(tl.int32) & (1 << row)
    return going_on


@triton.jit
def emit(cta: CTA, tokens: tl.tuple, accepted: tl.tensor) -> None:
    """Send the step's tokens to the host. A batch also sends the time, by which the host prices a draft."""
    batch, step = cta.batch, cta.step.number
    for row in tl.static_range(len(tokens)):
        # On NVIDIA, `editing_ptx` turns this into `st.relaxed.sys`. On AMD it has system scope as it is.
        chosen, token = batch.chosen + step * len(tokens) + row, tl.where(has_row(accepted, row), tokens[row], REJECTED)
        tl.store(chosen, token, mask=cta.is_leader() & cta.is_live(row), cache_modifier=".wt")
    if len(tokens) > 1:
        now_ns = vendor.now_ns(tl.constexpr(cta.exchange.routes.shape.machine))
        tl.store(batch.drafts.times_ns + step, now_ns, mask=cta.is_leader(), cache_modifier=".wt")


@triton.jit
def record_rows(cta: CTA, tokens: tl.tuple, accepted: tl.tensor, reductions: tl.tensor) -> tl.tensor:
    """Count the tokens for the penalties, and send their log-probabilities. Return the count of grid reduces."""
    for row in tl.range(cta.plan.batch_rows, disable_licm=True):
        if has_row(cta.batch.processors.penalised & accepted, row):
            count_token(cta, row, of_row(tokens, row))
        if has_row(cta.batch.logprobs.rows & accepted, row):
            reductions = send_logprobs(cta, row, of_row(tokens, row), reductions)
    return reductions
