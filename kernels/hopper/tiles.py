"""Implements `Tiles` for the Hopper kernel. The producer and the consumers must walk a matrix in the same order."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from kogtune.kernels.common.attention.shares import Share
from kogtune.kernels.common.attention.softmax import Softmax
from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.gemm import add_to_block
from kogtune.kernels.common.ops.tile_group import TileGroup
from kogtune.kernels.common.stopwatch import Stopwatch
from kogtune.kernels.common.sync.cta_index import CTAIndex
from kogtune.kernels.compiler import record
from kogtune.kernels.hopper import streamed_kv
from kogtune.kernels.hopper.layouts import operand_layout, result_layout
from kogtune.kernels.hopper.positions import PositionChannel
from kogtune.kernels.hopper.prefetch import prefetch_while_full
from kogtune.kernels.hopper.ring import Ring
from kogtune.kernels.plan import RESULT_COLUMNS, row_block_count, row_block_start

_ROW_MAJOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@record
class WeightStream:
    """The producer's side."""

    descriptors: gl.tuple  # for each of `Plan.matrices`
    weights: gl.tuple  # their addresses
    index: CTAIndex

    @gluon.jit
    def stream(self, ring: Ring, cursor: gl.tensor, layer: gl.tensor, matrix: gl.constexpr) -> gl.tensor:
        """Copy this CTA's tiles of one layer's matrix into the ring."""
        cta, first_row = self.index.in_lane, self.index.stack_index(layer) * matrix.rows
        blocks, tile, prefetched = row_block_count(matrix, cta), 0, 0
        for first in range(0, blocks, matrix.group_blocks):
            for column in range(0, matrix.width, matrix.tile_width):
                for block in range(first, gl.minimum(first + matrix.group_blocks, blocks)):
                    if ring.shape.prefetch > 0:
                        weights = self.weights[matrix.index] + first_row.to(gl.int64) * matrix.padded_width
                        prefetched = prefetch_while_full(ring, cursor, weights, matrix, cta, tile, prefetched)
                    row = first_row + row_block_start(matrix, cta, block)
                    cursor, tile = ring.fill(cursor, self.descriptors[matrix.index], row, column), tile + 1
        return cursor


