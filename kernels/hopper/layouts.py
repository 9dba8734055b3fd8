"""Implements `Layouts` for the Hopper kernel, with explicit Gluon layouts."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kogtune.kernels.compiler import record
from kogtune.kernels.formats import PACKED_ALIGNMENT
from kogtune.kernels.hardware import GROUP_WORDS
from kogtune.kernels.hopper import ptx
from kogtune.kernels.releases import reinterpret
from kogtune.kernels.tiled import RESULT_COLUMNS

TURN_COLUMNS = gl.constexpr(32)  # the inputs of a GEMM that a warp takes in one turn: 16 bytes for each of four threads
PACKED_COLUMNS = gl.constexpr(PACKED_ALIGNMENT)  # the adjacent columns of packed weights that go to one warp
ROW_MAJOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
_WORD_RUN = gl.constexpr(GROUP_WORDS)
_IN_ORDER = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]))


@gluon.constexpr_function
def result_layout(warps: int, batch_rows: int) -> gl.BlockedLayout:
    """Return the results' layout.

    For one batch row, a warp owns whole rows of a tile, and its thread `i` holds those of row block `i`. For a batch, a
    warp owns whole batch rows, and a thread holds a pair of outputs, so that eight threads store one 32-byte sector.
    """
    if batch_rows == 1:
        return gl.BlockedLayout([1, 1], [1, 32], [warps, 1], [1, 0])
    return gl.BlockedLayout([2, 1], [8, 4], [1, warps], [0, 1])


@gluon.constexpr_function
def _stacked_layout(warps: int, batch_rows: int) -> gl.BlockedLayout:
    """Return the results' layout with an axis in front, for lanes or warps. One thread holds all of that axis."""
    flat = result_layout(warps, batch_rows)
    order = [*(axis + 1 for axis in flat.order), 0]
    return gl.BlockedLayout([1, *flat.size_per_thread], [1, *flat.threads_per_warp], [1, *flat.warps_per_cta], order)


@gluon.constexpr_function
def operand_layout(run: int, warps: int) -> gl.BlockedLayout:
    """Return the layout of a GEMM's inputs. Threads lie as in an MMA, and warps take turns along a row."""
    return gl.BlockedLayout([1, run], [8, 4], [1, warps], [1, 0])


@gluon.constexpr_function
def mma_layout(warps: int) -> gl.NVMMADistributedLayout:
    """Return the layout of `[warps, rows, batch rows]` products. Each warp does a product of its own."""
    return gl.NVMMADistributedLayout([2, 0], [warps, 1, 1], [1, 16, 8])


@gluon.jit
def as_operand(values: gl.tensor, side: gl.constexpr) -> gl.tensor:
    """Relabel values as an MMA's left or right operand. No value moves between threads."""
    return gl.convert_layout(values, gl.DotOperandLayout(side, mma_layout(gl.num_warps()), 8), assert_trivial=True)


@gluon.jit
def add_to_block(sums: gl.tensor, block: gl.tensor, partial: gl.tensor) -> gl.tensor:
    """Add the sums of a GEMV's rows of products to their row block's results."""
    layout: gl.constexpr = result_layout(gl.num_warps(), 1)
    row_sums = gl.convert_layout(gl.sum(partial, 1), gl.SliceLayout(1, layout), assert_trivial=True)
    thread = gl.arange(0, RESULT_COLUMNS, gl.SliceLayout(0, layout))[None, :]
    return gl.where(thread == block, sums + row_sums[:, None], sums)


