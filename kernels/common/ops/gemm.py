"""Multiplies a matrix by a batch's inputs on the tensor cores (a GEMM).

A row block's weights are the left operand, and the batch rows are the columns of the right one. Each warp takes a share
of the inputs, so a thread polls just the words that it multiplies, and the warps' products are summed once for each
tile group. No column affects another, so a batch row gets the same bits whichever others are live.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.layer_sets import slot_of
from kogtune.kernels.common.ops import norm
from kogtune.kernels.common.ops.reorder import inputs_of
from kogtune.kernels.common.ops.tile_group import TileGroup
from kogtune.kernels.common.sync.words import pair_tag, pair_tag_mask, untag_pairs
from kogtune.kernels.compiler import record
from kogtune.kernels.plan import input_words
from kogtune.kernels.tiled import RESULT_COLUMNS


@record
class HeldInputs:
    """All of a matrix's inputs, received once for several tile groups. See `Tiled.holds_inputs`."""

    chunks: tl.tuple
    inverse_rms: tl.tensor  # 1 unless the matrix rescales


@triton.jit
def receive_inputs(cta: CTA, matrix: tl.constexpr, reads: tl.constexpr, layer: tl.tensor, tag: tl.tensor) -> HeldInputs:
    source, source_tag = inputs_of(cta, matrix, reads, layer, tag)
    readings: tl.tuple = ()
    for start in tl.static_range(0, tl.constexpr(matrix.width), tl.constexpr(matrix.chunk_width)):
        readings += (_start_read(cta, matrix, source, start, source_tag),)
    inverse_rms = norm.inverse_rms(cta, reads, tag) if matrix.rescales else tl.cast(1.0, tl.float32)
    return HeldInputs([_finish_read(cta, matrix, reading, source_tag) for reading in readings], inverse_rms)


@triton.jit
def gemm(
    cta: CTA,
    group: TileGroup,
    reads: tl.constexpr,
    layer: tl.tensor,
    tag: tl.tensor,
    addend: tl.tensor | None,
    held: HeldInputs | None = None,
) -> tl.tensor:
    """Compute `linear` for a batch. If the matrix is normed, its inputs were weighted as they were published."""
    matrix: tl.constexpr = group.matrix
    chunk: tl.constexpr = matrix.chunk_width
    dtype: tl.constexpr = cta.model.embedding.dtype.element_ty
    slot = slot_of(matrix, layer)
    source, source_tag = inputs_of(cta, matrix, reads, layer, tag)
    weights = group.weights(cta, slot)
    blocks: tl.constexpr = min(matrix.most_blocks, matrix.group_blocks)
    sums = (cta.tiles.zero_products(group),) * blocks
    state = cta.tiles.begin(group, weights)
    if held is None:
        reading = _start_read(cta, matrix, source, 0, source_tag)
    if matrix.has_row_scales:
        row_scale = group.row_scale(weights)
    if matrix.biased:
        bias = group.bias(cta, slot)
    if addend is not None:
        added = tl.load(addend, mask=group.real, other=0.0)
    if held is None:
        if matrix.rescales:
            squares = norm.unread_squares(cta)
        for start in range(0, matrix.width, chunk):
            inputs = _finish_read(cta, matrix, reading, source_tag)
            if start + chunk < matrix.width:  # the next chunk is in flight while this one is multiplied
                reading = _start_read(cta, matrix, source, start + chunk, source_tag)
            elif matrix.rescales:
                squares = norm.start_read_squares(cta, reads, tag)
            sums, state = cta.tiles.multiply(state, group, weights, start, inputs, sums, cta.stopwatch)
    else:
        for index in tl.static_range(len(held.chunks)):
            inputs = held.chunks[index]
            sums, state = cta.tiles.multiply(state, group, weights, index * chunk, inputs, sums, cta.stopwatch)
    results = cta.layouts.sum_warps(_join_blocks(sums))
    if matrix.normed and dtype == tl.float16:
        results *= norm.FLOAT16_HEADROOM
    if matrix.rescales:
        results *= norm.finish_inverse_rms(cta, reads, squares, tag) if held is None else held.inverse_rms
    if matrix.has_row_scales:
        results *= row_scale.to(tl.float32)
    if matrix.biased:
        results += bias.to(tl.float32)
    if matrix.multiplier != 1:
        results *= matrix.multiplier
    if addend is not None:
        results += added
    return results


@triton.jit
def add_to_block(sums: tl.tuple, block: tl.tensor, products: tl.tensor) -> tl.tuple:
    """Add a tile's products to its row block's sums. Registers can't be indexed, so this selects."""
    added = ()
    for index in tl.static_range(len(sums)):
        added += (tl.where(block == index, sums[index] + products, sums[index]),)  # type: ignore[assignment]
    return added


@triton.jit
def _start_read(
    cta: CTA, matrix: tl.constexpr, reads: tl.tensor, start: tl.tensor, tag: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Issue the loads of a chunk of every row's inputs. Return where each row's begin, and the words seen."""
    dtype: tl.constexpr = cta.model.embedding.dtype.element_ty
    width: tl.constexpr = matrix.width
    row, word = cta.layouts.batch_columns(matrix, 2)
    held = cta.buffer_row(cta.live_row(row), tl.constexpr(matrix.inputs_per_choice))
    # A row's chunk lies within one page, so it needs only one route.
    first = cta.exchange.routes.to_poll(reads + held * input_words(width, cta.plan.batch_rows) + start // 2)
    wanted = (row * 0 == 0) if width % matrix.chunk_width == 0 else start + 2 * word < width
    return first, cta.exchange.start_read(first + word, pair_tag(tag, dtype), wanted)


@triton.jit
def _finish_read(cta: CTA, matrix: tl.constexpr, reading: tl.tuple, tag: tl.tensor) -> tl.tensor:
    """Wait for a chunk, and return its `[batch rows, chunk]` values. Any past its end are about zero."""
    dtype: tl.constexpr = cta.model.embedding.dtype.element_ty
    first, words = reading
    _, word = cta.layouts.batch_columns(matrix, 2)
    words = cta.exchange.finish_read(first + word, words, pair_tag(tag, dtype), pair_tag_mask(dtype))
    return cta.layouts.as_inputs(untag_pairs(words, pair_tag(tag, dtype), dtype), dtype)


@triton.jit
def _join_blocks(sums: tl.tuple) -> tl.tensor:
    """Lay up to four row blocks' `[warps, rows, batch rows]` sums side by side, in the results' order of columns."""
    sums += (sums[0],) * (4 - len(sums))  # these columns are never real
    joined = tl.join(tl.join(sums[0], sums[2]), tl.join(sums[1], sums[3]))
    return joined.reshape(joined.shape[0], joined.shape[1], RESULT_COLUMNS)
