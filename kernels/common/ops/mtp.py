"""Drafts with the model's MTP head, which guesses the token after next from a hidden state and the next token.

A *pass* runs the head once: its input projection, its one layer, and a smaller copy of the LM head. Every pass of a
step has the step's own rows and positions, so that tags and pages need no special case.

The *catch-up* pass follows the model's. It writes the head's keys and values for the step's positions, and its last
accepted row gives the next step's first draft. That step then starts with a pass for each further draft. In the first
of these only a sequence's first row has real inputs, in the second its first two, and so on. What the other rows write
is replaced by the catch-up pass.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.grid_argmax import CONTINUE, grid_argmax
from kogtune.kernels.common.ops.head import best_candidates
from kogtune.kernels.common.ops.linear import linear
from kogtune.kernels.common.ops.norm import as_gains, publish_residual, writers_weights
from kogtune.kernels.common.ops.residual import embedding_of
from kogtune.kernels.common.ops.tile_group import my_row_blocks, own_rows, tile_group_at
from kogtune.kernels.common.step_state import has_row, of_row
from kogtune.kernels.common.sync.words import tag_of_round


@triton.jit
def start_pass(cta: CTA, chosen: tl.tuple, is_catch_up: tl.tensor, tag: tl.tensor) -> None:
    """Start the residual from each row's hidden state and next token. Each of the two has its half of the matrix."""
    matrix: tl.constexpr = cta.plan.mtp_input
    buffers: tl.constexpr = cta.plan.buffers
    inputs_tag = tag_of_round(cta.step.mtp_passes())
    _publish_inputs(cta, _next_tokens(cta, chosen, is_catch_up), is_catch_up, tag, inputs_tag)
    for half in tl.range(2, disable_licm=True):
        reads = tl.where(half == 0, buffers.mtp_embedding, buffers.mtp_hidden)
        for first in range(0, my_row_blocks(cta, matrix), matrix.group_blocks):
            group = tile_group_at(cta, matrix, first)
            norm_weights = writers_weights(cta, group, cta.plan.dims.layer_norms * cta.plan.dims.model_layers)
            residual = own_rows(cta, buffers.residual, group, group.batch_row)
            values = tl.load(residual, mask=group.real & (half == 1), other=0.0)
            values += linear(cta, group, reads, half, inputs_tag, None)
            if half == 1:
                publish_residual(cta, group, buffers.layer_input, values, norm_weights, tag)
            tl.store(residual, values, mask=group.real)
        tl.debug_barrier()  # one thread may load what another stored
    cta.exchange.end_phase()


@triton.jit
def guess_tokens(cta: CTA, tag: tl.tensor) -> tl.tuple:
    """Return each row's guess. It adds the noise that the model will add, and leaves out filters and processors."""
    head: tl.constexpr = cta.plan.mtp_head
    batch = cta.batch
    blocks = tl.where(batch.drafts.depth > 0, my_row_blocks(cta, head), 0)
    best = best_candidates(cta, head, blocks, tag, batch.drafts.sampled, batch.keep_logits != 0, 1)
    tokens, _ = grid_argmax(cta, best, tl.cast(CONTINUE, tl.int32), tag)  # the model's next one reports an abort
    return tokens


@triton.jit
def hand_on(cta: CTA, checking: CTA, guesses: tl.tuple, number: tl.tensor) -> None:
    """Give the guesses to the rows that take their sequence's draft of this `number`, in the step of `checking`.

    The hidden state that made a guess goes to the row before, whose next token that is.
    """
    rows: tl.constexpr = cta.plan.batch_rows
    for row in tl.range(1, rows, disable_licm=True):
        if has_row(checking.step.guessed(), row) & (of_row(cta.batch.rows.behind, row) == number):
            last_accepted = row - 2 + checking.position(row - 1) - cta.position(row - 1)
            source = tl.where(number == 1, last_accepted, row - 2)
            token = _as_token(cta, of_row(guesses, source))
            tl.store(checking.given(row), token)
            sent = cta.batch.drafts.sent + (checking.step.number - 1) * rows + row
            tl.store(sent, token, mask=cta.is_leader(), cache_modifier=".wt")
            _keep_hidden(checking, source, row - 1)
    tl.debug_barrier()  # other threads read these stores


@triton.jit
def _next_tokens(cta: CTA, chosen: tl.tuple, is_catch_up: tl.tensor) -> tl.tuple:
    """Return the token after each row's own. That is the next row's input if it is a draft, or if tokens are given."""
    tokens = ()
    for row in tl.static_range(len(chosen)):
        is_given = ~is_catch_up | (cta.batch.rows.stride[row] > 1)
        token = tl.load(cta.given(row) + 1, mask=is_given, other=chosen[row])
        tokens += (_as_token(cta, token),)  # type: ignore[assignment]
    return tokens


@triton.jit
def _as_token(cta: CTA, token: tl.tensor) -> tl.tensor:
    """Return an id that has an embedding. A row may have no draft yet, and after an abort an id may be anything."""
    return tl.minimum(tl.maximum(token, 0), cta.plan.sharding.whole.vocab - 1)


@triton.jit
def _publish_inputs(cta: CTA, tokens: tl.tuple, is_catch_up: tl.tensor, tag: tl.tensor, inputs_tag: tl.tensor) -> None:
    """Publish both halves of the input. The hidden state's own norm needs only its weight, as another norm follows."""
    plan: tl.constexpr = cta.plan
    matrix: tl.constexpr = plan.mtp_input
    for first in range(0, my_row_blocks(cta, matrix), matrix.group_blocks):
        group = tile_group_at(cta, matrix, first)
        of_embedding = writers_weights(cta, group, matrix.first_norm)
        of_hidden = writers_weights(cta, group, matrix.first_norm + 1)
        last_norm = writers_weights(cta, group, tl.where(is_catch_up, plan.head.first_norm, plan.mtp_head.first_norm))
        buffer = tl.where(is_catch_up, plan.buffers.residual, plan.buffers.mtp_kept)
        hidden = tl.load(own_rows(cta, buffer, group, group.batch_row), mask=group.real, other=0.0)
        embedding = embedding_of(cta, group, tokens, tag)
        publish_residual(cta, group, plan.buffers.mtp_embedding, embedding, of_embedding, inputs_tag)
        publish_residual(cta, group, plan.buffers.mtp_hidden, hidden * as_gains(cta, last_norm), of_hidden, inputs_tag)
    cta.exchange.end_phase()


@triton.jit
def _keep_hidden(cta: CTA, source: tl.tensor, target: tl.tensor) -> None:
    matrix: tl.constexpr = cta.plan.residual
    for first in range(0, my_row_blocks(cta, matrix), matrix.group_blocks):
        group = tile_group_at(cta, matrix, first)
        wanted = group.real & (group.batch_row == target)
        hidden = tl.load(own_rows(cta, cta.plan.buffers.residual, group, source), mask=wanted, other=0.0)
        tl.store(own_rows(cta, cta.plan.buffers.mtp_kept, group, target), hidden, mask=wanted)
