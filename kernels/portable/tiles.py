"""Implements `Tiles` for the portable kernel, which prefetches weights into registers.

A CTA holds `tiles_ahead` tiles. It loads the first ones before it waits for their inputs, and reloads each as soon as
it has been multiplied, so the others are always in flight.

A tile is `[rows, segments, segment]`, where a segment is 16 bytes for each thread of a warp. With that shape, Triton
gives each warp whole rows, so a GEMV ends in shuffles and no warp waits for another. packed.py has the tiles
of quantised matrices.
"""

from typing import Any

import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.kernels.common.attention.shares import Share
from kogtune.kernels.common.attention.softmax import NO_SCORE, Softmax
from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.gemm import add_to_block
from kogtune.kernels.common.ops.tile_group import Stored, TileGroup
from kogtune.kernels.common.stopwatch import Stopwatch
from kogtune.kernels.compiler import record
from kogtune.kernels.portable.packed import (
    as_gemm_inputs,
    as_gemv_inputs,
    dequantize,
    load_packed,
    packed_gemv,
    panel_groups,
    pieces,
)
from kogtune.kernels.tiled import RESULT_COLUMNS, Tiled, row_block_output, row_block_start


@record
class RegisterTiles:
    cta: tl.tensor  # the CTA's index in its lane
    build: tl.constexpr

    @triton.jit
    def start_step(self, cta: CTA) -> None:
        """Do nothing, as no load runs ahead of its phase."""

    @triton.jit
    def start_experts(self, places: tl.tensor) -> None:
        """Do nothing, for the same reason."""

    @triton.jit
    def begin(self, group: TileGroup, weights: Stored) -> tl.tuple:
        tiles = ()
        for block in tl.static_range(_tiles_ahead(self.build, group.matrix)):
            tiles += (self._load(group, weights, block, 0),)  # type: ignore[assignment]
        return tiles

    @triton.jit
    def accumulate(
        self,
        tiles: tl.tuple,
        group: TileGroup,
        weights: Stored,
        start: tl.tensor,
        inputs: tl.tensor,
        sums: tl.tensor,
        stopwatch: Stopwatch,
    ) -> tuple[tl.tensor, tl.tuple]:
        """Multiply and reload the tiles. A load stalls its first use, so there is no wait for `stopwatch` to time."""
        ahead: tl.constexpr = len(tiles)
        held: tl.constexpr = group.matrix.format
        if held is None:
            inputs = inputs.reshape(1, group.matrix.tile_width // self.build.segment, self.build.segment)
        else:
            inputs = as_gemv_inputs(inputs, tiles[0], held)
        for block in range(0, group.size, ahead):
            next_block, next_start = self._after(group, block, start)
            reloaded = ()
            for index in tl.static_range(ahead):
                if held is None:
                    partial = tl.sum(tiles[index].to(tl.float32) * inputs, 1)
                else:
                    partial = packed_gemv(self.build, group.matrix, tiles[index], inputs)
                reloaded += (self._load(group, weights, next_block + index, next_start),)  # type: ignore[assignment]
                is_block = tl.arange(0, RESULT_COLUMNS)[None, :] == block + index
                sums = tl.where(is_block, sums + tl.sum(partial, 1)[:, None], sums)
            tiles = reloaded
        return sums, tiles

    @triton.jit
    def zero_products(self, group: TileGroup) -> tl.tensor:
        return tl.full([self.build.config.warps, group.matrix.tile_rows, group.matrix.batch_rows], 0, tl.float32)

    @triton.jit
    def multiply(
        self,
        tiles: tl.tuple,
        group: TileGroup,
        weights: Stored,
        start: tl.tensor,
        inputs: tl.tensor,
        sums: tl.tuple,
        stopwatch: Stopwatch,
    ) -> tuple[tl.tuple, tl.tuple]:
        """Multiply and reload the tiles. Triton gives each warp one product of a batched `dot`."""
        ahead: tl.constexpr = len(tiles)
        warps: tl.constexpr = self.build.config.warps
        matrix: tl.constexpr = group.matrix
        if matrix.format is not None:
            inputs = as_gemm_inputs(inputs)
        inputs = inputs.reshape(matrix.batch_rows, warps, matrix.tile_width // warps).permute(1, 2, 0)
        for block in range(0, group.size, ahead):
            next_block, next_start = self._after(group, block, start)
            reloaded = ()
            for index in tl.static_range(ahead):
                tile = tiles[index]
                if matrix.format is not None:
                    tile = dequantize(self.build, matrix, tile, inputs.dtype)
                tile = tile.reshape(matrix.tile_rows, warps, matrix.tile_width // warps).permute(1, 0, 2)
                reloaded += (self._load(group, weights, next_block + index, next_start),)  # type: ignore[assignment]
                sums = add_to_block(sums, block + index, self._dot(tile, inputs))
            tiles = reloaded
        return sums, tiles

    @triton.jit
    def attend(self, cta: CTA, share: Share, query_sets: tl.tuple, row_queries: tl.constexpr) -> tl.tuple:
        """Attend with plain loads, and one set of queries. Scores are `[queries, keys]`."""
        (queries,) = query_sets
        heads: tl.constexpr = queries.shape[0]
        width: tl.constexpr = queries.shape[2]
        dtype: tl.constexpr = cta.cache.k.dtype.element_ty
        queries = queries.reshape(heads, width).to(dtype)
        key, dim = tl.arange(0, cta.attention.tile_keys), tl.arange(0, width)[None, :]
        ahead = tl.arange(0, heads)[:, None] // row_queries
        top, total = tl.full([heads, 1], NO_SCORE, tl.float32), tl.zeros([heads, 1], tl.float32)
        weighted = tl.zeros([heads, width], tl.float32)
        for start in range(share.start, share.end, share.stride):
            positions = start + key
            keys, values = share.cached.load(cta, positions[:, None], share.covers(positions[:, None]), dim)
            scores = tl.dot(queries, keys.trans(1, 0)) * cta.attention.scale
            scores = tl.where(share.is_visible(positions[None, :], ahead), scores, float("-inf"))
            before, top = top, tl.maximum(top, tl.max(scores, 1, keep_dims=True))
            weights, rescale = tl.exp(scores - top).to(dtype), tl.exp(before - top)
            total = total * rescale + tl.sum(weights.to(tl.float32), 1, keep_dims=True)
            weighted = tl.dot(weights, values, weighted * rescale)
        return (Softmax(top[:, None, :], total[:, None, :], weighted[:, None, :]),)

    @triton.jit
    def take_state(self, cta: CTA) -> None:
        tl.static_assert(False, "only a ring streams the state")

    @triton.jit
    def _dot(self, tile: tl.tensor, inputs: tl.tensor) -> tl.tensor:
        if self.build.machine.is_amd:  # its matrix cores take 16 columns, and Triton would use FMAs for fewer
            twice = tl.dot(tile, tl.join(inputs, inputs).reshape(inputs.shape[0], inputs.shape[1], 2 * inputs.shape[2]))
            products, _ = twice.reshape(tile.shape[0], tile.shape[1], inputs.shape[2], 2).split()
            return products
        else:
            return tl.dot(tile, inputs)

    @triton.jit
    def _after(self, group: TileGroup, block: tl.tensor, start: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
        """Return the row block and column of the next tiles to load. After the last block come the next columns."""
        ahead: tl.constexpr = _tiles_ahead(self.build, group.matrix)
        wraps = block + ahead >= group.size
        return tl.where(wraps, 0, block + ahead), tl.where(wraps, start + group.matrix.tile_width, start)

    @triton.jit
    def _load(self, group: TileGroup, weights: Stored, block: tl.tensor, start: tl.tensor) -> tl.tensor:
        """Load one tile. Its overhang, and any tile past the end of the group, read as zeros."""
        matrix: tl.constexpr = group.matrix
        if matrix.format is None:
            segment: tl.constexpr = self.build.segment
            row = tl.arange(0, matrix.tile_rows)[:, None, None]
            column = tl.arange(0, matrix.tile_width // segment)[None, :, None] * segment
            column += tl.arange(0, segment)[None, None, :]
        else:
            row, piece = pieces(self.build, matrix)
        real = (block < group.size) & (start < matrix.width)
        if matrix.outputs % matrix.tile_rows != 0:
            real &= row_block_output(matrix, self.cta, group.first + block) + row < matrix.outputs
        first_row = row_block_start(matrix, self.cta, group.first + block)
        if matrix.format is None:
            if matrix.padded_width % matrix.tile_width != 0:
                real &= start + column < matrix.padded_width
            first = weights.values + (first_row.to(tl.int64) * matrix.padded_width + start)
            machine: tl.constexpr = self.build.machine
            evict_first: tl.constexpr = self.build.config.evict_first
            return vendor.load_weights(machine, first + (row * matrix.padded_width + column), real, evict_first)
        else:
            return load_packed(self.build, matrix, weights, first_row, start, row, piece, real)


@triton.constexpr_function
def _tiles_ahead(build: Any, matrix: Tiled) -> int:
    """Return how many of a matrix's tiles a CTA holds. Packed ones fill the registers that 16-bit ones would."""
    if (held := matrix.format) is None:
        return int(build.config.tiles_ahead)
    piece_registers = 4 + (panel_groups(held) * held.scale_entries if held.group else 0)
    most = build.config.tiles_ahead * 4 * 16 // held.bits // piece_registers
    blocks = min(matrix.most_blocks, matrix.group_blocks)
    return triton.cdiv(blocks, triton.cdiv(blocks, most))  # even rounds, as a tile past the end costs a whole product
