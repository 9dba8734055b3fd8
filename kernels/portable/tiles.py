"""Implements `Tiles` for the portable kernel, which prefetches weights into registers.

A CTA loads the first tiles of a matrix before it waits for their inputs. It can't wait for one tile while others load,
because NVIDIA's assembler gives all of a loop's loads one scoreboard. So it works in rounds: it waits for all the tiles
that it holds, and loads the next round's after it has multiplied them, or before that if it has a double buffer.

dense.py has the tiles of 16-bit matrices, and packed.py those of quantised ones.
"""

import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.kernels.common.attention.shares import Share
from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.gemm import add_to_block
from kogtune.kernels.common.ops.tile_group import Stored, TileGroup
from kogtune.kernels.common.stopwatch import Stopwatch
from kogtune.kernels.compiler import record
from kogtune.kernels.portable import attention
from kogtune.kernels.portable.dense import as_pairs, dense_gemv, dense_indices, halves, load_dense
from kogtune.kernels.portable.layouts import sum_slices, tile_inputs
from kogtune.kernels.portable.packed import (
    as_gemv_inputs,
    by_slice,
    dequantize,
    load_packed,
    no_products,
    packed_gemv,
    product_blocks,
)
from kogtune.kernels.portable.pieces import as_gemm_inputs, as_gemm_weights, pieces
from kogtune.kernels.tiled import RESULT_COLUMNS, row_block_output, row_block_start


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
        """Return the held row blocks' tiles, for each tile width of the first chunk."""
        matrix: tl.constexpr = group.matrix
        columns = ()
        for start in tl.static_range(0, tl.constexpr(matrix.chunk_width), tl.constexpr(matrix.tile_width)):
            columns += (self._load_held(group, weights, 0, start),)  # type: ignore[assignment]
        return columns

    @triton.jit
    def accumulate(
        self,
        columns: tl.tuple,
        group: TileGroup,
        weights: Stored,
        start: tl.tensor,
        inputs: tl.tensor,
        sums: tl.tensor,
        stopwatch: Stopwatch,
    ) -> tuple[tl.tensor, tl.tuple]:
        """Multiply and reload the tiles. A load stalls its first use, so there is no wait for `stopwatch` to time."""
        matrix: tl.constexpr = group.matrix
        parts, reloaded = tile_inputs(inputs, tl.constexpr(self.build), matrix), ()
        for index in tl.static_range(len(columns)):
            tiles, first = columns[index], start + index * matrix.tile_width
            if matrix.format is None:
                sums, tiles = self._accumulate_dense(tiles, group, weights, first, parts[index], sums)
            else:
                sums, tiles = self._accumulate_packed(tiles, group, weights, first, parts[index], sums)
            reloaded += (tiles,)  # type: ignore[assignment]
        return sums, reloaded

    @triton.jit
    def zero_products(self, group: TileGroup) -> tl.tensor:
        return tl.full([self.build.config.warps, group.matrix.tile_rows, group.matrix.batch_rows], 0, tl.float32)

    @triton.jit
    def multiply(
        self,
        columns: tl.tuple,
        group: TileGroup,
        weights: Stored,
        start: tl.tensor,
        inputs: tl.tensor,
        sums: tl.tuple,
        stopwatch: Stopwatch,
    ) -> tuple[tl.tuple, tl.tuple]:
        """Multiply and reload the tiles. Triton gives each warp one product of a batched `dot`."""
        (tiles,) = columns
        warps: tl.constexpr = self.build.config.warps
        matrix: tl.constexpr = group.matrix
        inputs = as_gemm_inputs(inputs).reshape(matrix.batch_rows, warps, matrix.tile_width // warps).permute(1, 2, 0)
        for block in range(0, _block_count(group), len(tiles)):
            for index in tl.static_range(len(tiles)):
                if matrix.format is None:
                    tile = as_gemm_weights(matrix, halves(tiles[index], inputs.dtype))
                else:
                    tile = as_gemm_weights(matrix, dequantize(self.build, matrix, tiles[index], inputs.dtype))
                tile = tile.reshape(matrix.tile_rows, warps, matrix.tile_width // warps).permute(1, 0, 2)
                sums = add_to_block(sums, block + index, self._dot(tile, inputs))
            tiles = self._reload(group, weights, block, start)
        return sums, (tiles,)

    @triton.jit
    def begin_share(self, cta: CTA, share: Share) -> tl.tuple:
        """Load the first tile, if there are registers for it."""
        return attention.load_tile(cta, share, share.start) if cta.attention.loads_early else ()

    @triton.jit
    def attend(self, cta: CTA, share: Share, tile: tl.tuple, queries: tl.tuple, row_queries: tl.constexpr) -> tl.tuple:
        tl.static_assert(len(queries) == 1)
        return (attention.attend(cta, share, tile, queries[0], row_queries),)

    @triton.jit
    def _accumulate_dense(
        self, tiles: tl.tuple, group: TileGroup, weights: Stored, start: tl.tensor, inputs: tl.tensor, sums: tl.tensor
    ) -> tuple[tl.tensor, tl.tuple]:
        pairs, column = as_pairs(self.build, inputs), tl.arange(0, RESULT_COLUMNS)[None, :]
        for block in range(0, _block_count(group), len(tiles)):
            following = self._load_early(group, weights, block, start)
            for index in tl.static_range(len(tiles)):
                row_sums = dense_gemv(self.build, tiles[index], pairs)
                sums = tl.where(column == block + index, sums + row_sums[:, None], sums)
            tiles = following if self.build.config.double_buffer else self._reload(group, weights, block, start)
        return sums, tiles

    @triton.jit
    def _accumulate_packed(
        self, tiles: tl.tuple, group: TileGroup, weights: Stored, start: tl.tensor, inputs: tl.tensor, sums: tl.tensor
    ) -> tuple[tl.tensor, tl.tuple]:
        matrix: tl.constexpr = group.matrix
        inputs, products = as_gemv_inputs(inputs, tiles[0], tl.constexpr(matrix.format)), no_products(matrix, tiles[0])
        for block in range(0, _block_count(group), len(tiles)):
            following = self._load_early(group, weights, block, start)
            for index in tl.static_range(len(tiles)):
                row_sums = packed_gemv(self.build, matrix, tiles[index], inputs)
                products = tl.where(product_blocks() == block + index, row_sums, products)
            tiles = following if self.build.config.double_buffer else self._reload(group, weights, block, start)
        return sums + sum_slices(by_slice(products)), tiles

    @triton.jit
    def _load_early(self, group: TileGroup, weights: Stored, block: tl.tensor, start: tl.tensor) -> tl.tuple:
        """With a double buffer, `_reload` into the spare half before the products begin."""
        if self.build.config.double_buffer:
            tiles = self._reload(group, weights, block, start)
            vendor.issue_loads(tl.constexpr(self.build.machine))
            return tiles
        else:
            return ()

    @triton.jit
    def _reload(self, group: TileGroup, weights: Stored, block: tl.tensor, start: tl.tensor) -> tl.tuple:
        """Load the tiles that follow those from `block` on. After the last row block comes the next chunk."""
        held: tl.constexpr = group.matrix.held_blocks
        wraps = block + held >= group.size
        block, start = tl.where(wraps, 0, block + held), tl.where(wraps, start + group.matrix.chunk_width, start)
        return self._load_held(group, weights, block, start)

    @triton.jit
    def _load_held(self, group: TileGroup, weights: Stored, block: tl.tensor, start: tl.tensor) -> tl.tuple:
        tiles = ()
        for index in tl.static_range(tl.constexpr(group.matrix.held_blocks)):
            tiles += (self._load(group, weights, block + index, start),)  # type: ignore[assignment]
        return tiles

    @triton.jit
    def _dot(self, tile: tl.tensor, inputs: tl.tensor) -> tl.tensor:
        if self.build.machine.is_amd:  # its matrix cores take 16 columns, and Triton would use FMAs for fewer
            twice = tl.dot(tile, tl.join(inputs, inputs).reshape(inputs.shape[0], inputs.shape[1], 2 * inputs.shape[2]))
            products, _ = twice.reshape(tile.shape[0], tile.shape[1], inputs.shape[2], 2).split()
            return products
        else:
            return tl.dot(tile, inputs)

    @triton.jit
    def _load(self, group: TileGroup, weights: Stored, block: tl.tensor, start: tl.tensor) -> tl.tensor:
        """Load one tile. Its overhang, and any tile past the end of the group, read as zeros."""
        matrix: tl.constexpr = group.matrix
        row, place = dense_indices(self.build, matrix) if matrix.format is None else pieces(self.build, matrix)
        real = (block < group.size) & (start < matrix.width)
        if matrix.outputs % matrix.tile_rows != 0:
            real &= row_block_output(matrix, self.cta, group.first + block) + row < matrix.outputs
        first_row = row_block_start(matrix, self.cta, group.first + block)
        if matrix.format is None:
            return load_dense(self.build, matrix, weights, first_row, start, row, place, real)
        else:
            return load_packed(self.build, matrix, weights, first_row, start, row, place, real)


@triton.jit
def _block_count(group: TileGroup) -> tl.tensor:
    """Return the group's size, or a constant if one round takes every group, so that the loop over rounds goes away."""
    return 1 if group.matrix.most_blocks == group.matrix.held_blocks else group.size
