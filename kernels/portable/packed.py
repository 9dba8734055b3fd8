"""Loads tiles of quantised weights and unpacks them in registers. See kernels/formats.py for the layout in memory.

A *piece* is the 16 bytes that one thread loads, a quarter of a panel's row. A packed tile is a tuple of its words, and
of its scales and zero points if it has them for groups. Each is `[threads, warps, pieces, values of a piece]`, because
Triton deals a load's axes to threads in that order. So a thread gets the scales of its own words, and the weights stay
in the thread that loaded them. The inputs are permuted to match.
"""

import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.kernels.common.ops.tile_group import Stored
from kogtune.kernels.formats import PANEL_ROWS, PANEL_WORDS, SYMMETRIC_ZERO, WeightFormat
from kogtune.kernels.unpack import scale_values, word_values

_PANEL_ROWS, _PANEL_WORDS = tl.constexpr(PANEL_ROWS), tl.constexpr(PANEL_WORDS)
_ZERO = tl.constexpr(SYMMETRIC_ZERO)
_INPUT_EXPONENT = tl.constexpr(90)  # an INT4 GEMV's inputs are scaled by 2**90, so they must be below 2**38
_SUBNORMAL_EXPONENT = tl.constexpr(149)  # a float32's lowest bit is worth 2**-149


