"""Applies a row's logit bias, penalties, `min_tokens` and grammar mask, in vLLM's order.

engine/sampling/processor.py does the same in torch.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.masks import is_allowed
from kogtune.kernels.common.ops.own_logits import Chunk, chunk_at, chunk_count, chunk_zeros, logits_of, owns
from kogtune.kernels.common.step_state import has_row, of_row
from kogtune.kernels.sampling import DISCOURAGED, IN_PROMPT, noisy_scores, pack_score

_FORBIDDEN = tl.constexpr(float("-inf"))


@triton.jit
def processed_logits_of(cta: CTA, row: tl.tensor) -> tl.tensor:
    """Return the address of a row's processed logits. The model's own are kept, for the log-probabilities."""
    return cta.batch.processors.logits + cta.index.stack_index(row).to(tl.int64) * cta.plan.head.outputs


@triton.jit
def best_processed(cta: CTA, row: tl.tensor) -> tl.tensor:
    """Process this CTA's logits of a batch row, store them for the filters, and return its best packed candidate."""
    temperature, seed = of_row(cta.batch.rows.temperature, row), of_row(cta.batch.rows.seed, row)
    best = chunk_zeros(cta, tl.int64)
    for number in range(chunk_count(cta)):
        chunk = chunk_at(cta, number)
        scores = _process(cta, row, chunk, chunk.load(logits_of(cta, row)))
        tl.store(processed_logits_of(cta, row) + chunk.outputs, scores, mask=chunk.real)
        if temperature > 0:
            scores = noisy_scores(scores, chunk.ids, cta.position(row), temperature, seed)
        best = tl.where(chunk.real, tl.maximum(best, pack_score(scores, chunk.ids)), best)
    return tl.max(best, 0)


@triton.jit
def count_token(cta: CTA, row: tl.tensor, token: tl.tensor) -> None:
    """Add a row's new token to its counts. The CTA that will read that count does so, and so needs no fence."""
    counts = cta.batch.processors.counts + _first_row(cta, row) * cta.plan.sharding.whole.vocab
    tl.atomic_add(counts + token, 1, mask=owns(cta, token), sem="relaxed")


@triton.jit
def _process(cta: CTA, row: tl.tensor, chunk: Chunk, logits: tl.tensor) -> tl.tensor:
    """Return a chunk's processed logits. A load that the row doesn't need gives a value that changes nothing."""
    rows, tables = cta.batch.rows, cta.batch.processors
    entries = _first_row(cta, row) * cta.plan.sharding.whole.vocab + chunk.ids
    bias = tl.load(tables.bias + entries, mask=chunk.real & has_row(tables.biased, row), other=0.0)
    counts = tl.load(tables.counts + entries, mask=chunk.real & has_row(tables.penalised, row), other=0)
    is_early = cta.position(row) < of_row(rows.min_position, row)
    ends = tl.load(cta.batch.ends + chunk.ids, mask=chunk.real & is_early, other=0).to(tl.int32)
    allowed = is_allowed(cta, row, chunk)
    if cta.plan.batch_rows > 1 and has_row(tables.penalised, row):
        for draft in range(_first_row(cta, row) + 1, row + 1):  # the tables count only accepted tokens
            counts += (chunk.ids == tl.load(cta.given(draft))).to(tl.int32)

    logits += bias
    factor, repeats = of_row(rows.repetition_penalty, row), (counts & (IN_PROMPT - 1)).to(tl.float32)
    logits = tl.where(counts != 0, tl.where(logits > 0, logits / factor, logits * factor), logits)
    logits -= of_row(rows.frequency_penalty, row) * repeats
    logits -= tl.where(repeats > 0, of_row(rows.presence_penalty, row), 0.0)
    logits = tl.where(has_row(ends, row), DISCOURAGED, logits)
    return tl.where(allowed, logits, _FORBIDDEN)


@triton.jit
def _first_row(cta: CTA, row: tl.tensor) -> tl.tensor:
    """Return the first row of a row's sequence, whose tables they all use."""
    return row - of_row(cta.batch.rows.behind, row)
