"""Multiplies the ring's tiles by a batch's inputs on the tensor cores.

Each warp multiplies its own columns of a tile. panels.py does that for quantised weights, and this module for 16-bit
ones, in runs of 128 bytes. The TMA leaves a tile's rows unswizzled, so two rows read together would conflict in shared
memory's banks. Odd rows therefore read the two halves of a run in the other order, and swap them back in registers,
where the MMA's operands had to be moved anyway.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from kogtune.kernels.common.ops.gemm import add_to_block
from kogtune.kernels.common.ops.tile_group import TileGroup
from kogtune.kernels.common.stopwatch import Stopwatch
from kogtune.kernels.hopper import panels, ptx
from kogtune.kernels.hopper.layouts import as_operand, mma_layout
from kogtune.kernels.hopper.ring import Ring
from kogtune.kernels.releases import reinterpret

_HALF_WORDS = gl.constexpr(16)
_ODD_ROWS_SWAPPED = gl.constexpr(gl.SwizzledSharedLayout(vec=16, per_phase=1, max_phase=2, order=[1, 0]))


@gluon.jit
def zero_products(matrix: gl.constexpr) -> gl.tensor:
    shape: gl.constexpr = [gl.num_warps(), matrix.tile_rows, matrix.batch_rows]
    return gl.zeros(shape, gl.float32, mma_layout(gl.num_warps()))


@gluon.jit
def multiply(
    ring: Ring,
    cursor: gl.tensor,
    group: TileGroup,
    start: gl.tensor,
    inputs: gl.tensor,
    sums: gl.tuple,
    stopwatch: Stopwatch,
) -> tuple[gl.tuple, gl.tensor]:
    """Multiply a chunk of inputs by each row block's tiles, and return the new `sums` and cursor."""
    matrix: gl.constexpr = group.matrix
    if matrix.chunk_tiles == 1:
        if matrix.halved is None or start + matrix.tile_width < matrix.width:
            sums, cursor = _multiply_blocks(ring, cursor, group, matrix, (inputs,), sums, stopwatch)
        else:
            halved: gl.constexpr = matrix.halved
            sums, cursor = _multiply_blocks(ring, cursor, group, halved, (_halves(inputs)[0],), sums, stopwatch)
    else:
        first, second = _halves(inputs)
        if matrix.tile_columns % 2 == 0 or start + matrix.tile_width < matrix.width:
            sums, cursor = _multiply_blocks(ring, cursor, group, matrix, (first, second), sums, stopwatch)
        else:
            sums, cursor = _multiply_blocks(ring, cursor, group, matrix, (first,), sums, stopwatch)
    return sums, cursor


