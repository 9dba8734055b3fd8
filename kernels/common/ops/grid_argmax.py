"""The end of a step: all programs of all lanes agree on the next token, and on whether to go on."""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.collectives import gather
from kogtune.kernels.common.sync.peer_buffer import CANDIDATES
from kogtune.kernels.common.sync.words import TAG_BITS

HALT = tl.constexpr(1 << 56)  # outranks every candidate


@triton.constexpr_function
def count_voters(ctas: int, least: int) -> int:
    """`least` gives each thread words of its own: a reduction would ignore threads that hold only a replica."""
    return max(least, 1 << (ctas - 1).bit_length())


@triton.jit
def grid_argmax(cta: CTA, candidates: tl.tensor, step: tl.tensor, tag: tl.tensor) -> tl.tensor:
    """The highest of all programs' ranked `candidates`, with HALT set if any launch was aborted.

    A vote is 64 bits in four words. Its fences also order this step's KV entries before the next
    step's loads and bulk copies, and any abort before the token that it spoiled.
    """
    ctas: tl.constexpr = cta.plan.ctas
    exchange = cta.exchange
    voter, _, word = cta.layouts.grid(count_voters(ctas, cta.layouts.threads), 1, 4, 4)
    # Steps alternate between two ballots, as a program with no rows can be a whole vote ahead of another.
    ballot = cta.plan.buffers.candidates + step % 2 * (4 * ctas)

    mine = tl.max(tl.max(candidates, 1), 0)  # its barrier puts every thread's stores before the fence
    exchange.fence()
    words = vote_words(mine, word)
    exchange.publish(ballot + 4 * cta.where.index + word, words, tag, word < 4)
    exchange.end_phase()
    heard = exchange.receive(ballot + 4 * voter + word, tag, voter < ctas)
    exchange.fence()
    winner = _count(cta, heard, word)
    if cta.plan.sharding.lanes > 1:  # each lane's winner is its vote in a second round
        winner = _count(cta, gather(cta, CANDIDATES + step % 2, voter, word, vote_words(winner, word), tag), word)
    return winner


@triton.jit
def vote_words(vote: tl.tensor, word: tl.tensor) -> tl.tensor:
    return ((vote.to(tl.int64) >> (16 * word).to(tl.int64)) & 0xFFFF).to(tl.int32) << TAG_BITS


@triton.jit
def votes_heard(heard: tl.tensor, word: tl.tensor) -> tl.tensor:
    return tl.sum(((heard >> TAG_BITS) & 0xFFFF).to(tl.int64) << (16 * word).to(tl.int64), 2)


@triton.jit
def _count(cta: CTA, heard: tl.tensor, word: tl.tensor) -> tl.tensor:
    candidates = votes_heard(heard, word)
    return tl.max(tl.max(tl.where(cta.exchange.aborted(), HALT, candidates), 1), 0)
