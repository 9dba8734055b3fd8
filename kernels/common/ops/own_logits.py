"""Reads back the logits that this CTA's part of the head stored, for sampling that needs a second look at them.

A CTA reads only its own logits, so a barrier among its threads is enough to order the reads after the stores.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.tile_group import my_row_blocks
from kogtune.kernels.compiler import record
from kogtune.kernels.tiled import row_block_output


@record
class Chunk:
    """Some of this CTA's part of the vocabulary."""

    outputs: tl.tensor  # offsets into the lane's logits
    ids: tl.tensor
    real: tl.tensor  # false past this CTA's last token

    @triton.jit
    def load(self, logits: tl.tensor) -> tl.tensor:
        return tl.load(logits + self.outputs, mask=self.real, other=0.0)


@triton.jit
def logits_of(cta: CTA, row: tl.tensor) -> tl.tensor:
    """Return the address of this lane's logits for a batch row. Each step reuses it, unless the host wants them all."""
    index = (tl.where(cta.batch.keep_logits != 0, cta.step.number, 0) * cta.plan.batch_rows + row).to(tl.int64)
    return cta.batch.logits + cta.index.stack_index(index) * cta.plan.head.outputs


@triton.jit
def chunk_count(cta: CTA) -> tl.tensor:
    head: tl.constexpr = cta.plan.head
    size: tl.constexpr = 4 * cta.layouts.threads
    return (my_row_blocks(cta, head) * head.tile_rows + size - 1) // size


@triton.jit
def chunk_at(cta: CTA, number: tl.tensor) -> Chunk:
    head: tl.constexpr = cta.plan.head
    index = number * (4 * cta.layouts.threads) + chunk_indices(cta)
    outputs = row_block_output(head, cta.index.in_lane, index // head.tile_rows) + index % head.tile_rows
    ids = cta.lane() * head.outputs + outputs
    return Chunk(outputs, ids, (outputs < head.outputs) & (ids < cta.plan.sharding.whole.vocab))


@triton.jit
def chunk_indices(cta: CTA) -> tl.tensor:
    return cta.layouts.columns(4 * cta.layouts.threads)


@triton.jit
def chunk_zeros(cta: CTA, dtype: tl.constexpr) -> tl.tensor:
    return (chunk_indices(cta) * 0).to(dtype)


@triton.jit
def owns(cta: CTA, token: tl.tensor) -> tl.tensor:
    """Return whether this CTA computes a token's logit."""
    head: tl.constexpr = cta.plan.head
    is_in_lane = token // head.outputs == cta.lane()
    return is_in_lane & (token % head.outputs // head.tile_rows % head.ctas == cta.index.in_lane)
