"""Verifies a step's drafts, and makes the next step's.

A sequence's drafts are the inputs of the rows after its first. Each row samples as it would in a step of its own, so
its token counts if its input is the token that the row before it chose, and that token counts too.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.masks import forced_tokens_of
from kogtune.kernels.common.ops.ngram import best_match
from kogtune.kernels.common.step_state import Step, has_row, of_row, rows_after
from kogtune.kernels.drafts import MAX_MATCH, NO_DRAFT, REJECTED


@triton.jit
def accepted_rows(cta: CTA, tokens: tl.tuple, going_on: tl.tensor) -> tl.tensor:
    """Return a mask of the rows whose tokens count. `going_on` has the rows whose token doesn't end the reply."""
    drafts, right = cta.batch.drafts.rows & cta.step.live, 0
    for row in tl.static_range(1, len(tokens)):
        is_right = tl.load(cta.given(row), mask=has_row(drafts, row), other=-1) == tokens[row - 1]
        has_grammar = has_row(drafts & cta.batch.masks.rows, row)
        is_right &= tl.load(forced_tokens_of(cta, row), mask=has_grammar, other=0) != REJECTED
        right |= is_right.to(tl.int32) << row
    accepted = cta.step.live & ~drafts
    for _ in tl.static_range(1, len(tokens)):
        accepted |= (accepted & going_on) << 1 & right
    return accepted


@triton.jit
def with_new_drafts(cta: CTA, following: Step, tokens: tl.tuple, accepted: tl.tensor, depth: tl.tensor) -> Step:
    """Return the `following` step, with each drafting sequence moved on past its accepted tokens and given drafts.

    A sequence takes `depth` drafts from the MTP head, unless its n-grams give as many.
    """
    drafts = cta.batch.drafts.rows
    live, counts, guessed = following.live & ~(drafts | drafts >> 1), following.accepted, 0
    for first in tl.range(len(tokens), disable_licm=True):
        last = first + rows_after(accepted & drafts, first)
        if has_row(drafts >> 1 & ~drafts, first) & has_row(following.live, last):
            taken, is_guessed = _draft(cta, tokens, first, last, drafts & following.ready, depth)
            live, guessed = live | taken << first, guessed | tl.where(is_guessed, taken - 1, 0) << first
            counts += (last - first).to(tl.int64) << of_row(cta.batch.rows.accepted_shift, first)
    tl.debug_barrier()  # other threads read the inputs that `_draft` stored
    drafted = Step(following.number, live, counts, following.ready, ())
    return drafted.with_mtp(guessed, following.mtp_passes()) if cta.plan.dims.mtp else drafted


@triton.jit
def _draft(
    cta: CTA, tokens: tl.tuple, first: tl.tensor, last: tl.tensor, usable: tl.tensor, depth: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Give a sequence the inputs of its next step. Return a mask of the rows that they take, counted from `first`, and
    whether the MTP head is to give the drafts.

    Every CTA stores the same history and the same inputs, and so needs no fence before it reads them.
    """
    rows: tl.constexpr = cta.plan.batch_rows
    settings, ahead, position = cta.batch.rows, _rows_ahead(cta), cta.position(last) + 1
    history, row = cta.batch.drafts.histories + of_row(settings.history, first), first + ahead
    tl.store(history + position + row - last, of_row(tokens, row), mask=row <= last)
    tl.debug_barrier()
    match, inputs = 0, ahead * 0 + of_row(tokens, last)
    if has_row(usable, first + 1) & (of_row(settings.least_match, first + 1) <= MAX_MATCH):
        match, inputs = _guess(cta, history, position, last, inputs)

    is_usable = has_row(usable, tl.minimum(row, rows)) & (position + ahead <= of_row(settings.last_position, first))
    count = _leading_rows(cta, is_usable & (match >= of_row(settings.least_match, row)) & (inputs >= 0))
    is_guessed = tl.cast(False, tl.int1)
    if cta.plan.dims.mtp:
        guesses = _leading_rows(cta, is_usable & (ahead <= depth))
        is_guessed, count = guesses > count, tl.maximum(count, guesses)
    is_known = ~(is_guessed & (ahead > 0) & (ahead < count))
    tl.store(cta.given(row) + rows, inputs, mask=is_known & (ahead < count))
    # The host needs the drafts for their masks, and the match's length to learn from.
    record = tl.where(ahead == 0, tl.where(is_guessed, 0, match), tl.where(ahead < count, inputs, NO_DRAFT))
    is_sent = cta.is_leader() & is_known & (ahead <= rows_after(cta.batch.drafts.rows, first))
    tl.store(cta.batch.drafts.sent + cta.step.number * rows + row, record, mask=is_sent, cache_modifier=".wt")
    return (1 << count) - 1, is_guessed


@triton.jit
def _leading_rows(cta: CTA, has_draft: tl.tensor) -> tl.tensor:
    """Count a sequence's first row, and those after it up to the first that has no draft."""
    ahead = _rows_ahead(cta)
    return tl.min(tl.where(has_draft | (ahead == 0), cta.plan.batch_rows, ahead), 0)


@triton.jit
def _guess(
    cta: CTA, history: tl.tensor, position: tl.tensor, row: tl.tensor, chosen: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return a match's length, and the token that `row` chose followed by drafts. Forced ones count as a full match."""
    ahead = _rows_ahead(cta)
    is_row = ahead < cta.plan.batch_rows
    forced = tl.load(forced_tokens_of(cta, row) + ahead, is_row & has_row(cta.batch.masks.rows, row), other=NO_DRAFT)
    match, inputs = tl.cast(MAX_MATCH, tl.int32), forced
    if tl.max(tl.where(ahead == 0, forced != chosen, (ahead == 1) & (forced < 0)).to(tl.int32), 0) != 0:
        match, end = best_match(cta, history, position)
        period = position - end  # a match that runs into the end of the history repeats
        inputs = tl.load(history + end + 1 + (ahead + period - 1) % period, mask=is_row, other=NO_DRAFT)
    return match, inputs


@triton.jit
def _rows_ahead(cta: CTA) -> tl.tensor:
    """Return indices that count rows from a sequence's first, and go on until every thread has some.

    The compiler can't tell that threads agree on a reduction within a warp, and would then guard every later shuffle.
    """
    return cta.layouts.columns(4 * cta.layouts.threads)
