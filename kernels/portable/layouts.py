"""Implements `Layouts` for the portable kernel. Triton assigns elements to threads, so these are plain ranges."""

import triton
import triton.language as tl

from kogtune.kernels.compiler import record
from kogtune.kernels.paging import MAX_BATCH
from kogtune.kernels.tiled import RESULT_COLUMNS

_BATCH_ROWS = tl.constexpr(MAX_BATCH)


@record
class PortableLayouts:
    threads: tl.constexpr

    @triton.jit
    def columns(self, width: tl.constexpr) -> tl.tensor:
        return tl.arange(0, width)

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
        halves = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))
        return halves.reshape(words.shape[0], 2 * words.shape[1]).to(dtype, bitcast=True)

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
        return tl.sum(products, 0)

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
    def share_rows(self, values: tl.tensor) -> tl.tensor:
        return values.reshape(values.numel)

    @triton.jit
    def shared_row(self, shared: tl.tensor, row: tl.constexpr, indices: tl.tensor) -> tl.tensor:
        return tl.gather(shared, row * indices.numel + indices.reshape(indices.numel), 0).reshape(indices.shape)
