"""The host memory that a running launch shares with the host: tokens, drafts and log-probabilities out, masks in."""

import math
from collections.abc import Sequence
from itertools import takewhile

import numpy as np
import torch
from numpy.typing import NDArray

from kogtune.engine.backends.batch import Draft, Row, StepOutput, VerifiedStep
from kogtune.engine.backends.launcher import Launcher
from kogtune.engine.sampling.constraint import Matcher
from kogtune.engine.sampling.logprobs import TokenLogprobs
from kogtune.kernels import drafts
from kogtune.kernels.common.ops.logprobs import LEAST_ENTRIES, RECORD_SHAPE
from kogtune.kernels.sampling import ID_BITS, MAX_VOCAB, UNIT_MASS, mask_words

LOGPROB_STEPS = 512  # the most steps in a launch that sends log-probabilities
_PENDING = -1  # the kernel never sends this
_ALL_STEPS = 2**31 - 1
_ID_BITS = int(ID_BITS.value)
_REJECTED, _NO_DRAFT, _FORCED_WORDS = (int(it.value) for it in (drafts.REJECTED, drafts.NO_DRAFT, drafts.FORCED_WORDS))


class Mailbox:
    """Follows one launch at a time. It knows a sequence by its first row, which is the `entry` of its outputs."""

    def __init__(self, launcher: Launcher, max_steps: int, batch_rows: int, vocab: int) -> None:
        self.chosen = launcher.empty((max_steps, batch_rows), torch.int32, None)
        self.times_ns = launcher.empty((max_steps,), torch.int64, None)
        self.drafts = launcher.empty((drafts.MAX_DRAFTING_STEPS, batch_rows), torch.int32, None)
        self.records = launcher.empty((LOGPROB_STEPS, batch_rows, *RECORD_SHAPE), torch.int64, None)
        self.masks = launcher.empty((batch_rows, mask_words(vocab) + _FORCED_WORDS), torch.int32, None)
        self.steps_sent = launcher.empty((1,), torch.int32, None)
        self._chosen, self._records = self.chosen.numpy(), self.records.numpy()
        self._times_ns, self._drafts = self.times_ns.numpy(), self.drafts.numpy()
        self._masks, self._steps_sent = self.masks.numpy(), self.steps_sent.numpy()
        self._rows: Sequence[Row] = ()
        self.live: dict[int, Draft] = {}  # the sequences of the next step to be read, and what they check in it

    def open(self, rows: Sequence[Row], steps: int, is_timed: bool) -> None:
        """Get ready for a launch of these rows. Only a batched build can be timed."""
        self._rows, self._steps, self._is_timed = rows, steps, is_timed
        self._step, self._made = 0, [0] * len(rows)
        self._chosen[:steps] = self._times_ns[:steps] = self._drafts[:steps] = _PENDING
        for index, row in enumerate(rows):
            self._records[:steps, index, : record_entries(row)] = _PENDING
        self.live = {index: row.draft for index, row in enumerate(rows) if not row.is_draft}
        self._send_masks()

    def close(self) -> None:
        """Let a cancelled launch end without waiting for masks."""
        self._steps_sent[0], self._rows = _ALL_STEPS, ()

    def read(self) -> VerifiedStep | None:
        """Return the next step, or None until all of it has arrived.

        This also tells the processors of its tokens, and sends the masks that the kernel will soon wait for.
        """
        step, tokens, outputs, following = self._step, self._chosen[self._step].tolist(), [], {}
        for first, draft in self.live.items():
            if not (accepted := self._accepted(first, len(draft.tokens), tokens)):
                return None
            outputs += accepted
            made, token = self._made[first] + len(accepted), accepted[-1].token
            if step + 1 < self._steps and self._rows[first].sampler.goes_on(made, token):
                if (its_next := self._next_draft(first)) is None:
                    return None
                following[first] = its_next
        if self._is_timed and self._times_ns[step] == _PENDING:
            return None
        seconds = int(self._times_ns[step] - self._times_ns[step - 1]) / 1e9 if self._is_timed and step else None
        for first, token, *_ in outputs:
            self._made[first] += 1
            if processor := self._rows[first].processor:
                processor.advance(token)
        checked, self.live, self._step = self.live, following, step + 1
        self._send_masks()
        return VerifiedStep(outputs, checked, seconds)

    def _accepted(self, first: int, drafted: int, tokens: list[int]) -> list[StepOutput] | None:
        """Return the outputs of a sequence's rows that count, or None until all of them have arrived."""
        outputs, count = [], self._rows[first].sampler.logprobs
        for index in range(first, first + drafted + 1):
            if (token := tokens[index]) == _PENDING:
                return None
            if token == _REJECTED:
                break
            logprobs = None
            if count is not None:
                record = self._records[self._step, index, : record_entries(self._rows[first])].ravel().tolist()
                if _PENDING in record:
                    return None
                logprobs = _read_record(record, token, count)
            outputs.append(StepOutput(first, token, logprobs, drafted))
        return outputs

    def _next_draft(self, first: int) -> Draft | None:
        """Return what the kernel has drafted for a sequence's next step, or None until it has arrived."""
        if not (lookup := self._rows[first].lookup):
            return Draft()
        match, *tokens = record = self._drafts[self._step, first : first + len(lookup.least_matches) + 1].tolist()
        return None if _PENDING in record else Draft(list(takewhile(_NO_DRAFT.__ne__, tokens)), match)

    def _send_masks(self) -> None:
        for first, draft in self.live.items():
            if matcher := (row := self._rows[first]).matcher:
                _write_masks(self._masks[first : first + len(draft.tokens) + 1], row, matcher, draft.tokens)
        self._steps_sent[0] = self._step + 1


