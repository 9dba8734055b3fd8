"""Sends the host what it needs for a token's log-probability, and for those of the likeliest tokens.

Each grid reduce finds the next likeliest token, and carries one sum. The first sum is the chosen token's logit, which
one CTA has. The second is the softmax's denominator, which needs the highest logit. A row's record has a packed logit
and a sum for each reduce. engine/sampling/logprobs.py computes the same in torch.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.grid_reduce import ABORTED, grid_max_and_sum
from kogtune.kernels.common.ops.own_logits import chunk_at, chunk_count, chunk_zeros, logits_of
from kogtune.kernels.common.step_state import of_row
from kogtune.kernels.sampling import ID_BITS, MAX_LOGPROBS, from_ordered, ordered, pack_score, to_mass

RECORD_SHAPE = MAX_LOGPROBS, 2
LEAST_ENTRIES = tl.constexpr(2)  # one for each of the two sums
_RECORD_SIZE = tl.constexpr(2 * MAX_LOGPROBS)


@triton.jit
def send_logprobs(cta: CTA, row: tl.tensor, token: tl.tensor, reductions: tl.tensor) -> tl.tensor:
    """Write a batch row's record for this step, and return the launch's new count of grid reduces."""
    record = cta.batch.logprobs.records + (cta.step.number * cta.plan.batch_rows + row) * _RECORD_SIZE
    entries = of_row(cta.batch.rows.logprob_entries, row)
    last = tl.cast(2**62, tl.int64)
    for entry in tl.range(entries, disable_licm=True):
        best, total = _scan(cta, row, token, entry, last)
        found, total = grid_max_and_sum(cta, best, total, reductions + entry)
        last, is_sent = found.to(tl.int64), cta.is_leader() & (found != ABORTED)
        tl.store(record + 2 * entry, last, mask=is_sent, cache_modifier=".wt")
        tl.store(record + 2 * entry + 1, total, mask=is_sent, cache_modifier=".wt")
    return reductions + entries


@triton.jit
def _scan(cta: CTA, row: tl.tensor, token: tl.tensor, entry: tl.tensor, last: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return this CTA's best packed logit below `last`, and its part of this entry's sum."""
    best, total = chunk_zeros(cta, tl.int64), chunk_zeros(cta, tl.int64)
    for number in range(chunk_count(cta)):
        chunk = chunk_at(cta, number)
        logits = chunk.load(logits_of(cta, row))
        packed = pack_score(logits, chunk.ids)
        best = tl.where(chunk.real & (packed < last), tl.maximum(best, packed), best)
        if entry == 0:
            total += tl.where(chunk.real & (chunk.ids == token), ordered(logits), 0)
        elif entry == 1:
            total += tl.where(chunk.real, to_mass(logits - from_ordered(last >> ID_BITS)), 0)
    return tl.max(best, 0), tl.sum(total, 0)
