"""Multiplies a matrix by a batch's inputs on the tensor cores (a GEMM).

A row block's weights are the left operand, and the batch rows are the columns of the right one. Each warp takes a share
of the inputs, so a thread polls just the words that it multiplies, and the warps' products are summed once for each
tile group. No column affects another, so a batch row gets the same bits whichever others are live.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.tile_group import TileGroup
from kogtune.kernels.common.sync.words import pair_tag, pair_tag_mask, untag_pairs
from kogtune.kernels.plan import RESULT_COLUMNS, input_words

# RMSNorm's division comes after the product. Until then, scaling by this keeps float16's inputs in range.
_FLOAT16_HEADROOM = tl.constexpr(16.0)


@triton.jit
def gemm(
    cta: CTA, group: TileGroup, reads: tl.constexpr, slot: tl.tensor, tag: tl.tensor, addend: tl.tensor | None
) -> tl.tensor:
    """Compute `linear` for a batch."""
    matrix: tl.constexpr = group.matrix
    width: tl.constexpr = matrix.width
    chunk: tl.constexpr = matrix.chunk_width
    rescaled: tl.constexpr = matrix.normed and not matrix.prescaled
    dtype: tl.constexpr = cta.model.embedding.dtype.element_ty
    weights = group.weights(cta, slot)
    blocks: tl.constexpr = min(matrix.most_blocks, matrix.group_blocks)
    sums = (cta.tiles.zero_products(group),) * blocks
    state = cta.tiles.begin(group, weights)
    reading = _start_read(cta, matrix, reads, 0, tag)
    if matrix.has_row_scales:
        row_scale = group.row_scale(weights)
    if matrix.biased:
        bias = group.bias(cta, slot)
    if addend is not None:
        added = tl.load(addend, mask=group.real, other=0.0)
    row, _ = cta.layouts.batch_columns(matrix, 2)
    _, column = cta.layouts.batch_columns(matrix, 1)
    squares = (row * 0).to(tl.float32)
    for start in range(0, width, chunk):
        if matrix.normed:
            norm_weights = cta.model.norm_weights[matrix.index] + slot * width + start
            norm_weight = tl.load(norm_weights + column, mask=start + column < width, other=0.0)
        pairs = _finish_read(cta, matrix, reading, tag)
        if width > chunk:  # the next chunk is in flight while this one is multiplied
            reading = _start_read(cta, matrix, reads, start + chunk, tag)
        if rescaled:
            squares += _sum_squares(pairs, dtype)
        inputs = cta.layouts.as_inputs(pairs, dtype)
        if matrix.normed:
            inputs = _weigh(inputs, norm_weight)
        sums, state = cta.tiles.multiply(state, group, weights, start, inputs, sums, cta.stopwatch)
    results = cta.layouts.sum_warps(_join_blocks(sums))
    if matrix.normed and dtype == tl.float16:
        results *= _FLOAT16_HEADROOM
    if rescaled:
        results *= _as_inverse_rms(cta, squares)
    if matrix.has_row_scales:
        results *= row_scale.to(tl.float32)
    if matrix.biased:
        results += bias.to(tl.float32)
    if addend is not None:
        results += added
    return results


@triton.jit
def batch_inverse_rms(cta: CTA, reads: tl.constexpr, tag: tl.tensor) -> tl.tensor:
    """Compute `inverse_rms` for a batch."""
    head: tl.constexpr = cta.plan.head  # its inputs are as wide as the residual
    row, _ = cta.layouts.batch_columns(head, 2)
    squares = (row * 0).to(tl.float32)
    for start in range(0, head.width, head.chunk_width):
        pairs = _finish_read(cta, head, _start_read(cta, head, reads, start, tag), tag)
        squares += _sum_squares(pairs, cta.model.embedding.dtype.element_ty)
    return _as_inverse_rms(cta, squares)


@triton.jit
def add_to_block(sums: tl.tuple, block: tl.tensor, products: tl.tensor) -> tl.tuple:
    """Add a tile's products to its row block's sums. Registers can't be indexed, so this selects."""
    added = ()
    for index in tl.static_range(len(sums)):
        added += (tl.where(block == index, sums[index] + products, sums[index]),)  # type: ignore[assignment]
    return added


@triton.jit
def _start_read(
    cta: CTA, matrix: tl.constexpr, reads: tl.constexpr, start: tl.tensor, tag: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Issue the loads of a chunk of every live row's inputs. Return where each row's begin, and the words seen."""
    dtype: tl.constexpr = cta.model.embedding.dtype.element_ty
    width: tl.constexpr = matrix.width
    row, word = cta.layouts.batch_columns(matrix, 2)
    # A row's chunk lies within one page, so it needs only one route.
    first = cta.exchange.routes.to_poll(reads + row * input_words(width, cta.plan.batch_rows) + start // 2)
    wanted = cta.is_live(row) & ((start if width % matrix.chunk_width == 0 else start + 2 * word) < width)
    return first, cta.exchange.start_read(first + word, pair_tag(tag, dtype), wanted)


@triton.jit
def _finish_read(cta: CTA, matrix: tl.constexpr, reading: tl.tuple, tag: tl.tensor) -> tl.tensor:
    """Wait for a chunk, and return its `[batch rows, chunk / 2]` pairs of values. An idle row's are about zero."""
    dtype: tl.constexpr = cta.model.embedding.dtype.element_ty
    first, words = reading
    _, word = cta.layouts.batch_columns(matrix, 2)
    words = cta.exchange.finish_read(first + word, words, pair_tag(tag, dtype), pair_tag_mask(dtype))
    return untag_pairs(words, pair_tag(tag, dtype), dtype)


@triton.jit
def _sum_squares(pairs: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    first = pairs.to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
    second = (pairs >> 16).to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
    return tl.sum(first * first + second * second, 1, keep_dims=True)


@triton.jit
def _weigh(inputs: tl.tensor, norm_weight: tl.tensor) -> tl.tensor:
    if inputs.dtype == tl.float16:
        return (inputs.to(tl.float32) * (norm_weight.to(tl.float32) / _FLOAT16_HEADROOM)).to(tl.float16)
    else:
        return inputs * norm_weight


@triton.jit
def _as_inverse_rms(cta: CTA, squares: tl.tensor) -> tl.tensor:
    """Turn `[batch rows, 1]` sums of the residual's squares into 1 / RMS, for each column of the results."""
    return cta.layouts.for_each_column(tl.rsqrt(squares / cta.plan.dims.hidden + cta.model.norm_eps))


@triton.jit
def _join_blocks(sums: tl.tuple) -> tl.tensor:
    """Lay up to four row blocks' `[warps, rows, batch rows]` sums side by side, in the results' order of columns."""
    sums += (sums[0],) * (4 - len(sums))  # these columns are never real
    joined = tl.join(tl.join(sums[0], sums[2]), tl.join(sums[1], sums[3]))
    return joined.reshape(joined.shape[0], joined.shape[1], RESULT_COLUMNS)