@gluon.constexpr_function
def _grid_layout(run: int, width: int, warps: int) -> gl.BlockedLayout:
    across = min(width // run, 32)
    return gl.BlockedLayout([1, 1, run], [32 // across, 1, across], [warps, 1, 1], [2, 0, 1])


@record
class HopperLayouts:
    threads: gl.constexpr
    warp_size: gl.constexpr
    batch_rows: gl.constexpr

    @gluon.jit
    def columns(self, width: gl.constexpr) -> gl.tensor:
        return gl.arange(0, width, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))

    @gluon.jit
    def input_columns(self, matrix: gl.constexpr) -> gl.tensor:
        return self.columns(gl.constexpr(matrix.chunk_width))

    @gluon.jit
    def begin_sum(self, columns: gl.tensor) -> gl.shared_memory_descriptor:
        """Store each thread's sum of its own columns in shared memory."""
        threads: gl.constexpr = min(self.threads, columns.numel // 4)
        own = gl.sum(gl.sum(columns.reshape([columns.numel // 4 // threads, threads, 4]), 2), 0)
        return gl.allocate_shared_memory(gl.float32, [threads], gl.SwizzledSharedLayout(1, 1, 1, [0]), own)

    @gluon.jit
    def end_sum(self, begun: gl.shared_memory_descriptor) -> gl.tensor:
        """Add up the threads' sums. Every warp does this for itself."""
        layout: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [gl.num_warps(), 1], [1, 0])
        return gl.sum(begun.load(gl.SliceLayout(0, layout)), 0)

    @gluon.jit
    def batch_columns(self, matrix: gl.constexpr, values: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
        layout: gl.constexpr = operand_layout(8 // values, gl.num_warps())
        row = gl.arange(0, self.batch_rows, gl.SliceLayout(1, layout))
        index = gl.arange(0, matrix.chunk_width // values, gl.SliceLayout(0, layout))
        span: gl.constexpr = TURN_COLUMNS // values
        warp, turn = index // span % gl.num_warps(), index // span // gl.num_warps()
        # Some turns of a warp go to adjacent columns, so that it has 128 bytes of a row, or a whole group, together.
        turns: gl.constexpr = 2 if matrix.format is None else PACKED_COLUMNS // TURN_COLUMNS
        column = ((turn // turns * gl.num_warps() + warp) * turns + turn % turns) * span + index % span
        return row[:, None], column[None, :]

    @gluon.jit
    def as_inputs(self, words: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
        twice = gl.join(words, words).reshape(words.shape[0], 2 * words.shape[1])
        return ptx.as_halves(gl.convert_layout(twice, operand_layout(8, gl.num_warps()), assert_trivial=True), dtype)

    @gluon.jit
    def results(self, rows: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
        layout: gl.constexpr = result_layout(gl.num_warps(), self.batch_rows)
        row = gl.arange(0, rows, gl.SliceLayout(1, layout))
        return row[:, None], gl.arange(0, RESULT_COLUMNS, gl.SliceLayout(0, layout))[None, :]

    @gluon.jit
    def for_each_column(self, values: gl.tensor) -> gl.tensor:
        values = values.broadcast_to(self.batch_rows, RESULT_COLUMNS // self.batch_rows).reshape(1, RESULT_COLUMNS)
        return gl.convert_layout(values, result_layout(gl.num_warps(), self.batch_rows))

    @gluon.jit
    def sum_warps(self, products: gl.tensor) -> gl.tensor:
        return self.sum_lanes(gl.convert_layout(products, _stacked_layout(gl.num_warps(), self.batch_rows)))

    @gluon.jit
    def from_neighbour(self, results: gl.tensor) -> gl.tensor:
        return ptx.swap_threads(results, 1 if self.batch_rows == 1 else 8)

    @gluon.jit
    def lanes(self, count: gl.constexpr) -> gl.tensor:
        layout: gl.constexpr = _stacked_layout(gl.num_warps(), self.batch_rows)
        return gl.arange(0, count, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None, None]

    @gluon.jit
    def for_each_lane(self, results: gl.tensor) -> gl.tensor:
        layout: gl.constexpr = gl.SliceLayout(0, _stacked_layout(gl.num_warps(), self.batch_rows))
        return gl.convert_layout(results, layout, assert_trivial=True)[None, :, :]

    @gluon.jit
    def sum_lanes(self, values: gl.tensor) -> gl.tensor:
        return gl.convert_layout(gl.sum(values, 0), result_layout(gl.num_warps(), self.batch_rows), assert_trivial=True)

    @gluon.jit
    def grid(
        self, rows: gl.constexpr, layers: gl.constexpr, width: gl.constexpr, run: gl.constexpr
    ) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
        layout: gl.constexpr = _grid_layout(run, width, gl.num_warps())
        return (
            gl.arange(0, rows, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None, None],
            gl.arange(0, layers, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :, None],
            gl.arange(0, width, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, None, :],
        )

    @gluon.jit
    def regrid(self, values: gl.tensor, width: gl.constexpr, run: gl.constexpr) -> gl.tensor:
        return gl.convert_layout(values, _grid_layout(run, width, gl.num_warps()))

    @gluon.jit
    def rows_in_warps(self, values: gl.tensor) -> gl.tensor:
        return values

    @gluon.jit
    def layer_of(self, values: gl.tensor, layer: gl.constexpr) -> gl.tensor:
        layout: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(2, values.type.layout))
        layers = gl.arange(0, values.shape[1], layout)[None, :, None]
        return gl.sum(gl.where(layers == layer, values, 0.0), 1, keep_dims=True)

    @gluon.jit
    def by_warp(self, values: gl.tensor, width: gl.constexpr, run: gl.constexpr) -> gl.tensor:
        warps: gl.constexpr = gl.num_warps()
        across: gl.constexpr = min(width // run, 32)
        layout: gl.constexpr = gl.BlockedLayout([1, 1, run], [1, 32 // across, across], [warps, 1, 1], [2, 1, 0])
        return gl.convert_layout(values.reshape(warps, values.shape[0] // warps, values.shape[2]), layout, True)

    @gluon.jit
    def share_rows(self, values: gl.tensor) -> gl.shared_memory_descriptor:
        return gl.allocate_shared_memory(values.dtype, values.shape, _IN_ORDER, values)

    @gluon.jit
    def shared_row(self, shared: gl.shared_memory_descriptor, row: gl.constexpr, indices: gl.tensor) -> gl.tensor:
        shape: gl.constexpr = [shared.shape[0], indices.shape[0], indices.shape[1], indices.shape[2]]
        return reinterpret(shared, shared.dtype, shape, _IN_ORDER).index(row).load(indices.type.layout)

    @gluon.jit
    def head_columns(self, width: gl.constexpr) -> gl.tensor:
        return self.grid(1, 1, width, _WORD_RUN)[2]

    @gluon.jit
    def every_row(self, shared: gl.shared_memory_descriptor, rows: gl.constexpr, width: gl.constexpr) -> gl.tensor:
        layout: gl.constexpr = _grid_layout(_WORD_RUN, width, gl.num_warps())
        return reinterpret(shared, shared.dtype, [1, rows, shared.shape[2]], _IN_ORDER).load(layout)
