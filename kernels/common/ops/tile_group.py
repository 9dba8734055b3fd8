"""Defines the tile group, the part of a matrix whose results a CTA holds at once, and publishes those results.

A CTA takes its row blocks a group at a time, and goes through each group one chunk of inputs at a time. The results are
`[tile rows, 32]` tensors, which take a few registers per thread whatever the model's size. Their columns are 32 row
blocks for one batch row, or 4 row blocks for each of 8.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.sync.words import pair_tag, to_pairs, to_words
from kogtune.kernels.compiler import record
from kogtune.kernels.plan import input_words, padded_inputs, row_words
from kogtune.kernels.tiled import row_block_count, row_block_output, row_block_start


@record
class Stored:
    """The addresses of a lane's matrix in one layer. kernels/formats.py has the layout of a quantised one."""

    values: tl.tensor
    scales: tl.tensor


@record
class TileGroup:
    """`size` of a CTA's row blocks of one matrix, starting at block `first`. The tensors broadcast to the results."""

    first: tl.tensor
    size: tl.tensor
    batch_row: tl.tensor
    outputs: tl.tensor
    rows: tl.tensor  # as stored
    real: tl.tensor  # false past the matrix's last output, and for an idle batch row
    published: tl.tensor  # readers load four words at a time, so the outputs are zero-padded to fill them
    matrix: tl.constexpr

    @triton.jit
    def zeros(self, dtype: tl.constexpr) -> tl.tensor:
        return (self.outputs * 0).to(dtype)  # takes its layout from `outputs`

    @triton.jit
    def weights(self, cta: CTA, slot: tl.tensor) -> Stored:
        matrix: tl.constexpr = self.matrix
        index = cta.expert_index(matrix, cta.index.stack_index(slot)).to(tl.int64)
        values, scales = cta.model.weights[matrix.index], cta.model.scales[matrix.index]
        return Stored(values + index * matrix.stored_elements, scales + index * matrix.scale_elements)

    @triton.jit
    def row_scale(self, weights: Stored) -> tl.tensor:
        """Load the scales one by one. A pair would be unpacked at once, which waits for memory."""
        return tl.load(tl.max_contiguous(weights.scales + self.rows, [1, 1]), mask=self.real, other=0.0)

    @triton.jit
    def bias(self, cta: CTA, slot: tl.tensor) -> tl.tensor:
        matrix: tl.constexpr = self.matrix
        rows = self.rows - self.rows // matrix.part_rows * (matrix.part_rows - matrix.outputs)
        first = cta.model.biases[matrix.index] + cta.expert_index(matrix, slot) * matrix.rows
        return tl.load(first + rows, mask=self.real, other=0.0)

    @triton.jit
    def publish(self, cta: CTA, buffer: tl.tensor, values: tl.tensor, tag: tl.tensor) -> None:
        """Publish the results as the inputs of another matrix."""
        width: tl.constexpr = self.matrix.outputs
        values, row = tl.where(self.real, values, 0.0), self._buffer_row(cta)
        if cta.plan.batch_rows > 1:  # a pair is two adjacent outputs
            outputs, wanted = self.outputs.trans(1, 0), self.published.trans(1, 0)
            publish_pairs(cta, buffer, width, row.trans(1, 0), outputs, values.trans(1, 0), wanted, tag)
        else:
            offsets = buffer + row * input_words(width, 1) + self.outputs
            cta.exchange.publish(offsets, to_words(values), tag, self.published)

    @triton.jit
    def publish_words(self, cta: CTA, buffer: tl.constexpr, values: tl.tensor, tag: tl.tensor) -> None:
        """Publish the results with a word for each, for a phase that has no matrix."""
        offsets = buffer + self._buffer_row(cta) * row_words(self.matrix.outputs) + self.outputs
        cta.exchange.publish(offsets, to_words(values), tag, self.published)

    @triton.jit
    def _buffer_row(self, cta: CTA) -> tl.tensor:
        return cta.buffer_row(self.batch_row, tl.constexpr(self.matrix.routed))


@triton.jit
def my_row_blocks(cta: CTA, matrix: tl.constexpr) -> tl.tensor:
    return row_block_count(matrix, cta.index.in_lane)


@triton.jit
def tile_group_at(cta: CTA, matrix: tl.constexpr, first: tl.tensor) -> TileGroup:
    row, column = cta.layouts.results(tl.constexpr(matrix.tile_rows))
    if matrix.batch_rows > 1:
        batch_row, block = column // matrix.group_blocks, first + column % matrix.group_blocks
    else:
        batch_row, block = tl.cast(0, tl.int32), first + column
    outputs, live = row_block_output(matrix, cta.index.in_lane, block) + row, cta.is_live(batch_row)
    return TileGroup(
        first=tl.cast(first, tl.int32),
        size=tl.minimum(my_row_blocks(cta, matrix) - first, matrix.group_blocks),
        batch_row=batch_row,
        outputs=outputs,
        rows=row_block_start(matrix, cta.index.in_lane, block) + row,
        real=live & (outputs < matrix.outputs),
        published=live & (outputs < padded_inputs(matrix.outputs, matrix.batch_rows)) & (block % matrix.parts == 0),
        matrix=matrix,
    )


@triton.jit
def own_rows(cta: CTA, buffer: tl.tensor, group: TileGroup, batch_row: tl.tensor) -> tl.tensor:
    """Return the addresses of a tile group's part of an fp32 buffer that is laid out like the residual."""
    values = cta.exchange.routes.unrouted(buffer).to(tl.pointer_type(tl.float32))
    return values + (batch_row * cta.plan.dims.hidden + group.outputs)


@triton.jit
def publish_inputs(
    cta: CTA,
    buffer: tl.tensor,
    width: tl.constexpr,
    row: tl.tensor,
    column: tl.tensor,
    values: tl.tensor,
    wanted: tl.tensor,
    tag: tl.tensor,
) -> None:
    """Publish a `grid` of some of the `width` inputs that a matrix takes for a batch row, in either build's format."""
    if cta.plan.batch_rows > 1:
        publish_pairs(cta, buffer, width, row, column, values, wanted, tag)
    else:
        cta.exchange.publish_groups(buffer + column, to_words(values), tag, wanted)


@triton.jit
def publish_pairs(
    cta: CTA,
    buffer: tl.tensor,
    width: tl.constexpr,
    row: tl.tensor,
    column: tl.tensor,
    values: tl.tensor,
    wanted: tl.tensor,
    tag: tl.tensor,
) -> None:
    """Publish some of the `width` inputs that a GEMM takes for a batch row. `column` runs along the last axis."""
    dtype: tl.constexpr = cta.model.embedding.dtype.element_ty
    offsets, _ = _split_pairs(
        tl.where(wanted, buffer + row * input_words(width, cta.plan.batch_rows) + column // 2, -1)
    )
    first, second = _split_pairs(values)
    cta.exchange.publish(offsets, to_pairs(first, second, dtype), pair_tag(tag, dtype), offsets >= 0)


@triton.jit
def _split_pairs(values: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    first, second = values.reshape(values.numel // 2, 2).split()
    return first, second
