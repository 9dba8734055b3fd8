"""The end of a step: all programs of all lanes agree on the next token, and on whether to go on."""

import triton
import triton.language as tl

from kogtune.kernels.common.collectives import gather
from kogtune.kernels.common.mail import BALLOTS
from kogtune.kernels.common.program import Program
from kogtune.kernels.common.words import TAG_BITS

HALT = tl.constexpr(1 << 56)  # outranks every candidate


@triton.constexpr_function
def count_voters(programs: int, least: int) -> int:
    """`least` gives each thread words of its own: a reduction would ignore threads that hold only a replica."""
    return max(least, 1 << (programs - 1).bit_length())


@triton.jit
def elect(program: Program, candidates: tl.tensor, step: tl.tensor, tag: tl.tensor) -> tl.tensor:
    """The highest of all programs' ranked `candidates`, with HALT set if any launch was aborted.

    A vote is 64 bits in four words. Its fences also order this step's KV entries before the next
    step's loads and bulk copies, and any abort before the token that it spoiled.
    """
    programs: tl.constexpr = program.plan.programs
    exchange = program.exchange
    voter, _, word = program.layouts.grid(count_voters(programs, program.layouts.threads), 1, 4, 4)
    # Steps alternate between two ballots, as a program with no rows can be a whole vote ahead of another.
    ballot = program.plan.buffers.votes + step % 2 * (4 * programs)

    mine = tl.max(tl.max(candidates, 1), 0)  # its barrier puts every thread's stores before the fence
    exchange.fence()
    words = vote_words(mine, word)
    exchange.publish(ballot + 4 * program.seat.index + word, words, tag, word < 4)
    exchange.end_phase()
    heard = exchange.receive(ballot + 4 * voter + word, tag, voter < programs)
    exchange.fence()
    winner = _count(program, heard, word)
    if program.plan.split.lanes > 1:  # each lane's winner is its vote in a second round
        winner = _count(program, gather(program, BALLOTS + step % 2, voter, word, vote_words(winner, word), tag), word)
    return winner


@triton.jit
def vote_words(vote: tl.tensor, word: tl.tensor) -> tl.tensor:
    return ((vote.to(tl.int64) >> (16 * word).to(tl.int64)) & 0xFFFF).to(tl.int32) << TAG_BITS


@triton.jit
def votes_heard(heard: tl.tensor, word: tl.tensor) -> tl.tensor:
    return tl.sum(((heard >> TAG_BITS) & 0xFFFF).to(tl.int64) << (16 * word).to(tl.int64), 2)


@triton.jit
def _count(program: Program, heard: tl.tensor, word: tl.tensor) -> tl.tensor:
    votes = votes_heard(heard, word)
    return tl.max(tl.max(tl.where(program.exchange.aborted(), HALT, votes), 1), 0)
