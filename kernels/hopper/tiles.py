"""Implements `Tiles` for the Hopper kernel. The producer and the consumers must walk a matrix in the same order."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kogtune.kernels.common.attention.shares import Share
from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.layer_sets import slot_of
from kogtune.kernels.common.ops.routing import expert_at, team_places
from kogtune.kernels.common.ops.tile_group import Stored, TileGroup
from kogtune.kernels.common.stopwatch import Stopwatch
from kogtune.kernels.common.sync.cta_index import CTAIndex
from kogtune.kernels.compiler import record
from kogtune.kernels.hopper import mma, preload, ptx, streamed_kv, streamed_state
from kogtune.kernels.hopper.chosen import ExpertChannel
from kogtune.kernels.hopper.layouts import ROW_MAJOR, add_to_block
from kogtune.kernels.hopper.positions import PositionChannel
from kogtune.kernels.hopper.ring import Ring
from kogtune.kernels.plan import Plan
from kogtune.kernels.releases import thread_barrier
from kogtune.kernels.tiled import Tiled, row_block_count, row_block_start


@record
class WeightStream:
    """The producer's side."""

    descriptors: gl.tuple  # for each of `Plan.matrices`, and then for the scales of each that has groups
    index: CTAIndex
    chosen: ExpertChannel

    @gluon.jit
    def stream(self, ring: Ring, cursor: gl.tensor, layer: gl.tensor, matrix: gl.constexpr) -> gl.tensor:
        """Copy this CTA's tiles of one layer's matrix into the ring. Those of a routed one follow `project_experts`."""
        index = self.index.stack_index(slot_of(matrix, layer))
        if matrix.routed:
            first, end = team_places(self.index, self.chosen.read()[0])
            for place in range(first, end, self.index.plan.teams):
                places, experts = self.chosen.read()
                cursor = self._stream(ring, cursor, index * matrix.experts + expert_at(places, experts, place), matrix)
        else:
            cursor = self._stream(ring, cursor, index, matrix)
        return cursor

    @gluon.jit
    def _stream(self, ring: Ring, cursor: gl.tensor, index: gl.tensor, matrix: gl.constexpr) -> gl.tensor:
        # With these loops unrolled, a layer of experts would overflow the instruction cache.
        blocks, width = ptx.opaque(row_block_count(matrix, self.index.in_lane)), ptx.opaque(matrix.width)
        for first in range(0, blocks, matrix.group_blocks):
            for start in range(0, width, matrix.chunk_width):
                for block in range(first, gl.minimum(first + matrix.group_blocks, blocks)):
                    row = index * matrix.packed_rows + row_block_start(matrix, self.index.in_lane, block)
                    for column in range(start, gl.minimum(start + matrix.chunk_width, width), matrix.tile_width):
                        cursor = self._copy_tile(ring, cursor, matrix, row, column)
        return cursor

    @gluon.jit
    def _copy_tile(
        self, ring: Ring, cursor: gl.tensor, matrix: gl.constexpr, row: gl.tensor, column: gl.tensor
    ) -> gl.tensor:
        """Fill a stage with the tile at `row`, `column`. See `Source` for the coordinates."""
        source, origins = self.descriptors[matrix.index], ()
        box: gl.constexpr = source.block_shape
        block, tile = row // matrix.tile_rows, column // matrix.tile_width
        for part in gl.static_range(gl.constexpr(ring.shape.copies_per_tile)):
            if matrix.format is None:
                origins += ((row + part * box[0], tile * box[1], 0),)  # type: ignore[assignment]
            else:
                origins += ((block, (tile * ring.shape.copies_per_tile + part) * box[1], 0),)  # type: ignore[assignment]
        if matrix.has_group_scales:
            scales = self.descriptors[_scales_index(self.index.plan, matrix)]
            cursor = ring.fill(cursor, source, origins, scales, (block, tile * scales.block_shape[1], 0))
        else:
            cursor = ring.fill(cursor, source, origins)
        return cursor


@record
class RingTiles:
    """The consumers' side. Tiles arrive in the order of their use, so the state is only a cursor in the ring."""

    ring: Ring
    positions: PositionChannel
    chosen: ExpertChannel

    @gluon.jit
    def start_step(self, cta: CTA) -> None:
        self.positions.send(cta)

    @gluon.jit
    def start_experts(self, places: gl.tensor) -> None:
        self.chosen.send(places)

    @gluon.jit
    def begin(self, group: TileGroup, weights: Stored) -> gl.tensor:
        cursor = self.ring.consumer_cursor()
        thread_barrier()  # from here the warps go on by themselves, and move the cursor
        return cursor

    @gluon.jit
    def accumulate(
        self,
        cursor: gl.tensor,
        group: TileGroup,
        weights: Stored,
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
            stages = self.ring.await_by_warp(cursor, 1, stopwatch)
            tile = self.ring.tile(stages[0], rows, width, ROW_MAJOR).load(tile_layout)
            cursor = self.ring.release_by_warp(cursor, 1)
            sums = add_to_block(sums, block - 1, partial)  # this tile's shuffles overlap the next one's multiplies
            partial = _fold_row(tile.to(gl.float32) * inputs)
        thread_barrier()  # the warps have drifted apart
        return add_to_block(sums, group.size - 1, partial), cursor

    @gluon.jit
    def take_tiles(self, cursor: gl.tensor, group: TileGroup, stopwatch: Stopwatch) -> gl.tuple:
        return preload.take_tiles(self.ring, cursor, group, stopwatch)

    @gluon.jit
    def accumulate_taken(self, tiles: gl.tuple, matrix: gl.constexpr, inputs: gl.tensor, sums: gl.tensor) -> gl.tensor:
        return preload.accumulate(tiles, matrix, inputs, sums)

    @gluon.jit
    def zero_products(self, group: TileGroup) -> gl.tensor:
        return mma.zero_products(gl.constexpr(group.matrix))

    @gluon.jit
    def multiply(
        self,
        cursor: gl.tensor,
        group: TileGroup,
        weights: Stored,
        start: gl.tensor,
        inputs: gl.tensor,
        sums: gl.tuple,
        stopwatch: Stopwatch,
    ) -> tuple[gl.tuple, gl.tensor]:
        return mma.multiply(self.ring, cursor, group, start, inputs, sums, stopwatch)

    @gluon.jit
    def begin_share(self, cta: CTA, share: Share) -> gl.tuple:
        return ()

    @gluon.jit
    def attend(self, cta: CTA, share: Share, state: gl.tuple, queries: gl.tuple, row_queries: gl.constexpr) -> gl.tuple:
        return streamed_kv.attend(self.ring, cta, share, queries, row_queries)

    @gluon.jit
    def take_state(self, cta: CTA) -> gl.tensor:
        """Return the matrix of this CTA's next DeltaNet head."""
        return streamed_state.take_matrix(self.ring, cta)


@gluon.constexpr_function
def _scales_index(plan: Plan, matrix: Tiled) -> int:
    return len(plan.matrices) + sum(earlier.has_group_scales for earlier in plan.matrices[: matrix.index])


@gluon.jit
def _fold_row(products: gl.tensor) -> gl.tensor:
    """Sum each row down to 256 columns. Doing this first gives a thread eight independent chains of additions."""
    return gl.sum(products.reshape([products.shape[0], products.shape[1] // 256, 256]), 1)
