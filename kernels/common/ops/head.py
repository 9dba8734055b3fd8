"""Runs an LM head, and keeps this CTA's best candidate for each batch row."""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.linear import linear
from kogtune.kernels.common.ops.own_logits import logits_of
from kogtune.kernels.common.ops.tile_group import tile_group_at
from kogtune.kernels.common.step_state import has_row, of_row
from kogtune.kernels.sampling import noisy_scores, pack_score


@triton.jit
def best_candidates(
    cta: CTA,
    matrix: tl.constexpr,
    blocks: tl.tensor,
    tag: tl.tensor,
    noisy_rows: tl.tensor,
    stores_logits: tl.tensor,
    ahead: tl.constexpr,
) -> tl.tensor:
    """Return the best packed candidates in this CTA's first row `blocks`, laid out as results.

    The rows in the mask `noisy_rows` get the noise of the position that is `ahead` of their own.
    """
    sharding: tl.constexpr = cta.plan.sharding
    best = tile_group_at(cta, matrix, 0).zeros(tl.int64)
    for first in range(0, blocks, matrix.group_blocks):
        group = tile_group_at(cta, matrix, first)
        scores, row = linear(cta, group, tl.constexpr(cta.plan.head_reads), 0, tag, None), group.batch_row
        if cta.plan.dims.logit_cap is not None:
            cap: tl.constexpr = cta.plan.dims.logit_cap
            scores = cap - 2 * cap / (1.0 + tl.exp(scores * (2 / cap)))  # `cap * tanh(scores / cap)`
        ids, real = cta.lane() * matrix.outputs + group.outputs, group.real
        if sharding.lanes * matrix.outputs > sharding.whole.vocab:
            real &= ids < sharding.whole.vocab
        if stores_logits:
            tl.store(logits_of(cta, row) + group.outputs, scores, mask=group.real)
        if noisy_rows != 0:
            temperature, seed = of_row(cta.batch.rows.temperature, row), of_row(cta.batch.rows.seed, row)
            noisy = noisy_scores(scores, ids, cta.position(row) + ahead, temperature, seed)
            scores = tl.where(has_row(noisy_rows, row), noisy, scores)
        best = tl.where(real, tl.maximum(best, pack_score(scores, ids)), best)
    return best
