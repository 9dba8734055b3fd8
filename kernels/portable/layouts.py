"""Implements `Layouts` for the portable kernel. Triton assigns elements to threads, so these can only steer it."""

import triton
import triton.language as tl

from kogtune.kernels.compiler import record
from kogtune.kernels.paging import MAX_BATCH
from kogtune.kernels.portable.dense import halves
from kogtune.kernels.tiled import RESULT_COLUMNS, Tiled

_BATCH_ROWS = tl.constexpr(MAX_BATCH)


@triton.jit
def tile_inputs(inputs: tl.tensor, build: tl.constexpr, matrix: tl.constexpr) -> tl.tuple:
    """Cut a chunk of `PortableLayouts.input_columns` into each tile's inputs, in the order of their columns."""
    if inputs.numel > matrix.tile_width:
        first, second = inputs.reshape(2, inputs.numel // 2).trans(1, 0).split()
        return tile_inputs(first, build, matrix) + tile_inputs(second, build, matrix)
    else:
        turns: tl.constexpr = inputs.numel // build.threads
        segment: tl.constexpr = _segment(matrix, build.machine.warp_size)
        return (
            inputs.reshape(turns, inputs.numel // segment, segment // turns).permute(1, 0, 2).reshape(inputs.numel),
        )


@triton.jit
def sum_slices(values: tl.tensor) -> tl.tensor:
    """Sum over a first axis that lies across warps. A plain sum would leave every warp with all the results."""
    return tl.sum(tl.gather(values.reshape(values.numel), tl.arange(0, values.numel), 0).reshape(values.shape), 0)


@triton.constexpr_function
def _segment(matrix: Tiled, warp_size: int) -> int:
    """Count the columns that a warp loads at once from a 16-bit row. Packed tiles want the plain order."""
    return matrix.tile_width if matrix.format else min(8 * warp_size, matrix.tile_width)


@record
class PortableLayouts:
    threads: tl.constexpr
    warp_size: tl.constexpr

    @triton.jit
    def columns(self, width: tl.constexpr) -> tl.tensor:
        return tl.arange(0, width)

    @triton.jit
    def input_columns(self, matrix: tl.constexpr) -> tl.tensor:
        """Have each thread poll within one segment. In the plain order, sharing the inputs would take 16 barriers.

        The hint keeps a load of norm weights in the same layout as the polls.
        """
        width: tl.constexpr = matrix.tile_width
        segment: tl.constexpr = _segment(matrix, self.warp_size)
        run: tl.constexpr = segment * self.threads // width
        index = tl.arange(0, matrix.chunk_width)
        turn, thread = index % width // self.threads, index % self.threads
        return tl.max_contiguous(index // width * width + thread // run * segment + turn * run + thread % run, 1)

    @triton.jit
    def begin_sum(self, columns: tl.tensor) -> tl.tensor:
        return tl.sum(columns, 0)

    @triton.jit
    def end_sum(self, begun: tl.tensor) -> tl.tensor:
        return begun

    @triton.jit
    def batch_columns(self, matrix: tl.constexpr, values: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
        return tl.arange(0, _BATCH_ROWS)[:, None], tl.arange(0, matrix.chunk_width // values)[None, :]

    @triton.jit
    def as_inputs(self, words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
        return halves(words, dtype).reshape(words.shape[0], 2 * words.shape[1])

    @triton.jit
    def results(self, rows: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
        return tl.arange(0, rows)[:, None], tl.arange(0, RESULT_COLUMNS)[None, :]

    @triton.jit
    def for_each_column(self, values: tl.tensor) -> tl.tensor:
        """Gather, because through a broadcast Triton would compute the values again in every warp."""
        rows = tl.arange(0, RESULT_COLUMNS) // (RESULT_COLUMNS // _BATCH_ROWS)
        return tl.gather(values.reshape(_BATCH_ROWS), rows, 0)[None, :]

    @triton.jit
    def sum_warps(self, products: tl.tensor) -> tl.tensor:
        """Order the axes so that an MMA's threads store to different banks of shared memory."""
        rows: tl.constexpr = products.shape[1]
        by_bank = products.reshape(products.shape[0], rows // 8, 8, 4, 8).permute(0, 1, 4, 2, 3)
        return sum_slices(by_bank).permute(0, 2, 3, 1).reshape(rows, RESULT_COLUMNS)

    @triton.jit
    def from_neighbour(self, results: tl.tensor) -> tl.tensor:
        _, odd = results.reshape(results.shape[0], RESULT_COLUMNS // 2, 2).split()
        return tl.interleave(odd, odd)

    @triton.jit
    def lanes(self, count: tl.constexpr) -> tl.tensor:
        return tl.arange(0, count)[:, None, None]

    @triton.jit
    def for_each_lane(self, results: tl.tensor) -> tl.tensor:
        return results[None, :, :]

    @triton.jit
    def sum_lanes(self, values: tl.tensor) -> tl.tensor:
        return tl.sum(values, 0)

    @triton.jit
    def grid(
        self, rows: tl.constexpr, layers: tl.constexpr, width: tl.constexpr, run: tl.constexpr
    ) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
        return (
            tl.arange(0, rows)[:, None, None],
            tl.arange(0, layers)[None, :, None],
            tl.arange(0, width)[None, None, :],
        )

    @triton.jit
    def regrid(self, values: tl.tensor, width: tl.constexpr, run: tl.constexpr) -> tl.tensor:
        return values

    @triton.jit
    def rows_in_warps(self, values: tl.tensor) -> tl.tensor:
        """Gather each value from its own place, because Triton lays a gather's axis out within a warp."""
        places = tl.arange(0, values.shape[2])[None, None, :].broadcast_to(values.shape)
        return tl.gather(values, places, 2)

    @triton.jit
    def layer_of(self, values: tl.tensor, layer: tl.constexpr) -> tl.tensor:
        """Gather, because Triton may have spread the layers over warps."""
        width: tl.constexpr = values.shape[2]
        if values.shape[1] == 1:
            return values
        else:
            index = tl.arange(0, values.shape[0] * width)
            wanted = (index // width * values.shape[1] + layer) * width + index % width
            return tl.gather(values.reshape(values.numel), wanted, 0).reshape(values.shape[0], 1, width)

    @triton.jit
    def by_warp(self, values: tl.tensor, width: tl.constexpr, run: tl.constexpr) -> tl.tensor:
        warps: tl.constexpr = self.threads // self.warp_size
        return values.reshape(warps, values.shape[0] // warps, values.shape[2])

    @triton.jit
    def share_rows(self, values: tl.tensor) -> tl.tensor:
        return values.reshape(values.numel)

    @triton.jit
    def shared_row(self, shared: tl.tensor, row: tl.constexpr, indices: tl.tensor) -> tl.tensor:
        return tl.gather(shared, row * indices.numel + indices.reshape(indices.numel), 0).reshape(indices.shape)

    @triton.jit
    def head_columns(self, width: tl.constexpr) -> tl.tensor:
        """Give every thread a column, so that Triton spreads no other axis over the threads."""
        return tl.arange(0, max(width, self.threads))[None, None, :]

    @triton.jit
    def every_row(self, shared: tl.tensor, rows: tl.constexpr, width: tl.constexpr) -> tl.tensor:
        held: tl.constexpr = shared.numel // rows
        columns: tl.constexpr = max(width, self.threads)
        index = tl.arange(0, rows * columns)
        return tl.gather(shared, index // columns * held + index % held, 0).reshape(1, rows, columns)
