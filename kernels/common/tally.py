"""One round in which all programs of all lanes find a maximum and twelve sums. Integers keep them of one mind."""

import triton
import triton.language as tl

from kogtune.kernels.common.collectives import gather
from kogtune.kernels.common.election import count_voters, vote_words, votes_heard
from kogtune.kernels.common.mail import TALLIES
from kogtune.kernels.common.program import Program
from kogtune.kernels.common.words import TAG_BITS, TAG_MASK
from kogtune.kernels.plan import TALLY_WORDS

COLUMNS = tl.constexpr(12)
ABORTED = tl.constexpr(2**64 - 1)  # the highest vote, if a wait has timed out
_VOTE_WORDS = tl.constexpr(4)  # the columns follow these


@triton.jit
def columns(program: Program) -> tl.tensor:
    """The columns' numbers. They start below 0, where the vote goes."""
    _, _, word = program.layouts.grid(1, 1, TALLY_WORDS, 4)
    return word - _VOTE_WORDS


@triton.jit
def tally(program: Program, vote: tl.tensor, counts: tl.tensor, turn: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The highest 64-bit `vote`, and the sum of each column of `counts`. A lane's sums must fit 24 bits.

    `turn` counts the launch's tallies. They alternate between two sheets, as the election's votes do.
    """
    programs: tl.constexpr = program.plan.programs
    exchange = program.exchange
    voter, _, word = program.layouts.grid(count_voters(programs, program.layouts.threads // 4), 1, TALLY_WORDS, 4)
    sheet, tag = program.plan.buffers.tallies + turn % 2 * (TALLY_WORDS * programs), turn % TAG_MASK + 1

    exchange.publish(sheet + TALLY_WORDS * program.seat.index + word, _as_words(vote, counts, word), tag, word >= 0)
    exchange.end_phase()
    vote, counts = _add_up(program, exchange.receive(sheet + TALLY_WORDS * voter + word, tag, voter < programs), word)
    if program.plan.split.lanes > 1:
        heard = gather(program, TALLIES + turn % 2, voter, word, _as_words(vote, counts, word), tag)
        vote, counts = _add_up(program, heard, word)
    return vote, counts


@triton.jit
def _as_words(vote: tl.tensor, counts: tl.tensor, word: tl.tensor) -> tl.tensor:
    return tl.where(word < _VOTE_WORDS, vote_words(vote, word % _VOTE_WORDS), counts << TAG_BITS)


@triton.jit
def _add_up(program: Program, heard: tl.tensor, word: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    votes = votes_heard(tl.where(word < _VOTE_WORDS, heard, 0), word % _VOTE_WORDS).to(tl.uint64)
    vote = tl.max(tl.max(tl.where(program.exchange.aborted(), ABORTED, votes), 1), 0)
    return vote, tl.sum((heard >> TAG_BITS) & 0xFFFFFF, 0, keep_dims=True)