@triton.constexpr_function
def panel_groups(held: WeightFormat) -> int:
    """Count the groups that a panel's row is in. Each of its pieces has a share of them all."""
    return max(held.panel_columns // held.group, 1) if held.group else 1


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
    offsets = _row_offset(row, block_size, _PANEL_WORDS) + panel * panel_size + piece % 4 * 4 + _along(4, 3)
    machine: tl.constexpr = build.machine
    evict_first: tl.constexpr = build.config.evict_first
    tile = (vendor.load_weights(machine, weights.values + first + offsets, real, evict_first),)
    if held.group:  # loaded as words, because ptxas would wait for 16-bit values in order to pair them in registers
        per_word: tl.constexpr = 4 // held.scale_bytes
        group_size: tl.constexpr = held.scale_entries * _PANEL_ROWS
        block_scales: tl.constexpr = matrix.packed_width // held.group * group_size
        group = panel * held.panel_columns // held.group + _along(panel_groups(held), 3)
        scales = weights.scales + _row_offset(first_row, block_scales, 1) + start // held.group * group_size
        for entry in tl.static_range(tl.constexpr(held.scale_entries)):
            at = (_row_offset(row, block_scales, 1) + group * group_size + entry * _PANEL_ROWS) // per_word
            # Without the hint Triton would give adjacent rows to one thread, and then have to move them.
            pointers = tl.max_contiguous(scales.to(tl.pointer_type(tl.int32)) + at, [1, 1, 1, 1])
            tile += (tl.load(pointers, real, other=0),)  # type: ignore[assignment]
    return tile


@triton.jit
def pieces(build: tl.constexpr, matrix: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the row of each of a tile's pieces, and its place in that row.

    In a GEMV a warp has whole rows. In a GEMM it has whole panels, of which a thread has the rows that an MMA wants.
    """
    panels: tl.constexpr = matrix.tile_width // matrix.format.panel_columns
    if matrix.batch_rows == 1:
        threads: tl.constexpr = min(build.machine.warp_size, 4 * panels)
        row = _along(tl.constexpr(matrix.tile_rows), 1)
        return row, _along(4 * panels // threads, 2) * threads + _along(threads, 0)
    else:
        each: tl.constexpr = max(panels // build.config.warps, 1)
        thread, warp, index = _along(32, 0), _along(panels // each, 1), _along(matrix.tile_rows // 8 * each, 2)
        return index // each * 8 + thread // 4, (warp * each + index % each) * 4 + thread % 4


@triton.jit
def as_gemv_inputs(inputs: tl.tensor, tile: tl.tuple, held: tl.constexpr) -> tl.tuple:
    """Arrange `[tile width]` inputs to match a tile's values. INT4 also needs each group's sum, for its zero point."""
    if held.kind != "int4":
        return (_like_values(inputs, tile[0], held),)
    else:
        place = tl.arange(0, inputs.shape[0]) // 2 % 4 * 4  # of each column's code in `_subnormal_codes`
        factor = ((tl.float32.exponent_bias + _INPUT_EXPONENT - place) << 23).to(tl.float32, bitcast=True)
        # Two sums, because Triton 3.6 miscompiles one over threads whose indices differ in bits that aren't adjacent.
        runs = tl.sum(inputs.reshape(inputs.shape[0] // 8, 8), 1)
        return _like_values(inputs * factor, tile[0], held), tl.sum(_like_values(runs, tile[0], held), 4)


@triton.jit
def packed_gemv(build: tl.constexpr, matrix: tl.constexpr, tile: tl.tuple, inputs: tl.tuple) -> tl.tensor:
    """Return `[rows, threads]` sums of products with `as_gemv_inputs`. Scales apply to sums, and not to weights."""
    held: tl.constexpr = matrix.format
    if held.kind != "int4":
        sums = tl.sum(_by_group(word_values(tile[0], tl.constexpr(held.kind), tl.float32), held) * inputs[0], 4)
    else:
        sums = tl.sum(_by_group(_subnormal_codes(tile[0]), held) * inputs[0], 4)
        zero = _of_rows(build, matrix, tile[2]).to(tl.float32) if held.zero_points else _ZERO
        sums = sums * 2.0 ** (_SUBNORMAL_EXPONENT - _INPUT_EXPONENT) - zero * inputs[1]
    if held.group:
        sums *= _of_rows(build, matrix, tile[1]).to(tl.float32)
    return tl.sum(tl.sum(sums, 3), 2).trans(1, 0)


@triton.jit
def as_gemm_inputs(inputs: tl.tensor) -> tl.tensor:
    """Permute the columns of `[batch rows, tile width]` inputs to match `dequantize`."""
    return inputs.reshape(inputs.shape[0], inputs.shape[1] // 32, 4, 2, 4).permute(0, 1, 3, 2, 4).reshape(inputs.shape)


@triton.jit
def dequantize(build: tl.constexpr, matrix: tl.constexpr, tile: tl.tuple, dtype: tl.constexpr) -> tl.tensor:
    """Return `[tile rows, tile width]` weights, each rounded once.

    The columns are in the order that gives a quad's threads four each in turn, which is how Triton feeds this MMA.
    """
    held: tl.constexpr = matrix.format
    kind: tl.constexpr = held.kind
    if held.group:
        scales = _of_rows(build, matrix, tile[1])
        exact: tl.constexpr = dtype if scales.dtype == dtype else tl.float32
        values = _by_group(word_values(tile[0], kind, exact), held)
        if held.zero_points:
            values -= (_of_rows(build, matrix, tile[2]).to(exact) - _ZERO)[:, :, :, :, None]
        values = (values * scales.to(exact)[:, :, :, :, None]).to(dtype)
    else:
        values = word_values(tile[0], kind, dtype)
    warps: tl.constexpr = values.shape[1]
    values = values.reshape(8, 4, warps, matrix.tile_rows // 8, matrix.tile_width // warps // 16, 4)
    return values.permute(3, 0, 2, 4, 1, 5).reshape(matrix.tile_rows, matrix.tile_width)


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
def _like_values(inputs: tl.tensor, words: tl.tensor, held: tl.constexpr) -> tl.tensor:
    """Arrange a tile width of inputs, or the sum of each eight, as `_by_group` has a tile's values."""
    threads: tl.constexpr = words.shape[0]
    count: tl.constexpr = words.shape[2]
    runs: tl.constexpr = held.panel_columns // 32
    inputs = inputs.reshape(count, threads // 4, runs, 4, inputs.numel // (count * threads * runs))
    return _by_group(inputs.permute(1, 3, 0, 2, 4).reshape(threads, 1, count, inputs.numel // (count * threads)), held)


@triton.jit
def _by_group(values: tl.tensor, held: tl.constexpr) -> tl.tensor:
    """Give each piece's values two axes: its groups, and the values in each."""
    each: tl.constexpr = values.numel // (values.shape[0] * values.shape[1] * values.shape[2] * panel_groups(held))
    return values.reshape(values.shape[0], values.shape[1], values.shape[2], panel_groups(held), each)


@triton.jit
def _row_offset(row: tl.tensor, block_size: tl.constexpr, row_size: tl.constexpr) -> tl.tensor:
    row = row.to(tl.uint32)  # a signed division takes several instructions
    return (row // _PANEL_ROWS * block_size + row % _PANEL_ROWS * row_size).to(tl.int32)


@triton.jit
def _along(size: tl.constexpr, axis: tl.constexpr) -> tl.tensor:
    """Return indices along one of a packed tile's four axes."""
    return tl.expand_dims(tl.arange(0, size), _other_axes(axis))


@triton.constexpr_function
def _other_axes(axis: int) -> list[int]:
    return [other for other in range(4) if other != axis]
