"""Passes each step's positions from the consumers to the producer, through shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.step_state import has_row
from kogtune.kernels.compiler import record
from kogtune.kernels.releases import reinterpret, thread_barrier

_IN_ORDER = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@record
class Positions:
    """One step's position for each batch row, or -1 for an idle row.

    They are read one at a time, so that the compiler knows that a warp's threads agree, and keeps the producer in
    uniform registers.
    """

    memory: gl.shared_memory_descriptor

    @gluon.jit
    def of(self, row: gl.tensor) -> gl.tensor:
        words = reinterpret(self.memory, gl.int32, [self.memory.shape[0], 1], _IN_ORDER).index(row)
        return gl.max(words.load(_by_thread(gl.num_warps())), 0)


@record
class PositionChannel:
    """Holds the positions of two steps, which take turns. A step with no live row ends the launch."""

    memory: gl.shared_memory_descriptor
    sent: gl.shared_memory_descriptor
    taken: gl.shared_memory_descriptor  # the producer has begun a step, and so has no use for the one before

    @gluon.jit
    def send(self, cta: CTA) -> None:
        """Send the positions of the step that the consumers begin."""
        row, turn = gl.arange(0, self.memory.shape[1], _by_thread(gl.num_warps())), cta.step.number & 1
        mbarrier.wait(self.taken, turn ^ 1)
        self.memory.index(turn).store(gl.where(has_row(cta.step.live, row), cta.position(row), -1))
        thread_barrier()  # this also puts every warp's fence in the grid argmax before the producer's copies
        mbarrier.arrive(self.sent)

    @gluon.jit
    def await_step(self, step: gl.tensor) -> gl.tensor:
        """Wait for a step's positions, and return whether any row is live. The producer calls this."""
        mbarrier.wait(self.sent, step & 1)
        mbarrier.arrive(self.taken)
        latest = -1
        for row in gl.static_range(gl.constexpr(self.memory.shape[1])):
            latest = gl.maximum(latest, self.positions(step).of(row))
        return latest >= 0

    @gluon.jit
    def positions(self, step: gl.tensor) -> Positions:
        return Positions(self.memory.index(step & 1))


@gluon.jit
def allocate_channel(batch_rows: gl.constexpr) -> PositionChannel:
    sent = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    taken = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(sent, count=1)
    mbarrier.init(taken, count=1)
    return PositionChannel(gl.allocate_shared_memory(gl.int32, [2, batch_rows], _IN_ORDER), sent, taken)


@gluon.constexpr_function
def _by_thread(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])
