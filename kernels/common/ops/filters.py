"""Applies top-k, top-p and min-p without sorting.

Each filter keeps the tokens whose logits reach some floor, so the sample is the best noisy score at or above the
highest floor. Each CTA keeps its own logits, and the CTAs find the floors in a few grid reduces. Logits are compared as
`ordered` integer keys.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA, of_row
from kogtune.kernels.common.ops.grid_reduce import ABORTED, COLUMNS, columns, grid_reduce
from kogtune.kernels.common.ops.tile_group import my_row_blocks
from kogtune.kernels.plan import row_block_output
from kogtune.kernels.sampling import from_ordered, noisy_scores, ordered, pack_score

_DIGIT_BITS = tl.constexpr(5)  # a probability mass is summed as one digit in each column of a grid reduce
_KEY_MASK = tl.constexpr(2**32 - 1)
_UNIT_MASS = tl.constexpr(2.0**36)  # the likeliest token's mass; the largest vocabulary's total fits those digits


@triton.jit
def logits_of(cta: CTA, row: tl.tensor) -> tl.tensor:
    """Return the address of this lane's logits for a batch row. Each step reuses it, unless the host wants them all."""
    index = (tl.where(cta.batch.keep_logits != 0, cta.step.number, 0) * cta.plan.batch_rows + row).to(tl.int64)
    return cta.batch.logits + cta.index.stack_index(index) * cta.plan.head.outputs


