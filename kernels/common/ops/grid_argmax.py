"""Ends a step: all CTAs of all lanes agree on the next token, and on whether to continue."""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.collectives import gather
from kogtune.kernels.common.sync.peer_buffer import CANDIDATES
from kogtune.kernels.common.sync.words import TAG_BITS

HALT = tl.constexpr(1 << 56)  # compares higher than every candidate


@triton.constexpr_function
def padded_senders(ctas: int, least: int) -> int:
    """Return the length of the axis that has an entry for each CTA: a power of two, and at least `least`.

    `least` gives each thread words of its own. A reduction would ignore a thread that held only a replica.
    """
    return max(least, 1 << (ctas - 1).bit_length())


@triton.jit
def grid_argmax(cta: CTA, candidates: tl.tensor, step: tl.tensor, tag: tl.tensor) -> tl.tensor:
    """Return the highest of all CTAs' packed `candidates`, with HALT set if any launch was aborted.

    A candidate is 64 bits, sent as four words. The fences here also order this step's KV cache writes before the next
    step's loads and TMA copies, and order any abort before the token that it made invalid.
    """
    ctas: tl.constexpr = cta.plan.ctas
    exchange = cta.exchange
    sender, _, word = cta.layouts.grid(padded_senders(ctas, cta.layouts.threads), 1, 4, 4)
    # Steps alternate between two buffers, because a CTA with no rows can be a whole argmax ahead of another.
    buffer = cta.plan.buffers.candidates + step % 2 * (4 * ctas)

    mine = tl.max(tl.max(candidates, 1), 0)  # this barrier orders every thread's stores before the fence
    exchange.fence()
    words = candidate_to_words(mine, word)
    exchange.publish(buffer + 4 * cta.index.in_lane + word, words, tag, word < 4)
    exchange.end_phase()
    received = exchange.receive(buffer + 4 * sender + word, tag, sender < ctas)
    exchange.fence()
    winner = _best_received(cta, received, word)
    if cta.plan.sharding.lanes > 1:  # each lane's winner is its candidate in a second round
        winner = _best_received(
            cta, gather(cta, CANDIDATES + step % 2, sender, word, candidate_to_words(winner, word), tag), word
        )
    return winner


@triton.jit
def candidate_to_words(candidate: tl.tensor, word: tl.tensor) -> tl.tensor:
    """Split a 64-bit candidate into four untagged words of 16 bits each."""
    return ((candidate.to(tl.int64) >> (16 * word).to(tl.int64)) & 0xFFFF).to(tl.int32) << TAG_BITS


@triton.jit
def words_to_candidates(received: tl.tensor, word: tl.tensor) -> tl.tensor:
    """Join each sender's four words into its candidate."""
    return tl.sum(((received >> TAG_BITS) & 0xFFFF).to(tl.int64) << (16 * word).to(tl.int64), 2)


@triton.jit
def _best_received(cta: CTA, received: tl.tensor, word: tl.tensor) -> tl.tensor:
    candidates = words_to_candidates(received, word)
    return tl.max(tl.max(tl.where(cta.exchange.aborted(), HALT, candidates), 1), 0)
