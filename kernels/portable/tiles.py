"""Implements `Tiles` for the portable kernel, which prefetches weights into registers.

A CTA holds `tiles_ahead` tiles. It loads the first ones before it waits for their inputs, and reloads each as soon as
it has been multiplied, so the others are always in flight.

A tile is `[rows, segments, segment]`, where a segment is 16 bytes for each thread of a warp. With that shape, Triton
gives each warp whole rows, so a GEMV ends in shuffles and no warp waits for another.
"""

import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.kernels.common.ops.gemv import TileGroup
from kogtune.kernels.common.stopwatch import Stopwatch
from kogtune.kernels.compiler import record
from kogtune.kernels.plan import GROUP_BLOCKS, row_block_output, row_block_start


@record
class RegisterTiles:
    cta: tl.tensor  # the CTA's index in its lane
    build: tl.constexpr

    @triton.jit
    def begin(self, group: TileGroup, weights: tl.tensor) -> tl.tuple:
        tiles = ()
        for block in tl.static_range(tl.constexpr(self.build.config.tiles_ahead)):
            tiles += (self._load(group, weights, block, 0),)  # type: ignore[assignment]
        return tiles

    @triton.jit
    def accumulate(
        self,
        tiles: tl.tuple,
        group: TileGroup,
        weights: tl.tensor,
        start: tl.tensor,
        inputs: tl.tensor,
        sums: tl.tensor,
        stopwatch: Stopwatch,
    ) -> tuple[tl.tensor, tl.tuple]:
        """Multiply and reload the tiles. A load stalls its first use, so there is no wait for `stopwatch` to time."""
        ahead: tl.constexpr = self.build.config.tiles_ahead
        tile_width: tl.constexpr = self.build.config.tile_width
        inputs = inputs.reshape(1, tile_width // self.build.segment, self.build.segment)
        for block in range(0, group.size, ahead):
            wraps = block + ahead >= group.size  # if so, prefetch the first row block of the next columns
            next_block, next_start = tl.where(wraps, 0, block + ahead), tl.where(wraps, start + tile_width, start)
            reloaded = ()
            for index in tl.static_range(ahead):
                partial = tl.sum(tiles[index].to(tl.float32) * inputs, 1)
                reloaded += (self._load(group, weights, next_block + index, next_start),)  # type: ignore[assignment]
                is_block = tl.arange(0, GROUP_BLOCKS)[None, :] == block + index
                sums = tl.where(is_block, sums + tl.sum(partial, 1)[:, None], sums)
            tiles = reloaded
        return sums, tiles

    @triton.jit
    def _load(self, group: TileGroup, weights: tl.tensor, block: tl.tensor, start: tl.tensor) -> tl.tensor:
        """Load one tile. Its overhang, and any tile past the end of the group, read as zeros."""
        matrix: tl.constexpr = group.matrix
        segment: tl.constexpr = self.build.segment
        row = tl.arange(0, matrix.tile_rows)[:, None, None]
        column = (
            tl.arange(0, matrix.tile_width // segment)[None, :, None] * segment + tl.arange(0, segment)[None, None, :]
        )
        real = (block < group.size) & (start < matrix.width)
        if matrix.outputs % matrix.tile_rows != 0:
            real &= row_block_output(matrix, self.cta, group.first + block) + row < matrix.outputs
        if matrix.padded_width % matrix.tile_width != 0:
            real &= start + column < matrix.padded_width
        first_row = row_block_start(matrix, self.cta, group.first + block).to(tl.int64)
        pointers = weights + (first_row * matrix.padded_width + start) + (row * matrix.padded_width + column)
        machine: tl.constexpr = self.build.machine
        return vendor.load_weights(machine, pointers, real, tl.constexpr(self.build.config.evict_first))
