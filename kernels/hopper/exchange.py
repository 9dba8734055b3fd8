"""Implements `Exchange` for the Hopper kernel: each thread spins on its own words."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kogtune.kernels import vendor
from kogtune.kernels.common.sync.routes import Routes
from kogtune.kernels.common.sync.words import TAG_MASK, counter_increment
from kogtune.kernels.compiler import record
from kogtune.kernels.hopper import ptx
from kogtune.kernels.releases import thread_barrier


@record
class HopperExchange:
    routes: Routes
    abort: gl.tensor
    counter: gl.tensor
    index: gl.tensor  # this CTA's index among those that share the counter
    timeout_ms: gl.tensor
    config: gl.constexpr  # has `programs`, `protocol` and `backoff_ns`

    @gluon.jit
    def publish(self, offsets: gl.tensor, words: gl.tensor, tag: gl.tensor, mask: gl.tensor) -> None:
        """Store the words in every copy. `editing_ptx` turns each `.cg` store into `st.relaxed.gpu`."""
        for copy in gl.static_range(gl.constexpr(self.routes.shape.copies)):
            gl.store(self.routes.in_copy(copy, offsets), words | tag, mask=mask, cache_modifier=".cg")

    @gluon.jit
    def publish_groups(self, offsets: gl.tensor, words: gl.tensor, tag: gl.tensor, mask: gl.tensor) -> None:
        for copy in gl.static_range(gl.constexpr(self.routes.shape.copies)):
            gl.store(self.routes.in_copy(copy, offsets, True), words | tag, mask=mask, cache_modifier=".cg")

    @gluon.jit
    def end_phase(self) -> None:
        if self.config.protocol == "counter":
            increment = counter_increment(self.index, gl.constexpr(self.config.programs))
            thread_barrier()  # thread 0 releases the whole CTA's stores...
            ptx.arrive_and_await_flip(self.counter, increment, self.abort, self.timeout_ms, self.config.backoff_ns)
            thread_barrier()  # ...and acquires for the whole CTA

    @gluon.jit
    def start_read(self, addresses: gl.tensor, tag: gl.tensor, mask: gl.tensor) -> gl.tensor:
        return ptx.load_words(addresses, mask, tag)

    @gluon.jit
    def finish_read(self, addresses: gl.tensor, seen: gl.tensor, tag: gl.tensor, tag_mask: gl.constexpr) -> gl.tensor:
        if self.config.protocol == "tagged":
            seen = ptx.await_tag(addresses, seen, tag, self.abort, self.timeout_ms, self.config.backoff_ns, tag_mask)
        return seen

    @gluon.jit
    def receive(self, offsets: gl.tensor, tag: gl.tensor, mask: gl.tensor) -> gl.tensor:
        addresses = self.routes.to_poll(offsets)
        return self.finish_read(addresses, self.start_read(addresses, tag, mask), tag, TAG_MASK)

    @gluon.jit
    def receive_words(
        self, addresses: gl.tensor, tag: gl.tensor, mask: gl.tensor, tag_mask: gl.constexpr, outside: gl.constexpr
    ) -> gl.tensor:
        machine: gl.constexpr = self.routes.shape.machine
        seen = vendor.poll(machine, addresses, mask, tag, outside)
        backoff_ns: gl.constexpr = self.config.backoff_ns
        return ptx.await_tag(addresses, seen, tag, self.abort, self.timeout_ms, backoff_ns, tag_mask, 1, outside)

    @gluon.jit
    def fence(self) -> None:
        ptx.fence()

    @gluon.jit
    def aborted(self) -> gl.tensor:
        return gl.load(self.abort, volatile=True) != 0

    @gluon.jit
    def host_flag(self, flag: gl.tensor, wanted: gl.tensor) -> gl.tensor:
        return gl.load(flag, mask=wanted, other=0, volatile=True) != 0
