"""The host memory that a running launch shares with the host: tokens and log-probabilities out, grammar masks in."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from kogtune.engine.backends.batch import Row, StepOutput
from kogtune.engine.backends.launcher import Launcher
from kogtune.engine.sampling.logprobs import TokenLogprobs
from kogtune.kernels.common.ops.logprobs import LEAST_ENTRIES, RECORD_SHAPE
from kogtune.kernels.sampling import ID_BITS, MAX_VOCAB, UNIT_MASS, mask_words

LOGPROB_STEPS = 512  # the most steps in a launch that sends log-probabilities
_PENDING = -1  # no token and no word of a record is negative
_ALL_STEPS = 2**31 - 1
_ID_BITS = int(ID_BITS.value)


class Mailbox:
    def __init__(self, launcher: Launcher, max_steps: int, batch_rows: int, vocab: int) -> None:
        self.chosen = launcher.empty((max_steps, batch_rows), torch.int32, None)
        self.records = launcher.empty((LOGPROB_STEPS, batch_rows, *RECORD_SHAPE), torch.int64, None)
        self.masks = launcher.empty((batch_rows, mask_words(vocab)), torch.int32, None)
        self.steps_sent = launcher.empty((1,), torch.int32, None)
        self._chosen, self._records = self.chosen.numpy(), self.records.numpy()
        self._masks, self._steps_sent = self.masks.numpy(), self.steps_sent.numpy()
        self._rows: Sequence[Row] = ()

    def open(self, rows: Sequence[Row]) -> None:
        """Get ready for a launch of these rows."""
        self._rows = rows
        self._chosen[: max(row.sampler.max_tokens for row in rows)] = _PENDING
        for index, row in enumerate(rows):
            self._records[: row.sampler.max_tokens, index, : record_entries(row)] = _PENDING
        self.send_masks(0, range(len(rows)))

    def close(self) -> None:
        """Let a cancelled launch end without waiting for masks."""
        self._steps_sent[0], self._rows = _ALL_STEPS, ()

    def send_masks(self, step: int, live: Sequence[int]) -> None:
        for index in live:
            if matcher := self._rows[index].matcher:
                matcher.fill_mask(self._masks[index])
        self._steps_sent[0] = step + 1

    def read(self, step: int, live: Sequence[int]) -> list[StepOutput] | None:
        """Return the outputs of a step's live rows, or None until all of them have arrived."""
        tokens, outputs = self._chosen[step].tolist(), []
        for index in live:
            if (token := tokens[index]) == _PENDING:
                return None
            if (count := (row := self._rows[index]).sampler.logprobs) is None:
                outputs.append(StepOutput(index, token))
                continue
            record = self._records[step, index, : record_entries(row)].ravel().tolist()
            if _PENDING in record:
                return None
            outputs.append(StepOutput(index, token, _read_record(record, token, count)))
        return outputs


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
