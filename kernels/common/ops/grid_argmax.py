"""The end of a step: all programs of all lanes agree on the next token, and on whether to go on."""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.collectives import gather
from kogtune.kernels.common.sync.peer_buffer import CANDIDATES
from kogtune.kernels.common.sync.words import TAG_BITS

HALT = tl.constexpr(1 << 56)  # outranks every candidate


@triton.constexpr_function
def padded_senders(ctas: int, least: int) -> int:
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
    sender, _, word = cta.layouts.grid(padded_senders(ctas, cta.layouts.threads), 1, 4, 4)
    # Steps alternate between two ballots, as a program with no rows can be a whole vote ahead of another.
    buffer = cta.plan.buffers.candidates + step % 2 * (4 * ctas)

    mine = tl.max(tl.max(candidates, 1), 0)  # its barrier puts every thread's stores before the fence
    exchange.fence()
    words = candidate_to_words(mine, word)
    exchange.publish(buffer + 4 * cta.index.in_lane + word, words, tag, word < 4)
    exchange.end_phase()
    received = exchange.receive(buffer + 4 * sender + word, tag, sender < ctas)
    exchange.fence()
    winner = _best_received(cta, received, word)
    if cta.plan.sharding.lanes > 1:  # each lane's winner is its vote in a second round
        winner = _best_received(
            cta, gather(cta, CANDIDATES + step % 2, sender, word, candidate_to_words(winner, word), tag), word
        )
    return winner


@triton.jit
def candidate_to_words(candidate: tl.tensor, word: tl.tensor) -> tl.tensor:
    return ((candidate.to(tl.int64) >> (16 * word).to(tl.int64)) & 0xFFFF).to(tl.int32) << TAG_BITS


@triton.jit
def words_to_candidates(received: tl.tensor, word: tl.tensor) -> tl.tensor:
    return tl.sum(((received >> TAG_BITS) & 0xFFFF).to(tl.int64) << (16 * word).to(tl.int64), 2)


@triton.jit
def _best_received(cta: CTA, received: tl.tensor, word: tl.tensor) -> tl.tensor:
    candidates = words_to_candidates(received, word)
    return tl.max(tl.max(tl.where(cta.exchange.aborted(), HALT, candidates), 1), 0)
