"""Loads tiles of quantised weights and unpacks them in registers. See kernels/formats.py for the layout in memory.

A packed tile is a tuple of its words, and of its scales and zero points if it has them for groups. Each is a tile of
pieces, where a quad has a panel's row, so a thread gets the scales of its own words. See pieces.py.
"""

import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.kernels.common.ops.tile_group import Stored
from kogtune.kernels.formats import PANEL_ROWS, PANEL_WORDS, SYMMETRIC_ZERO
from kogtune.kernels.portable.pieces import along, pieces
from kogtune.kernels.tiled import RESULT_COLUMNS
from kogtune.kernels.unpack import scale_values, word_values

_PANEL_ROWS, _PANEL_WORDS = tl.constexpr(PANEL_ROWS), tl.constexpr(PANEL_WORDS)
_ZERO = tl.constexpr(SYMMETRIC_ZERO)
_ONES = tl.constexpr(0x11111111)  # a word whose INT4 codes are all 1
_INPUT_EXPONENT = tl.constexpr(90)  # an INT4 GEMV's inputs are scaled by 2**90, so they must be below 2**38
_SUBNORMAL_EXPONENT = tl.constexpr(149)  # a float32's lowest bit is worth 2**-149


@triton.jit
def load_packed(
    build: tl.constexpr,
    matrix: tl.constexpr,
    weights: Stored,
    first_row: tl.tensor,
    start: tl.tensor,
    row: tl.tensor,
    piece: tl.tensor,
    real: tl.tensor,
) -> tl.tuple:
    """Load the tile that starts at a stored row and a column. `row` and `piece` are from `pieces`."""
    held: tl.constexpr = matrix.format
    panel, panel_size = piece // 4, _PANEL_ROWS * _PANEL_WORDS
    if matrix.packed_width % matrix.tile_width != 0:
        real &= start + panel * held.panel_columns < matrix.packed_width
    block_size: tl.constexpr = matrix.packed_width // held.panel_columns * _PANEL_ROWS * _PANEL_WORDS
    first = _row_offset(first_row, block_size, _PANEL_WORDS) + start // held.panel_columns * panel_size
    offsets = _row_offset(row, block_size, _PANEL_WORDS) + panel * panel_size + piece % 4 * 4 + along(4, 3)
    machine: tl.constexpr = build.machine
    evict_first: tl.constexpr = build.config.evict_first
    tile = (vendor.load_weights(machine, weights.values + first + offsets, real, evict_first),)
    if held.group:  # loaded as words, because ptxas would wait for 16-bit values in order to pair them in registers
        per_word: tl.constexpr = 4 // held.scale_bytes
        group_size: tl.constexpr = held.scale_entries * _PANEL_ROWS
        block_scales: tl.constexpr = matrix.packed_width // held.group * group_size
        group = panel * held.panel_columns // held.group + along(tl.constexpr(held.panel_groups), 3)
        scales = weights.scales + _row_offset(first_row, block_scales, 1) + start // held.group * group_size
        for entry in tl.static_range(tl.constexpr(held.scale_entries)):
            at = (_row_offset(row, block_scales, 1) + group * group_size + entry * _PANEL_ROWS) // per_word
            # Without the hint Triton would give adjacent rows to one thread, and then have to move them.
            pointers = tl.max_contiguous(scales.to(tl.pointer_type(tl.int32)) + at, [1, 1, 1, 1])
            tile += (tl.load(pointers, real, other=0),)  # type: ignore[assignment]
    return tile


