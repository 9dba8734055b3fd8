"""Implements `Layouts` for the Hopper kernel, with explicit Gluon layouts."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kogtune.kernels.compiler import record
from kogtune.kernels.hopper import ptx
from kogtune.kernels.plan import GROUP_BLOCKS


@gluon.constexpr_function
def result_layout(warps: int) -> gl.BlockedLayout:
    """Return the results' layout. A warp owns whole rows of a tile, and its thread `i` holds those of row block `i`."""
    return gl.BlockedLayout([1, 1], [1, 32], [warps, 1], [1, 0])


@gluon.constexpr_function
def _lanes_layout(warps: int) -> gl.BlockedLayout:
    """Return the results' layout with a lane axis added. One thread holds every lane's word for a row."""
    return gl.BlockedLayout([1, 1, 1], [1, 1, 32], [1, warps, 1], [2, 1, 0])


@gluon.constexpr_function
def _grid_layout(run: int, width: int, warps: int) -> gl.BlockedLayout:
    across = min(width // run, 32)
    return gl.BlockedLayout([1, 1, run], [32 // across, 1, across], [warps, 1, 1], [2, 0, 1])


@record
class HopperLayouts:
    threads: gl.constexpr

    @gluon.jit
    def columns(self, width: gl.constexpr) -> gl.tensor:
        return gl.arange(0, width, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))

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
    def results(self, rows: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
        layout: gl.constexpr = result_layout(gl.num_warps())
        row, block = (
            gl.arange(0, rows, gl.SliceLayout(1, layout)),
            gl.arange(0, GROUP_BLOCKS, gl.SliceLayout(0, layout)),
        )
        return row[:, None], block[None, :]

    @gluon.jit
    def from_neighbour(self, results: gl.tensor) -> gl.tensor:
        return ptx.from_neighbour(results)

    @gluon.jit
    def lanes(self, count: gl.constexpr) -> gl.tensor:
        return gl.arange(0, count, gl.SliceLayout(1, gl.SliceLayout(2, _lanes_layout(gl.num_warps()))))[:, None, None]

    @gluon.jit
    def for_each_lane(self, results: gl.tensor) -> gl.tensor:
        layout: gl.constexpr = gl.SliceLayout(0, _lanes_layout(gl.num_warps()))
        return gl.convert_layout(results, layout, assert_trivial=True)[None, :, :]

    @gluon.jit
    def sum_lanes(self, values: gl.tensor) -> gl.tensor:
        return gl.convert_layout(gl.sum(values, 0), result_layout(gl.num_warps()), assert_trivial=True)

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
    def regrid(self, values: gl.tensor, run: gl.constexpr) -> gl.tensor:
        return gl.convert_layout(values, _grid_layout(run, values.shape[2], gl.num_warps()))