@triton.jit
def best_filtered(cta: CTA, row: tl.tensor, reductions: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return this CTA's packed candidate for a batch row, and the launch's new count of grid reduces.

    The best candidate of all CTAs passes the filters. Top-p works by rejection: a draw is in the nucleus if the tokens
    above it have less than `top_p` of the mass. If it isn't, no token below it is either, so the same noise draws again
    from the tokens above. One grid reduce both sums their mass and makes that next draw.
    """
    top_p, min_p_gap = of_row(cta.batch.rows.top_p, row), of_row(cta.batch.rows.min_p_gap, row)
    tl.debug_barrier()  # other threads stored the logits
    top, floor, reductions = _kth_highest(cta, row, reductions)
    least = tl.minimum(ordered(from_ordered(top) - min_p_gap), top)  # keeps the best logit, even a NaN
    best, nucleus, drawing = tl.cast(0, tl.int64), tl.cast(0, tl.int64), True
    while drawing:
        packed, draw, mass = _draw_and_weigh(cta, row, from_ordered(top), floor, least)
        draw, mass = _reduce_mass(cta, draw, mass, reductions)
        is_first = nucleus == 0
        if is_first:
            nucleus = tl.maximum((mass.to(tl.float64) * top_p.to(tl.float64)).to(tl.int64), 1)
        rejected = (mass >= nucleus) & (draw != 0)
        best = tl.where(is_first | rejected, packed, best)
        drawing = rejected & (draw != ABORTED) & (top_p < 1.0)
        floor, reductions = _KEY_MASK - (draw.to(tl.int64) & _KEY_MASK) + 1, reductions + 1
    return best, reductions


@triton.jit
def _kth_highest(cta: CTA, row: tl.tensor, reductions: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the highest key, a floor that keeps `top_k` tokens and their ties, and the new count of grid reduces.

    Each grid reduce counts the keys that reach twelve thresholds, which narrows the search thirteenfold.
    """
    column, index, top_k = columns(cta), _scan_index(cta), of_row(cta.batch.rows.top_k, row)
    top, floor, stride = tl.cast(0, tl.int64), tl.cast(0, tl.int64), tl.cast(2**32, tl.int64)
    searching = True
    while searching:
        stride = (stride + COLUMNS) // (COLUMNS + 1)
        counts, highest = column * 0, tl.cast(0, tl.int64)
        for start in range(0, _my_outputs(cta), index.shape[0]):
            _ids, _logits, keys = _load(cta, row, start + index)
            highest = tl.maximum(highest, tl.max(keys, 0))
            for threshold in range(COLUMNS):
                reaching = tl.sum((keys >= floor + stride * (threshold + 1)).to(tl.int32), 0)
                counts += tl.where(column == threshold, reaching, 0)
        highest, counts = grid_reduce(cta, highest, counts, reductions)
        # Find the highest threshold that top_k keys reach. The lowest bit of `found` is set if exactly top_k do.
        enough = (column >= 0) & (counts >= top_k)
        found = tl.where(enough, 2 * (column + 1) + (counts == top_k), 0)
        found = tl.max(tl.max(tl.max(found, 2), 1), 0)
        top, floor, reductions = highest.to(tl.int64), floor + stride * (found // 2), reductions + 1
        searching = (found % 2 == 0) & (stride > 1)
    return top, floor, reductions


@triton.jit
def _draw_and_weigh(
    cta: CTA, row: tl.tensor, top: tl.tensor, floor: tl.tensor, least: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Scan this CTA's tokens from `floor` up. Return the best one that min-p allows, in two forms, and their mass.

    The first form packs the score with the token id. The second packs the score with the logit's key, and breaks ties
    toward the lowest key, because that is the one that top-p must check.
    """
    index = _scan_index(cta)
    temperature, seed = of_row(cta.batch.rows.temperature, row), of_row(cta.batch.rows.seed, row)
    packed, draw, mass = (index * 0).to(tl.int64), (index * 0).to(tl.uint64), (index * 0).to(tl.int64)
    for start in range(0, _my_outputs(cta), index.shape[0]):
        ids, logits, keys = _load(cta, row, start + index)
        scores = noisy_scores(logits, ids, cta.position(row), temperature, seed)
        allowed = keys >= tl.maximum(floor, least)
        packed = tl.maximum(packed, tl.where(allowed, pack_score(scores, ids), 0))
        draw = tl.maximum(draw, tl.where(allowed, (ordered(scores) << 32) | (_KEY_MASK - keys), 0).to(tl.uint64))
        weights = tl.exp((logits - top) / temperature) * _UNIT_MASS + 0.5
        mass += tl.where(keys >= floor, weights, 0.0).to(tl.int64)
    return tl.max(packed, 0), tl.max(draw, 0), tl.sum(mass, 0)


@triton.jit
def _reduce_mass(cta: CTA, candidate: tl.tensor, mass: tl.tensor, reductions: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return the highest `candidate` and the total `mass` over all CTAs."""
    column = columns(cta)
    shift = (_DIGIT_BITS * tl.maximum(column, 0)).to(tl.int64)
    digits = ((mass >> shift) & ((1 << _DIGIT_BITS) - 1)).to(tl.int32)
    candidate, digits = grid_reduce(cta, candidate, digits, reductions)
    return candidate, tl.sum(tl.sum(tl.sum(tl.where(column >= 0, digits.to(tl.int64) << shift, 0), 2), 1), 0)


@triton.jit
def _load(cta: CTA, row: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return the ids, logits and keys at `index` among this CTA's outputs. Past the last output, the key is -1."""
    head: tl.constexpr = cta.plan.head
    outputs = row_block_output(head, cta.index.in_lane, index // head.tile_rows) + index % head.tile_rows
    ids = cta.lane() * head.outputs + outputs
    real = (outputs < head.outputs) & (ids < cta.plan.sharding.whole.vocab)
    logits = tl.load(logits_of(cta, row) + outputs, mask=real, other=0.0)
    return ids, logits, tl.where(real, ordered(logits), -1)


@triton.jit
def _my_outputs(cta: CTA) -> tl.tensor:
    head: tl.constexpr = cta.plan.head
    return my_row_blocks(cta, head) * head.tile_rows


@triton.jit
def _scan_index(cta: CTA) -> tl.tensor:
    return cta.layouts.columns(4 * cta.layouts.threads)
