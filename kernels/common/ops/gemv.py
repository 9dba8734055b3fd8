"""Computes matrix-vector products (GEMVs).

A CTA takes its row blocks of a matrix in tile groups of 32, and goes through each group one tile width at a time.
Results are therefore `[tile rows, 32]` tensors, which take a few registers per thread whatever the model's size.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.sync.words import to_values, to_words
from kogtune.kernels.compiler import record
from kogtune.kernels.plan import GROUP_BLOCKS, row_block_count, row_block_output, row_block_start


@record
class TileGroup:
    """Up to 32 of a CTA's row blocks of one matrix, starting at block `first`. Its tensors are `[tile rows, 32]`."""

    first: tl.tensor
    size: tl.tensor
    outputs: tl.tensor
    rows: tl.tensor
    real: tl.tensor  # false past the group's last row block or the matrix's last output
    published: tl.tensor  # readers load four words at a time, so the outputs are zero-padded to a multiple of four
    matrix: tl.constexpr

    @triton.jit
    def zeros(self, dtype: tl.constexpr) -> tl.tensor:
        return (self.outputs * 0).to(dtype)  # takes its layout from `outputs`

    @triton.jit
    def publish(self, cta: CTA, buffer: tl.constexpr, values: tl.tensor, tag: tl.tensor) -> None:
        words = to_words(tl.where(self.real, values, 0.0))
        cta.exchange.publish(buffer + self.outputs, words, tag, self.published)


@triton.jit
def my_row_blocks(cta: CTA, matrix: tl.constexpr) -> tl.tensor:
    return row_block_count(matrix, cta.index.in_lane)


@triton.jit
def tile_group_at(cta: CTA, matrix: tl.constexpr, first: tl.tensor) -> TileGroup:
    row, block = cta.layouts.results(tl.constexpr(matrix.tile_rows))
    block += first
    outputs = row_block_output(matrix, cta.index.in_lane, block) + row
    return TileGroup(
        first=tl.cast(first, tl.int32),
        size=tl.minimum(my_row_blocks(cta, matrix) - first, GROUP_BLOCKS),
        outputs=outputs,
        rows=row_block_start(matrix, cta.index.in_lane, block) + row,
        real=outputs < matrix.outputs,
        published=(outputs < (matrix.outputs + 3) // 4 * 4) & (block % matrix.parts == 0),
        matrix=matrix,
    )


@triton.jit
def gemv(
    cta: CTA, group: TileGroup, reads: tl.constexpr, layer: tl.tensor, tag: tl.tensor, addend: tl.tensor | None
) -> tl.tensor:
    """Return `weights @ rmsnorm(inputs) + bias` for a tile group, plus the vector that `addend` points to.

    `reads` is the workspace offset of the inputs. The norm and the bias apply only if the matrix has them.
    """
    matrix: tl.constexpr = group.matrix
    tile_width: tl.constexpr = matrix.tile_width
    rescaled: tl.constexpr = matrix.normed and not matrix.prescaled
    weights = cta.model.weights[matrix.index]
    weights += cta.index.stack_index(layer).to(tl.int64) * (matrix.rows * matrix.padded_width)
    columns = cta.layouts.columns(tile_width)
    sums, squares = group.zeros(tl.float32), 0.0
    state = cta.tiles.begin(group, weights)
    words = cta.exchange.start_read(reads + columns, tag, columns < matrix.width)
    # These loads are issued last, because Triton may wait for them here in order to move them between threads.
    if matrix.biased:
        bias = tl.load(cta.model.biases[matrix.index] + layer * matrix.rows + group.rows, mask=group.real, other=0.0)
    if addend is not None:
        added = tl.load(addend + group.outputs, mask=group.real, other=0.0)
    for start in range(0, matrix.width, tile_width):
        chunk = start + columns
        if matrix.normed:
            norm_weights = cta.model.norm_weights[matrix.index] + layer * matrix.width
            norm_weight = tl.load(norm_weights + chunk, mask=chunk < matrix.width, other=0.0)
        inputs = to_values(cta.exchange.finish_read(reads + chunk, words, tag))
        if matrix.width > tile_width:  # the next chunk is in flight while this one is multiplied
            ahead = chunk + tile_width
            words = cta.exchange.start_read(reads + ahead, tag, ahead < matrix.width)
        if rescaled:
            chunk_squares = cta.layouts.begin_sum(inputs * inputs)
        if matrix.normed:
            inputs *= norm_weight.to(tl.float32)
        sums, state = cta.tiles.accumulate(state, group, weights, start, inputs, sums, cta.stopwatch)
        if rescaled:
            squares += cta.layouts.end_sum(chunk_squares)
    if rescaled:
        sums *= tl.rsqrt(squares / matrix.width + cta.model.norm_eps)
    if matrix.biased:
        sums += bias.to(tl.float32)
    if addend is not None:
        sums += added
    return sums