@triton.jit
def as_gemv_inputs(inputs: tl.tensor, tile: tl.tuple, held: tl.constexpr) -> tl.tensor:
    """Arrange `[tile width]` inputs as `_by_row` has a tile's values."""
    if held.kind == "int4":
        place = tl.arange(0, inputs.shape[0]) // 2 % 4 * 4  # of each column's code in `_subnormal_codes`
        inputs *= ((tl.float32.exponent_bias + _INPUT_EXPONENT - place) << 23).to(tl.float32, bitcast=True)
    inputs = tl.gather(inputs, tl.arange(0, inputs.numel), 0)  # or Triton might move the weights to the inputs' layout
    slices: tl.constexpr = tile[0].shape[1]
    quads: tl.constexpr = inputs.numel // held.panel_columns // slices
    groups: tl.constexpr = held.panel_groups
    by_thread = inputs.reshape(slices, quads, held.panel_columns // 32, 4, 8).permute(3, 0, 1, 2, 4)
    return by_thread.reshape(1, 4, slices, 1, quads, groups, held.panel_columns // 4 // groups)


@triton.jit
def packed_gemv(build: tl.constexpr, matrix: tl.constexpr, tile: tl.tuple, inputs: tl.tensor) -> tl.tensor:
    """Return each row's sum of products in each slice, with `_by_row`'s axes. Scales apply to sums, not to weights."""
    held: tl.constexpr = matrix.format
    if held.kind != "int4":
        sums = _group_sums(matrix, word_values(tile[0], tl.constexpr(held.kind), tl.float32), inputs)
    else:
        zero = _of_rows(build, matrix, tile[2]).to(tl.float32) if held.zero_points else _ZERO
        # Ones that seem to come from the tile take its layout. LLVM sees through that, and sums the inputs only once.
        totals = _group_sums(matrix, _subnormal_codes((tile[0] | _ONES) & _ONES), inputs)
        sums = _group_sums(matrix, _subnormal_codes(tile[0]), inputs) - zero * totals
        sums *= 2.0 ** (_SUBNORMAL_EXPONENT - _INPUT_EXPONENT)
    if held.group:
        sums *= _of_rows(build, matrix, tile[1]).to(tl.float32)
    by_row = _by_row(matrix, sums.reshape(sums.shape[0], sums.shape[1], sums.shape[2], sums.shape[3], 1))
    return tl.sum(tl.sum(tl.sum(by_row, 5, keep_dims=True), 4, keep_dims=True), 1, keep_dims=True)


@triton.jit
def no_products(matrix: tl.constexpr, tile: tl.tuple) -> tl.tensor:
    """Return zeros for the sums of all `product_blocks`."""
    rows: tl.constexpr = tile[0].shape[0] // 4
    runs: tl.constexpr = matrix.tile_rows // rows
    return tl.zeros([rows, 4, tile[0].shape[1], runs, 1, 1, RESULT_COLUMNS // 4], tl.float32)


@triton.jit
def product_blocks() -> tl.tensor:
    """Return row blocks that broadcast with `packed_gemv`'s sums. Each thread of a quad keeps eight blocks' sums."""
    return tl.arange(0, RESULT_COLUMNS).reshape(1, 4, 1, 1, 1, 1, RESULT_COLUMNS // 4)


@triton.jit
def by_slice(products: tl.tensor) -> tl.tensor:
    """Turn the sums of all `product_blocks` into `[slices, tile rows, row blocks]`."""
    rows: tl.constexpr = products.shape[0] * products.shape[3]
    return products.permute(2, 3, 0, 1, 4, 5, 6).reshape(products.shape[2], rows, RESULT_COLUMNS)


@triton.jit
def dequantize(build: tl.constexpr, matrix: tl.constexpr, tile: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    """Return a tile of pieces of weights, each rounded once."""
    held: tl.constexpr = matrix.format
    kind: tl.constexpr = held.kind
    if held.group:
        scales = _of_rows(build, matrix, tile[1])
        exact: tl.constexpr = dtype if scales.dtype == dtype else tl.float32
        values = _by_group(word_values(tile[0], kind, exact), held)
        if held.zero_points:
            values -= (_of_rows(build, matrix, tile[2]).to(exact) - _ZERO)[:, :, :, :, None]
        return (values * scales.to(exact)[:, :, :, :, None]).to(dtype)
    else:
        return word_values(tile[0], kind, dtype)


@triton.jit
def _subnormal_codes(words: tl.tensor) -> tl.tensor:
    """Like `word_values`, but a code stays where it is in its half of the word, and is read as a subnormal float32.

    That takes one instruction for a weight, where its value takes three. GPUs multiply subnormals at full speed.
    """
    words = words.to(tl.uint32, bitcast=True)
    return tl.join(_nibbles(words), _nibbles(words >> 16)).to(tl.float32, bitcast=True)


@triton.jit
def _nibbles(words: tl.tensor) -> tl.tensor:
    return tl.join(tl.join(words & 0xF, words & 0xF00), tl.join(words & 0xF0, words & 0xF000))


@triton.jit
def _of_rows(build: tl.constexpr, matrix: tl.constexpr, words: tl.tensor) -> tl.tensor:
    """Return the scale or zero point of each piece's row, from the word that holds it."""
    if matrix.format.scale_dtype == "fp32":
        return words.to(tl.float32, bitcast=True)
    elif matrix.format.scale_dtype == "e8m0":
        row, _ = pieces(build, matrix)
        return scale_values((words >> row % 4 * 8).to(tl.uint8), tl.bfloat16)
    else:
        row, _ = pieces(build, matrix)
        dtype: tl.constexpr = tl.bfloat16 if matrix.format.scale_dtype == "bf16" else tl.float16
        return (words >> row % 2 * 16).to(tl.int16).to(dtype, bitcast=True)


@triton.jit
def _group_sums(matrix: tl.constexpr, values: tl.tensor, inputs: tl.tensor) -> tl.tensor:
    """Return the sum of the products in each group of each piece."""
    values = _by_group(values, tl.constexpr(matrix.format))
    return tl.sum(_by_row(matrix, values) * inputs, 6).reshape(values.shape[:4])


@triton.jit
def _by_row(matrix: tl.constexpr, values: tl.tensor) -> tl.tensor:
    """Split the threads of `_by_group` into `[rows, 4]`, and its pieces into `[runs of rows, quads]`."""
    rows: tl.constexpr = values.shape[0] // 4
    runs: tl.constexpr = matrix.tile_rows // rows
    return values.reshape(rows, 4, values.shape[1], runs, values.shape[2] // runs, values.shape[3], values.shape[4])


@triton.jit
def _by_group(values: tl.tensor, held: tl.constexpr) -> tl.tensor:
    """Give each piece's values two axes: its groups, and the values in each."""
    each: tl.constexpr = values.numel // (values.shape[0] * values.shape[1] * values.shape[2] * held.panel_groups)
    return values.reshape(values.shape[0], values.shape[1], values.shape[2], tl.constexpr(held.panel_groups), each)


@triton.jit
def _row_offset(row: tl.tensor, block_size: tl.constexpr, row_size: tl.constexpr) -> tl.tensor:
    row = row.to(tl.uint32)  # a signed division takes several instructions
    return (row // _PANEL_ROWS * block_size + row % _PANEL_ROWS * row_size).to(tl.int32)
