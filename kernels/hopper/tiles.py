"""The Hopper kernel's `Tiles`: the producer's walk over a matrix, and the consumer's, which must match it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from kogtune.kernels.common.product import Batch
from kogtune.kernels.common.program import Program
from kogtune.kernels.common.seats import Seat
from kogtune.kernels.common.stopwatch import Stopwatch
from kogtune.kernels.compiler import record
from kogtune.kernels.hopper import settled
from kogtune.kernels.hopper.layouts import result_layout
from kogtune.kernels.hopper.ring import Ring
from kogtune.kernels.plan import BATCH, slot_count, slot_row

_ROW_MAJOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@gluon.jit
def stream_matrix(
    ring: Ring,
    seat: Seat,
    cursor: gl.tensor,
    live: gl.tensor,
    source: tma.tensor_descriptor,
    layer: gl.tensor,
    matrix: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Producer: copy this program's tiles of one layer's matrix."""
    slots = slot_count(matrix, seat.index)
    for first in range(0, slots, BATCH):
        for column in range(0, matrix.width, matrix.tile_width):
            for slot in range(first, gl.minimum(first + BATCH, slots)):
                row = seat.block(layer) * matrix.rows + slot_row(matrix, seat.index, slot)
                cursor, live = ring.fill(cursor, live, source, row, column)
    return cursor, live


@record
class RingTiles:
    """The consumer. Tiles come in the order of their use, so its place is only a cursor in the ring."""

    ring: Ring

    @gluon.jit
    def begin(self, batch: Batch, weights: gl.tensor) -> gl.tensor:
        return self.ring.consumer_cursor()

    @gluon.jit
    def accumulate(
        self,
        cursor: gl.tensor,
        batch: Batch,
        weights: gl.tensor,
        start: gl.tensor,
        inputs: gl.tensor,
        sums: gl.tensor,
        watch: Stopwatch,
    ) -> tuple[gl.tensor, gl.tensor]:
        warps: gl.constexpr = gl.num_warps()
        rows: gl.constexpr = batch.matrix.tile_rows
        width: gl.constexpr = batch.matrix.tile_width
        tile_layout: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [warps, 1], [1, 0])
        row_layout: gl.constexpr = gl.SliceLayout(1, result_layout(warps))
        inputs = gl.convert_layout(inputs, gl.SliceLayout(0, tile_layout))[None, :]  # every warp holds them all
        thread = gl.arange(0, BATCH, gl.SliceLayout(0, result_layout(warps)))[None, :]
        for slot in range(batch.size):
            tile = self.ring.await_tile(cursor, rows, width, _ROW_MAJOR, watch)
            products = tile.load(tile_layout).to(gl.float32) * inputs
            # Summing across a thread's loads first gives it eight independent chains of additions.
            partial = gl.sum(products.reshape([rows, width // 256, 256]), 1)
            cursor = self.ring.release(cursor)
            row_sums = gl.convert_layout(gl.sum(partial, 1), row_layout, assert_trivial=True)
            sums = gl.where(thread == slot, sums + row_sums[:, None], sums)
        return sums, cursor

    @gluon.jit
    def attend_settled(
        self, program: Program, layer: gl.tensor, position: gl.tensor, oldest: gl.tensor, tag: gl.tensor
    ) -> gl.tensor:
        return settled.attend(self.ring, program, layer, position, oldest, tag)
