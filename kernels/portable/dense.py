"""Loads tiles of 16-bit weights, and multiplies them in a GEMV.

Tiles are held as 32-bit words. If a loop carried 16-bit values, the compiler would pair them up again after each load,
and so wait for memory there.

A GEMV's tile is `[rows, segments, words]`, where a segment is 16 bytes for each thread of a warp. With that shape,
Triton gives each warp whole rows, so a product ends in shuffles and no warp waits for another. A GEMM's tile is made of
pieces, as a packed one is.
"""

import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.kernels.common.ops.tile_group import Stored
from kogtune.kernels.portable.pieces import along, pieces


@triton.jit
def dense_indices(build: tl.constexpr, matrix: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the row of each of a tile's words, and its place in that row."""
    if matrix.batch_rows == 1:
        words: tl.constexpr = build.segment // 2
        segment = tl.arange(0, matrix.tile_width // build.segment)[None, :, None]
        return tl.arange(0, matrix.tile_rows)[:, None, None], segment * words + tl.arange(0, words)[None, None, :]
    else:
        row, piece = pieces(build, matrix)
        return row, 4 * piece + along(4, 3)


@triton.jit
def load_dense(
    build: tl.constexpr,
    matrix: tl.constexpr,
    weights: Stored,
    first_row: tl.tensor,
    start: tl.tensor,
    row: tl.tensor,
    word: tl.tensor,
    real: tl.tensor,
) -> tl.tensor:
    """Load the tile that starts at a stored row and a column. `row` and `word` are from `dense_indices`."""
    if matrix.padded_width % matrix.tile_width != 0:
        real &= word < (matrix.padded_width - start) // 8 * 4
    first = (weights.values + (first_row.to(tl.int64) * matrix.padded_width + start)).to(tl.pointer_type(tl.int32))
    machine: tl.constexpr = build.machine
    evict_first: tl.constexpr = build.config.evict_first
    return vendor.load_weights(machine, first + (row * (matrix.padded_width // 2) + word), real, evict_first)


@triton.jit
def as_pairs(build: tl.constexpr, inputs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return a GEMV's even and odd inputs, each shaped like a row of its tile."""
    return inputs.reshape(1, inputs.numel // build.segment, build.segment // 2, 2).split()


@triton.jit
def dense_gemv(build: tl.constexpr, tile: tl.tensor, inputs: tl.tuple) -> tl.tensor:
    """Return each row's sum of products with `as_pairs`."""
    if build.dtype == "bf16":
        even, odd = (tile << 16).to(tl.float32, bitcast=True), (tile & -(1 << 16)).to(tl.float32, bitcast=True)
    else:
        even, odd = halves(tile, tl.float16).to(tl.float32).split()
    return tl.sum(tl.sum(even * inputs[0], 1) + tl.sum(odd * inputs[1], 1), 1)


@triton.jit
def halves(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return the two 16-bit values of each word, along a new last axis."""
    return tl.join(words.to(tl.int16), (words >> 16).to(tl.int16)).to(dtype, bitcast=True)