def _write_masks(masks: NDArray[np.int32], row: Row, matcher: Matcher, draft: Sequence[int]) -> None:
    """Write the mask of each of a sequence's rows. A fork of its matcher follows the draft as far as it can."""
    _write_mask(masks[0], row, matcher)
    fork = matcher.fork() if draft else matcher
    for index, token in enumerate(draft, 1):
        if is_allowed := masks[index - 1, token // 32] >> token % 32 & 1 and token not in row.sampler.end_tokens:
            fork.consume(token)
            _write_mask(masks[index], row, fork)
        if not is_allowed or fork.error:
            masks[index:] = _REJECTED  # as a mask, this allows nearly any token
            return


def _write_mask(words: NDArray[np.int32], row: Row, matcher: Matcher) -> None:
    """Write one row's mask, and after it the forced tokens, if the kernel drafts for itself."""
    matcher.fill_mask(words[:-_FORCED_WORDS])
    forced = matcher.forced_tokens()[:_FORCED_WORDS] if row.lookup else []
    words[-_FORCED_WORDS:] = [*forced, *[_NO_DRAFT] * (_FORCED_WORDS - len(forced))]


def record_entries(row: Row) -> int:
    """Return how many entries of its log-probability record the kernel is to write."""
    return 0 if row.sampler.logprobs is None else max(row.sampler.logprobs, LEAST_ENTRIES.value)


def _read_record(record: list[int], token: int, count: int) -> TokenLogprobs:
    """Turn a record into log-probabilities. kernels/common/ops/logprobs.py has its layout."""
    ranked, (chosen_key, mass, *_) = record[::2], record[1::2]
    chosen, *logits = _from_ordered([chosen_key, *(packed >> _ID_BITS for packed in ranked)]).tolist()
    log_total = logits[0] + math.log(max(mass, 1) / UNIT_MASS.value)  # the mass is 0 only if the logits are NaN
    # A packed logit of 0 means that the vocabulary has no more tokens.
    top = (
        (~packed & MAX_VOCAB, logit - log_total)
        for packed, logit in zip(ranked[:count], logits, strict=False)
        if packed
    )
    return TokenLogprobs(token, chosen - log_total, tuple(top))


def _from_ordered(keys: list[int]) -> NDArray[np.float32]:
    """Undo `kernels.sampling.ordered`."""
    return np.array([key ^ (0x80000000 if key >> 31 else 0xFFFFFFFF) for key in keys], np.uint32).view(np.float32)
