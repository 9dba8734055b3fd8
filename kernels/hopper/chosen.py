"""Passes each layer's chosen experts from the consumers to the producer, through shared memory.

One table is enough. The consumers can't reach the next router before the producer has streamed their last tile, and
whatever it reads from the table after that leads to no tile.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from kogtune.kernels.compiler import record
from kogtune.kernels.releases import thread_barrier


@record
class ExpertChannel:
    memory: gl.shared_memory_descriptor  # holds `Routing.places`
    sent: gl.shared_memory_descriptor

    @gluon.jit
    def send(self, places: gl.tensor) -> None:
        self.memory.store(places)
        thread_barrier()
        mbarrier.arrive(self.sent)

    @gluon.jit
    def await_round(self, number: gl.tensor) -> None:
        mbarrier.wait(self.sent, number & 1)

    @gluon.jit
    def read(self) -> tuple[gl.tensor, gl.tensor]:
        """Return the places, and the id of each expert. The producer calls this."""
        layout: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 1, 32], [1, 1, 1], [2, 1, 0])
        expert = gl.arange(0, self.memory.shape[2], gl.SliceLayout(0, gl.SliceLayout(1, layout)))
        return self.memory.load(layout), expert[None, None, :]


@gluon.jit
def allocate_expert_channel(plan: gl.constexpr) -> ExpertChannel:
    """Allocate the channel. The compiler drops it from the kernel of a model that has no experts."""
    sent = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    if plan.dims.experts is not None:
        mbarrier.init(sent, count=1)
    in_order: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0])
    return ExpertChannel(gl.allocate_shared_memory(gl.int32, [1, 1, plan.padded_experts], in_order), sent)
