"""Applies top-k, top-p and min-p without sorting.

Each filter keeps the tokens whose logits reach some floor, so the sample is the best noisy score at or above the
highest floor. Each CTA keeps its own logits, and the CTAs find the floors in a few grid reduces. Logits are compared as
`ordered` integer keys.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.grid_reduce import ABORTED, COLUMNS, columns, grid_max_and_sum, grid_reduce
from kogtune.kernels.common.ops.own_logits import Chunk, chunk_at, chunk_count, chunk_zeros
from kogtune.kernels.common.step_state import of_row
from kogtune.kernels.sampling import from_ordered, noisy_scores, ordered, pack_score, to_mass

_KEY_MASK = tl.constexpr(2**32 - 1)


@triton.jit
def best_filtered(cta: CTA, row: tl.tensor, stored: tl.tensor, reductions: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return this CTA's packed candidate among a row's `stored` logits, and the new count of grid reduces.

    The best candidate of all CTAs passes the filters. Top-p works by rejection: a draw is in the nucleus if the tokens
    above it have less than `top_p` of the mass. If it isn't, no token below it is either, so the same noise draws again
    from the tokens above. One grid reduce both sums their mass and makes that next draw.
    """
    top_p, min_p_gap = of_row(cta.batch.rows.top_p, row), of_row(cta.batch.rows.min_p_gap, row)
    top, floor, reductions = _kth_highest(cta, row, stored, reductions)
    least = tl.minimum(ordered(from_ordered(top) - min_p_gap), top)  # keeps the best logit, even a NaN
    best, nucleus, drawing = tl.cast(0, tl.int64), tl.cast(0, tl.int64), True
    while drawing:
        packed, draw, mass = _draw_and_weigh(cta, row, stored, from_ordered(top), floor, least)
        draw, mass = grid_max_and_sum(cta, draw, mass, reductions)
        is_first = nucleus == 0
        if is_first:
            nucleus = tl.maximum((mass.to(tl.float64) * top_p.to(tl.float64)).to(tl.int64), 1)
        rejected = (mass >= nucleus) & (draw != 0)
        best = tl.where(is_first | rejected, packed, best)
        drawing = rejected & (draw != ABORTED) & (top_p < 1.0)
        floor, reductions = _KEY_MASK - (draw.to(tl.int64) & _KEY_MASK) + 1, reductions + 1
    return best, reductions


@triton.jit
def _kth_highest(
    cta: CTA, row: tl.tensor, stored: tl.tensor, reductions: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the highest key, a floor that keeps `top_k` tokens and their ties, and the new count of grid reduces.

    Each grid reduce counts the keys that reach twelve thresholds, which narrows the search thirteenfold.
    """
    column, top_k = columns(cta), of_row(cta.batch.rows.top_k, row)
    top, floor, stride = tl.cast(0, tl.int64), tl.cast(0, tl.int64), tl.cast(2**32, tl.int64)
    searching = True
    while searching:
        stride = (stride + COLUMNS) // (COLUMNS + 1)
        counts, highest = column * 0, tl.cast(0, tl.int64)
        for number in range(chunk_count(cta)):
            chunk = chunk_at(cta, number)
            keys = _keys(chunk, chunk.load(stored))
            highest = tl.maximum(highest, tl.max(keys, 0))
            for threshold in range(COLUMNS):
                reaching = tl.sum((keys >= floor + stride * (threshold + 1)).to(tl.int32), 0)
                counts += tl.where(column == threshold, reaching, 0)
        highest, counts = grid_reduce(cta, highest, counts, reductions)
        # Find the highest threshold that top_k keys reach. The lowest bit of `found` is set if exactly top_k do.
        enough = (column >= 0) & (counts >= top_k)
        found = tl.where(enough, 2 * (column + 1) + (counts == top_k), 0)
        found = cta.uniform(tl.max(tl.max(tl.max(found, 2), 1), 0))
        top, floor, reductions = highest.to(tl.int64), floor + stride * (found // 2), reductions + 1
        searching = (found % 2 == 0) & (stride > 1)
    return top, floor, reductions


@triton.jit
def _draw_and_weigh(
    cta: CTA, row: tl.tensor, stored: tl.tensor, top: tl.tensor, floor: tl.tensor, least: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Scan this CTA's tokens from `floor` up. Return the best one that min-p allows, in two forms, and their mass.

    The first form packs the score with the token id. The second packs the score with the logit's key, and breaks ties
    toward the lowest key, because that is the one that top-p must check.
    """
    temperature, seed = of_row(cta.batch.rows.temperature, row), of_row(cta.batch.rows.seed, row)
    packed, draw, mass = chunk_zeros(cta, tl.int64), chunk_zeros(cta, tl.uint64), chunk_zeros(cta, tl.int64)
    for number in range(chunk_count(cta)):
        chunk = chunk_at(cta, number)
        logits = chunk.load(stored)
        ids, keys = chunk.ids, _keys(chunk, logits)
        scores = noisy_scores(logits, ids, cta.position(row), temperature, seed)
        allowed = keys >= tl.maximum(floor, least)
        packed = tl.maximum(packed, tl.where(allowed, pack_score(scores, ids), 0))
        draw = tl.maximum(draw, tl.where(allowed, (ordered(scores) << 32) | (_KEY_MASK - keys), 0).to(tl.uint64))
        mass += tl.where(keys >= floor, to_mass((logits - top) / temperature), 0)
    return tl.max(packed, 0), tl.max(draw, 0), tl.sum(mass, 0)


@triton.jit
def _keys(chunk: Chunk, logits: tl.tensor) -> tl.tensor:
    """Return a chunk's logits as keys. Past this CTA's last token, the key is -1."""
    return tl.where(chunk.real, ordered(logits), -1)
