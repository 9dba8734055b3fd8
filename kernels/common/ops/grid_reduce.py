"""Computes a grid-wide maximum and twelve sums, in integers so that every CTA of every lane gets the same bits."""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.collectives import gather
from kogtune.kernels.common.ops.grid_argmax import candidate_to_words, largest, padded_senders, words_to_candidates
from kogtune.kernels.common.sync.peer_buffer import REDUCTIONS
from kogtune.kernels.common.sync.words import TAG_BITS, TAG_MASK
from kogtune.kernels.plan import REDUCE_WORDS

COLUMNS = tl.constexpr(12)
ABORTED = tl.constexpr(2**64 - 1)  # returned as the maximum if a wait has timed out
_CANDIDATE_WORDS = tl.constexpr(4)  # the columns' words follow the candidate's
_DIGIT_BITS = tl.constexpr(5)  # a wide number is summed as one digit in each column


@triton.jit
def columns(cta: CTA) -> tl.tensor:
    """Return the column number of each word that a CTA sends. The candidate's words have negative numbers."""
    _, _, word = cta.layouts.grid(1, 1, REDUCE_WORDS, 4)
    return word - _CANDIDATE_WORDS


@triton.jit
def grid_reduce(
    cta: CTA, candidate: tl.tensor, counts: tl.tensor, reductions: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the highest 64-bit `candidate`, and the sum of each column of `counts`. A lane's sums must fit 24 bits.

    `reductions` counts the launch's grid reduces so far. They alternate between two buffers, as grid argmaxes do.
    """
    ctas: tl.constexpr = cta.plan.ctas
    exchange = cta.exchange
    sender, _, word = cta.layouts.grid(padded_senders(ctas, cta.layouts.threads // 4), 1, REDUCE_WORDS, 4)
    buffer, tag = cta.plan.buffers.reductions + reductions % 2 * (REDUCE_WORDS * ctas), reductions % TAG_MASK + 1

    exchange.publish(
        buffer + REDUCE_WORDS * cta.index.in_lane + word, _as_words(candidate, counts, word), tag, word >= 0
    )
    exchange.end_phase()
    candidate, counts = _add_up(cta, exchange.receive(buffer + REDUCE_WORDS * sender + word, tag, sender < ctas), word)
    if cta.plan.sharding.lanes > 1:
        received = gather(cta, REDUCTIONS + reductions % 2, sender, word, _as_words(candidate, counts, word), tag)
        candidate, counts = _add_up(cta, received, word)
    return cta.uniform(candidate), counts


@triton.jit
def grid_max_and_sum(
    cta: CTA, candidate: tl.tensor, amount: tl.tensor, reductions: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the highest `candidate` and the total `amount`, which must fit 60 bits. It is one grid reduce."""
    column = columns(cta)
    shift = (_DIGIT_BITS * tl.maximum(column, 0)).to(tl.int64)
    digits = ((amount >> shift) & ((1 << _DIGIT_BITS) - 1)).to(tl.int32)
    candidate, digits = grid_reduce(cta, candidate, digits, reductions)
    total = tl.sum(tl.sum(tl.sum(tl.where(column >= 0, digits.to(tl.int64) << shift, 0), 2), 1), 0)
    return candidate, cta.uniform(total)


@triton.jit
def _as_words(candidate: tl.tensor, counts: tl.tensor, word: tl.tensor) -> tl.tensor:
    return tl.where(word < _CANDIDATE_WORDS, candidate_to_words(candidate, word % _CANDIDATE_WORDS), counts << TAG_BITS)


@triton.jit
def _add_up(cta: CTA, received: tl.tensor, word: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    candidates = words_to_candidates(tl.where(word < _CANDIDATE_WORDS, received, 0), word % _CANDIDATE_WORDS)
    candidate = largest(tl.where(cta.exchange.aborted(), ABORTED, candidates.to(tl.uint64)))
    return candidate, tl.sum((received >> TAG_BITS) & 0xFFFFFF, 0, keep_dims=True)
