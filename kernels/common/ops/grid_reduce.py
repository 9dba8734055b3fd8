"""One round in which all programs of all lanes find a maximum and twelve sums. Integers keep them of one mind."""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.collectives import gather
from kogtune.kernels.common.ops.grid_argmax import count_voters, vote_words, votes_heard
from kogtune.kernels.common.sync.peer_buffer import REDUCTIONS
from kogtune.kernels.common.sync.words import TAG_BITS, TAG_MASK
from kogtune.kernels.plan import REDUCE_WORDS

COLUMNS = tl.constexpr(12)
ABORTED = tl.constexpr(2**64 - 1)  # the highest vote, if a wait has timed out
_VOTE_WORDS = tl.constexpr(4)  # the columns follow these


@triton.jit
def columns(cta: CTA) -> tl.tensor:
    """The columns' numbers. They start below 0, where the vote goes."""
    _, _, word = cta.layouts.grid(1, 1, REDUCE_WORDS, 4)
    return word - _VOTE_WORDS


@triton.jit
def grid_reduce(cta: CTA, vote: tl.tensor, counts: tl.tensor, turn: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The highest 64-bit `vote`, and the sum of each column of `counts`. A lane's sums must fit 24 bits.

    `turn` counts the launch's tallies. They alternate between two sheets, as the election's votes do.
    """
    ctas: tl.constexpr = cta.plan.ctas
    exchange = cta.exchange
    voter, _, word = cta.layouts.grid(count_voters(ctas, cta.layouts.threads // 4), 1, REDUCE_WORDS, 4)
    sheet, tag = cta.plan.buffers.reductions + turn % 2 * (REDUCE_WORDS * ctas), turn % TAG_MASK + 1

    exchange.publish(sheet + REDUCE_WORDS * cta.where.index + word, _as_words(vote, counts, word), tag, word >= 0)
    exchange.end_phase()
    vote, counts = _add_up(cta, exchange.receive(sheet + REDUCE_WORDS * voter + word, tag, voter < ctas), word)
    if cta.plan.sharding.lanes > 1:
        heard = gather(cta, REDUCTIONS + turn % 2, voter, word, _as_words(vote, counts, word), tag)
        vote, counts = _add_up(cta, heard, word)
    return vote, counts


@triton.jit
def _as_words(vote: tl.tensor, counts: tl.tensor, word: tl.tensor) -> tl.tensor:
    return tl.where(word < _VOTE_WORDS, vote_words(vote, word % _VOTE_WORDS), counts << TAG_BITS)


@triton.jit
def _add_up(cta: CTA, heard: tl.tensor, word: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    candidates = votes_heard(tl.where(word < _VOTE_WORDS, heard, 0), word % _VOTE_WORDS).to(tl.uint64)
    vote = tl.max(tl.max(tl.where(cta.exchange.aborted(), ABORTED, candidates), 1), 0)
    return vote, tl.sum((heard >> TAG_BITS) & 0xFFFFFF, 0, keep_dims=True)
