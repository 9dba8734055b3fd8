"""Finds where a sequence's last tokens occurred before. engine/speculation/ngram.py does the same on the host.

Every CTA scans the whole history, and so they all agree without an exchange.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.drafts import CONTENDERS, MAX_MATCH

_VOTERS = tl.constexpr(1024)  # positions this far apart share a voter, which keeps the best of their matches
_END_BITS = tl.constexpr(26)  # a match is its length above the position where it ends, so that matches sort by both
_END_MASK = tl.constexpr((1 << 26) - 1)


@triton.jit
def best_match(cta: CTA, history: tl.tensor, position: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the length and the last position of the best earlier match of the tokens up to `position`.

    The longest wins, then the one whose next token is the most frequent, then the latest. `history` must have
    `MAX_MATCH` negative words before it.
    """
    voter = cta.layouts.columns(_VOTERS)
    matches = voter * 0
    for start in range(0, position, _VOTERS):
        matches = tl.maximum(matches, _matches_ending_at(history, position, start + voter))
    best = tl.max(matches, 0)
    length = best >> _END_BITS
    if length > 0:
        best = _most_frequent(history, tl.where(matches >> _END_BITS == length, matches, 0))
    return length, best & _END_MASK


@triton.jit
def _matches_ending_at(history: tl.tensor, position: tl.tensor, ends: tl.tensor) -> tl.tensor:
    is_match = tl.load(history + ends, mask=ends < position, other=-1) == tl.load(history + position)
    goes_on, length = is_match, is_match.to(tl.int32)
    for back in tl.static_range(1, MAX_MATCH):  # no load waits for another
        goes_on &= tl.load(history + ends - back, mask=is_match, other=-1) == tl.load(history + position - back)
        length += goes_on.to(tl.int32)
    return tl.where(is_match, length << _END_BITS | ends, 0)


@triton.jit
def _most_frequent(history: tl.tensor, matches: tl.tensor) -> tl.tensor:
    """Return the latest of the `matches` that the most frequent token follows. A voter with no match has 0."""
    following = tl.load(history + (matches & _END_MASK) + 1, mask=matches > 0, other=-1)
    best, most, contenders, uncounted = 0, 0, 0, tl.sum((matches > 0).to(tl.int32), 0)
    while (uncounted > most) & (contenders < CONTENDERS):
        latest = tl.max(matches, 0)
        agrees = following == tl.load(history + (latest & _END_MASK) + 1)
        votes = tl.sum(agrees.to(tl.int32), 0)
        best, most = tl.where(votes > most, latest, best), tl.maximum(votes, most)
        matches, uncounted, contenders = tl.where(agrees, 0, matches), uncounted - votes, contenders + 1
    return best
