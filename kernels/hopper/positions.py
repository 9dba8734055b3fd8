"""Passes each step's positions from the consumers to the producer, through shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from kogtune.kernels.common.cta import CTA, has_row
from kogtune.kernels.compiler import record


@record
class PositionChannel:
    """Holds one step's position for each batch row, or -1 for an idle row. A step with no live row ends the launch."""

    positions: gl.shared_memory_descriptor
    sent: gl.shared_memory_descriptor
    taken: gl.shared_memory_descriptor

    @gluon.jit
    def send(self, cta: CTA) -> None:
        row = self.rows()
        mbarrier.wait(self.taken, (cta.step.number & 1) ^ 1)
        self.positions.store(gl.where(has_row(cta.step.live, row), cta.position(row), -1))
        gl.thread_barrier()  # this also puts every warp's fence in the grid argmax before the producer's copies
        mbarrier.arrive(self.sent)

    @gluon.jit
    def receive(self, step: gl.tensor) -> gl.tensor:
        mbarrier.wait(self.sent, step & 1)
        positions = self.positions.load(self.rows().type.layout)
        gl.thread_barrier()
        mbarrier.arrive(self.taken)
        return positions

    @gluon.jit
    def rows(self) -> gl.tensor:
        return gl.arange(0, self.positions.shape[0], gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def allocate_channel(batch_rows: gl.constexpr) -> PositionChannel:
    sent = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    taken = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(sent, count=1)
    mbarrier.init(taken, count=1)
    positions = gl.allocate_shared_memory(gl.int32, [batch_rows], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return PositionChannel(positions, sent, taken)
