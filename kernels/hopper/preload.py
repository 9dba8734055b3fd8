"""Runs a small GEMV from registers. Its tiles leave the ring while the CTA is still waiting for the inputs.

A small model's speed is set by the time from a phase's inputs to its outputs, and this leaves only the products in it.
Tiles are held in strips of columns, so that the padding of a narrow matrix is skipped.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kogtune.kernels.common.ops.tile_group import TileGroup
from kogtune.kernels.common.stopwatch import Stopwatch
from kogtune.kernels.hopper.layouts import ROW_MAJOR, add_to_block
from kogtune.kernels.hopper.ring import Ring
from kogtune.kernels.tiled import STRIP_COLUMNS

_STRIP = gl.constexpr(STRIP_COLUMNS)
_IN_ORDER = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def _strip_layout(warps: int) -> gl.BlockedLayout:
    """Give a thread runs of four columns, so that a warp reads the fp32 inputs with no bank conflicts."""
    return gl.BlockedLayout([1, 4], [1, 32], [warps, 1], [1, 0])


@gluon.jit
def take_tiles(ring: Ring, cursor: gl.tensor, group: TileGroup, stopwatch: Stopwatch) -> gl.tuple:
    """Return the strips of each row block. Those past the end of the group are zeros."""
    matrix: gl.constexpr = group.matrix
    rows: gl.constexpr = matrix.tile_rows
    layout: gl.constexpr = _strip_layout(gl.num_warps())
    blocks = ()
    for block in gl.static_range(gl.constexpr(matrix.most_blocks)):
        strips = (gl.zeros([rows, _STRIP], ring.memory.dtype, layout),) * gl.constexpr(matrix.strips)
        if block < matrix.fewest_blocks or block < group.size:
            strips = ()
            for start in gl.static_range(0, gl.constexpr(matrix.width), gl.constexpr(matrix.tile_width)):
                stages = ring.await_by_warp(cursor, 1, stopwatch)
                tile = ring.tile(stages[0], rows, gl.constexpr(matrix.tile_width), ROW_MAJOR)
                for column in gl.static_range(0, min(matrix.tile_width, matrix.width - start), _STRIP):
                    strips += (tile.slice(column, _STRIP, 1).load(layout),)
                cursor = ring.release_by_warp(cursor, 1)
        blocks += (strips,)  # type: ignore[assignment]
    return blocks


@gluon.jit
def accumulate(blocks: gl.tuple, matrix: gl.constexpr, inputs: gl.tensor, sums: gl.tensor) -> gl.tensor:
    """Multiply the strips by all the inputs. The barrier that shares those also brings the warps back together.

    The counts come from `matrix`, because Triton can compile one function for tuples that differ only in their nesting.
    """
    layout: gl.constexpr = gl.SliceLayout(0, _strip_layout(gl.num_warps()))
    shared = gl.allocate_shared_memory(gl.float32, inputs.shape, _IN_ORDER, inputs)
    partials = (0.0,) * gl.constexpr(matrix.most_blocks)
    for strip in gl.static_range(gl.constexpr(matrix.strips)):
        part, added = shared.slice(strip * _STRIP, _STRIP).load(layout)[None, :], ()
        for block in gl.static_range(gl.constexpr(matrix.most_blocks)):
            added += (partials[block] + blocks[block][strip].to(gl.float32) * part,)  # type: ignore[assignment]
        partials = added
    for block in gl.static_range(gl.constexpr(matrix.most_blocks)):
        sums = add_to_block(sums, block, partials[block])
    return sums
