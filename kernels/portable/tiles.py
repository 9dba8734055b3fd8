"""The portable kernel's `Tiles`: weights wait in registers.

A program holds `tiles_ahead` tiles. It loads the first of them before it waits for their inputs, and reloads
each as soon as it has been multiplied, so the others are always on their way.

A tile is `[rows, segments, segment]`, a segment being 16 bytes for each thread of a warp. Given that shape,
Triton gives each warp whole rows, so a product ends in shuffles and no warp waits for another.
"""

import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.kernels.common.ops.gemv import TileGroup
from kogtune.kernels.common.stopwatch import Stopwatch
from kogtune.kernels.compiler import record
from kogtune.kernels.plan import GROUP_BLOCKS, slot_output, slot_row


@record
class RegisterTiles:
    cta: tl.tensor  # its index in its lane
    build: tl.constexpr

    @triton.jit
    def begin(self, batch: TileGroup, weights: tl.tensor) -> tl.tuple:
        tiles = ()
        for slot in tl.static_range(tl.constexpr(self.build.config.tiles_ahead)):
            tiles += (self._load(batch, weights, slot, 0),)  # type: ignore[assignment]
        return tiles

    @triton.jit
    def accumulate(
        self,
        tiles: tl.tuple,
        batch: TileGroup,
        weights: tl.tensor,
        start: tl.tensor,
        inputs: tl.tensor,
        sums: tl.tensor,
        watch: Stopwatch,
    ) -> tuple[tl.tensor, tl.tuple]:
        """A load stalls whichever instruction first uses it, so there is no wait for `watch` to time."""
        ahead: tl.constexpr = self.build.config.tiles_ahead
        tile_width: tl.constexpr = self.build.config.tile_width
        inputs = inputs.reshape(1, tile_width // self.build.segment, self.build.segment)
        for slot in range(0, batch.size, ahead):
            wraps = slot + ahead >= batch.size  # to the first slot of the next columns
            next_slot, next_start = tl.where(wraps, 0, slot + ahead), tl.where(wraps, start + tile_width, start)
            reloaded = ()
            for index in tl.static_range(ahead):
                partial = tl.sum(tiles[index].to(tl.float32) * inputs, 1)
                reloaded += (self._load(batch, weights, next_slot + index, next_start),)  # type: ignore[assignment]
                is_slot = tl.arange(0, GROUP_BLOCKS)[None, :] == slot + index
                sums = tl.where(is_slot, sums + tl.sum(partial, 1)[:, None], sums)
            tiles = reloaded
        return sums, tiles

    @triton.jit
    def _load(self, batch: TileGroup, weights: tl.tensor, slot: tl.tensor, start: tl.tensor) -> tl.tensor:
        """What a tile overhangs, and a tile past the batch's end, are zeros."""
        matrix: tl.constexpr = batch.matrix
        segment: tl.constexpr = self.build.segment
        row = tl.arange(0, matrix.tile_rows)[:, None, None]
        column = (
            tl.arange(0, matrix.tile_width // segment)[None, :, None] * segment + tl.arange(0, segment)[None, None, :]
        )
        real = (slot < batch.size) & (start < matrix.width)
        if matrix.outputs % matrix.tile_rows != 0:
            real &= slot_output(matrix, self.cta, batch.first + slot) + row < matrix.outputs
        if matrix.padded_width % matrix.tile_width != 0:
            real &= start + column < matrix.padded_width
        first_row = slot_row(matrix, self.cta, batch.first + slot).to(tl.int64)
        pointers = weights + (first_row * matrix.padded_width + start) + (row * matrix.padded_width + column)
        machine: tl.constexpr = self.build.machine
        return vendor.load_weights(machine, pointers, real, tl.constexpr(self.build.config.evict_first))
