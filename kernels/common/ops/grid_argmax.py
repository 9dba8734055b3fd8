"""Ends a step: all CTAs of all lanes agree on each batch row's next token, and on whether to continue."""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.collectives import gather
from kogtune.kernels.common.sync.peer_buffer import CANDIDATES
from kogtune.kernels.common.sync.words import TAG_BITS
from kogtune.kernels.sampling import unpack_id
from kogtune.kernels.tiled import RESULT_COLUMNS

# A step's verdict. After PAUSE its tokens count, but no step follows. After ABORT they are invalid.
CONTINUE, PAUSE, ABORT = (tl.constexpr(verdict) for verdict in range(3))
_VERDICT_SHIFT = tl.constexpr(56)  # it travels in the bits above a candidate


@triton.constexpr_function
def padded_senders(ctas: int, least: int) -> int:
    """Return the length of the axis that has an entry for each CTA: a power of two, and at least `least`.

    `least` gives each thread words of its own. A reduction would ignore a thread that held only a replica.
    """
    return max(least, 1 << (ctas - 1).bit_length())


@triton.jit
def grid_argmax(cta: CTA, candidates: tl.tensor, verdict: tl.tensor, tag: tl.tensor) -> tuple[tl.tuple, tl.tensor]:
    """Return each batch row's best token among all CTAs' packed `candidates`, and the gravest of their verdicts.

    A candidate is sent as four words. The fences here also order this step's KV cache writes before the next step's
    loads and TMA copies, and order any abort before the token that it made invalid.
    """
    ctas: tl.constexpr = cta.plan.ctas
    rows: tl.constexpr = cta.plan.batch_rows
    exchange = cta.exchange
    sender, row, word = cta.layouts.grid(padded_senders(ctas, cta.layouts.threads), rows, 4, 4)
    # Calls alternate between two buffers, because a CTA with no rows can be a whole argmax ahead of another.
    turn, at, live = tag & 1, 4 * row + word, cta.is_live(row)
    buffer = cta.plan.buffers.candidates + turn * (4 * rows * ctas)

    mine = _best_of_each_row(cta, candidates)
    tl.debug_barrier()  # every thread's stores come before the fence
    exchange.fence()
    my_row, _, _ = cta.layouts.grid(rows, 1, 4, 4)  # a thread for each row
    offsets = buffer + 4 * (rows * cta.index.in_lane + my_row) + word
    exchange.publish(offsets, _to_words(mine, verdict, word), tag, cta.is_live(my_row) & (word < 4))
    exchange.end_phase()
    received = exchange.receive(buffer + 4 * rows * sender + at, tag, live & (sender < ctas))
    exchange.fence()
    winners, verdict = _best_received(cta, received, word)
    if cta.plan.sharding.lanes > 1:  # each lane's winners are its candidates in a second round
        received = gather(cta, CANDIDATES + turn, sender, at, _to_words(winners, verdict, word), tag)
        winners, verdict = _best_received(cta, received, word)
    tokens = ()
    for index in tl.static_range(rows):
        token = largest(tl.max(tl.where(row == index, unpack_id(winners), 0), 2))
        tokens += (cta.uniform(token),)  # type: ignore[assignment]
    return tokens, cta.uniform(verdict)


@triton.jit
def candidate_to_words(candidate: tl.tensor, word: tl.tensor) -> tl.tensor:
    """Split a 64-bit candidate into four untagged words of 16 bits each."""
    return ((candidate.to(tl.int64) >> (16 * word).to(tl.int64)) & 0xFFFF).to(tl.int32) << TAG_BITS


@triton.jit
def words_to_candidates(received: tl.tensor, word: tl.tensor) -> tl.tensor:
    """Join each sender's four words into its candidate."""
    return tl.sum(((received >> TAG_BITS) & 0xFFFF).to(tl.int64) << (16 * word).to(tl.int64), 2)


@triton.jit
def largest(values: tl.tensor) -> tl.tensor:
    return tl.max(tl.max(values, 1), 0)


@triton.jit
def _best_of_each_row(cta: CTA, candidates: tl.tensor) -> tl.tensor:
    rows: tl.constexpr = cta.plan.batch_rows
    if rows > 1:
        best = tl.max(tl.max(candidates, 0).reshape(rows, RESULT_COLUMNS // rows), 1)
        return cta.layouts.regrid(best.reshape(rows, 1, 1), 4, 4)
    else:
        return tl.max(tl.max(candidates, 1), 0)


@triton.jit
def _to_words(candidates: tl.tensor, verdict: tl.tensor, word: tl.tensor) -> tl.tensor:
    return candidate_to_words(candidates | verdict.to(tl.int64) << _VERDICT_SHIFT, word)


@triton.jit
def _best_received(cta: CTA, received: tl.tensor, word: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the `[1, rows, 1]` winners among the senders, and the verdict."""
    candidates = words_to_candidates(received, word)
    verdict = largest(tl.where(cta.exchange.aborted(), ABORT, (candidates >> _VERDICT_SHIFT).to(tl.int32)))
    return tl.max(candidates & (1 << _VERDICT_SHIFT) - 1, 0)[None, :][:, :, None], verdict