@gluon.jit
def _halves(inputs: gl.tensor) -> gl.tuple:
    return inputs.reshape(inputs.shape[0], 2, inputs.shape[1] // 2).permute(0, 2, 1).split()


@gluon.jit
def _multiply_blocks(
    ring: Ring,
    cursor: gl.tensor,
    group: TileGroup,
    matrix: gl.constexpr,
    chunk: gl.tuple,
    sums: gl.tuple,
    stopwatch: Stopwatch,
) -> tuple[gl.tuple, gl.tensor]:
    """Multiply one tile of each row block for each part of `chunk`. Tiles go in pairs, so that their work overlaps."""
    inputs = ()
    for index in gl.static_range(len(chunk)):
        inputs += (_operand(chunk[index], matrix),)  # type: ignore[assignment]
    together: gl.constexpr = 2 if matrix.chunk_tiles == 1 and len(sums) > 1 else 1
    for block in range(0, group.size - (together - 1), together):
        sums, cursor = _multiply_tiles(ring, cursor, matrix, block, together, inputs, sums, stopwatch)
    if together == 2 and matrix.has_odd_share and group.size % 2 == 1:
        sums, cursor = _multiply_tiles(ring, cursor, matrix, group.size & -2, 1, inputs, sums, stopwatch)
    return sums, cursor


@gluon.jit
def _multiply_tiles(
    ring: Ring,
    cursor: gl.tensor,
    matrix: gl.constexpr,
    first: gl.tensor,
    blocks: gl.constexpr,
    inputs: gl.tuple,
    sums: gl.tuple,
    stopwatch: Stopwatch,
) -> tuple[gl.tuple, gl.tensor]:
    """Multiply the tiles of some row blocks, and then release them all."""
    stages = ring.await_by_warp(cursor, blocks * len(inputs), stopwatch)
    for block in gl.static_range(blocks):
        products = _product(ring, stages[block * len(inputs)], matrix, inputs[0])
        for index in gl.static_range(1, len(inputs)):
            products += _product(ring, stages[block * len(inputs) + index], matrix, inputs[index])
        sums = add_to_block(sums, first + block, products)
    return sums, ring.release_by_warp(cursor, len(stages))


@gluon.jit
def _product(ring: Ring, stage: gl.tensor, matrix: gl.constexpr, inputs: gl.tensor) -> gl.tensor:
    """Return each warp's `[warps, rows, batch rows]` product of a stage's tile and an `_operand`."""
    if matrix.format is None:
        shape: gl.constexpr = [ring.shape.stages, matrix.tile_rows, matrix.tile_width // 2]
        tile = reinterpret(ring.memory, gl.int32, shape, _ODD_ROWS_SWAPPED).index(stage)
        return mma_v2(_as_left(tile, inputs.dtype), inputs, zero_products(matrix))
    else:
        return panels.product(ring, stage, matrix, inputs)


@gluon.jit
def _operand(inputs: gl.tensor, matrix: gl.constexpr) -> gl.tensor:
    """Return a tile width of inputs in the form that `_product` takes."""
    if matrix.format is None:
        return _as_right(inputs)
    else:
        return panels.as_right(inputs, matrix)


@gluon.jit
def _as_left(tile: gl.shared_memory_descriptor, dtype: gl.constexpr) -> gl.tensor:
    """Load a tile of words as the MMAs' left operands: `[warps, rows, a warp's columns]`."""
    warps: gl.constexpr = gl.num_warps()
    rows: gl.constexpr = tile.shape[0]
    runs: gl.constexpr = tile.shape[1] // (2 * _HALF_WORDS * warps)
    words = tile.load(_tile_layout(tile.shape[1], warps))
    low, high = words.reshape(rows, runs * warps, 2, _HALF_WORDS).permute(0, 1, 3, 2).split()
    is_odd = gl.arange(0, rows, gl.SliceLayout(1, gl.SliceLayout(2, low.type.layout)))[:, None, None] % 2 == 1
    words = gl.join(gl.where(is_odd, high, low), gl.where(is_odd, low, high))
    words = words.reshape(rows, runs, warps, _HALF_WORDS, 2).permute(2, 0, 1, 4, 3)
    twice = gl.join(words, words).reshape(warps, rows, 2 * tile.shape[1] // warps)
    layout: gl.constexpr = gl.BlockedLayout([1, 1, 8], [1, 8, 4], [warps, 1, 1], [2, 1, 0])
    return as_operand(ptx.as_halves(gl.convert_layout(twice, layout, assert_trivial=True), dtype), 0)


@gluon.jit
def _as_right(inputs: gl.tensor) -> gl.tensor:
    """View a tile width of inputs as the MMAs' right operands: `[warps, a warp's columns, batch rows]`."""
    warps: gl.constexpr = gl.num_warps()
    by_warp = inputs.reshape(inputs.shape[0], inputs.shape[1] // (32 * warps), warps, 32).permute(2, 1, 3, 0)
    return as_operand(by_warp.reshape(warps, inputs.shape[1] // warps, inputs.shape[0]), 1)


@gluon.constexpr_function
def _tile_layout(words: int, warps: int) -> gl.DistributedLinearLayout:
    """Return the layout of a `[16, words]` tile in which threads lie as in an MMA, and warps take turns with runs."""
    columns = [[0, 1 << bit] for bit in range(words.bit_length() - 1)]
    past_warps = 4 + warps.bit_length()
    return gl.DistributedLinearLayout(
        reg_bases=[*columns[:2], columns[4], [8, 0], *columns[past_warps:]],
        lane_bases=[*columns[2:4], [1, 0], [2, 0], [4, 0]],
        warp_bases=columns[5:past_warps],
        block_bases=[],
        shape=[16, words],
    )