@record
class RingTiles:
    """The consumers' side. Tiles arrive in the order of their use, so the state is only a cursor in the ring."""

    ring: Ring
    positions: PositionChannel

    @gluon.jit
    def start_step(self, cta: CTA) -> None:
        self.positions.send(cta)

    @gluon.jit
    def begin(self, group: TileGroup, weights: gl.tensor) -> gl.tensor:
        return self.ring.consumer_cursor()

    @gluon.jit
    def accumulate(
        self,
        cursor: gl.tensor,
        group: TileGroup,
        weights: gl.tensor,
        start: gl.tensor,
        inputs: gl.tensor,
        sums: gl.tensor,
        stopwatch: Stopwatch,
    ) -> tuple[gl.tensor, gl.tensor]:
        rows: gl.constexpr = group.matrix.tile_rows
        width: gl.constexpr = group.matrix.tile_width
        tile_layout: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [gl.num_warps(), 1], [1, 0])
        inputs = gl.convert_layout(inputs, gl.SliceLayout(0, tile_layout))[None, :]  # every warp gets all inputs
        partial = _fold_row(gl.zeros([rows, width], gl.float32, tile_layout))
        for block in range(group.size):
            tile = self.ring.await_tile(cursor, rows, width, _ROW_MAJOR, stopwatch).load(tile_layout)
            cursor = self.ring.release(cursor)
            sums = _add_to_block(sums, block - 1, partial)  # this tile's shuffles overlap the next one's multiplies
            partial = _fold_row(tile.to(gl.float32) * inputs)
        return _add_to_block(sums, group.size - 1, partial), cursor

    @gluon.jit
    def zero_products(self, group: TileGroup) -> gl.tensor:
        shape: gl.constexpr = [gl.num_warps(), group.matrix.tile_rows, group.matrix.batch_rows]
        return gl.zeros(shape, gl.float32, _mma_layout(gl.num_warps()))

    @gluon.jit
    def multiply(
        self,
        cursor: gl.tensor,
        group: TileGroup,
        weights: gl.tensor,
        start: gl.tensor,
        inputs: gl.tensor,
        sums: gl.tuple,
        stopwatch: Stopwatch,
    ) -> tuple[gl.tuple, gl.tensor]:
        matrix: gl.constexpr = group.matrix
        if matrix.chunk_tiles == 1:
            sums, cursor = self._multiply_tiles(cursor, group, inputs, sums, stopwatch)
        else:
            left, right = inputs.reshape(matrix.batch_rows, 2, matrix.tile_width).permute(0, 2, 1).split()
            sums, cursor = self._multiply_tiles(cursor, group, left, sums, stopwatch)
            if start + matrix.tile_width < matrix.width:
                sums, cursor = self._multiply_tiles(cursor, group, right, sums, stopwatch)
        return sums, cursor

    @gluon.jit
    def attend(self, cta: CTA, share: Share, queries: gl.tensor) -> Softmax:
        return streamed_kv.attend(self.ring, cta, share, queries)

    @gluon.jit
    def _multiply_tiles(
        self, cursor: gl.tensor, group: TileGroup, inputs: gl.tensor, sums: gl.tuple, stopwatch: Stopwatch
    ) -> tuple[gl.tuple, gl.tensor]:
        """Multiply one tile width of inputs by the next tile of each row block."""
        rows: gl.constexpr = group.matrix.tile_rows
        width: gl.constexpr = group.matrix.tile_width
        inputs = _as_operand(_by_warp(inputs).permute(0, 2, 1), 1)
        for block in range(group.size):
            tile = self.ring.await_tile(cursor, rows, width, _ROW_MAJOR, stopwatch)
            weights = _as_operand(_by_warp(tile.load(operand_layout(8, gl.num_warps()))), 0)
            cursor = self.ring.release(cursor)
            sums = add_to_block(sums, block, mma_v2(weights, inputs, self.zero_products(group)))
        return sums, cursor


@gluon.constexpr_function
def _mma_layout(warps: int) -> gl.NVMMADistributedLayout:
    """Return the layout of `[warps, rows, batch rows]` products. Each warp does a product of its own."""
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.jit
def _by_warp(values: gl.tensor) -> gl.tensor:
    """View `[rows, width]` values in `operand_layout` as `[warps, rows, a warp's columns]`."""
    rows: gl.constexpr = values.shape[0]
    turns: gl.constexpr = values.shape[1] // (32 * gl.num_warps())
    return values.reshape(rows, turns, gl.num_warps(), 32).permute(2, 0, 1, 3).reshape(gl.num_warps(), rows, turns * 32)


@gluon.jit
def _as_operand(values: gl.tensor, side: gl.constexpr) -> gl.tensor:
    """Relabel values as an MMA's left or right operand. No value moves between threads."""
    return gl.convert_layout(values, gl.DotOperandLayout(side, _mma_layout(gl.num_warps()), 8), assert_trivial=True)


@gluon.jit
def _fold_row(products: gl.tensor) -> gl.tensor:
    """Sum each row down to 256 columns. Doing this first gives a thread eight independent chains of additions."""
    return gl.sum(products.reshape([products.shape[0], products.shape[1] // 256, 256]), 1)


@gluon.jit
def _add_to_block(sums: gl.tensor, block: gl.tensor, partial: gl.tensor) -> gl.tensor:
    layout: gl.constexpr = result_layout(gl.num_warps(), 1)
    row_sums = gl.convert_layout(gl.sum(partial, 1), gl.SliceLayout(1, layout), assert_trivial=True)
    thread = gl.arange(0, RESULT_COLUMNS, gl.SliceLayout(0, layout))[None, :]
    return gl.where(thread == block, sums + row_sums[:, None], sums)
