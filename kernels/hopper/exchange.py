"""How programs hand each other activations.

A word is 24 bits of payload (the top of an fp32) over an 8-bit tag that numbers the round. Under the
`tagged` protocol a reader polls the words themselves. Under `counter`, all programs meet at a grid
barrier between phases, and then read once.

A buffer may be rewritten only once each of its readers has published something that the writer has
since heard. The order of a layer's phases gives that, as long as a program with no rows in a phase
skips the read. Tag 0 is the cleared workspace, and a buffer written once in a launch must be written
in every layer after, or an old tag could come round again.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kogtune.kernels.compiler import record
from kogtune.kernels.hopper import ptx

TAG_BITS = gl.constexpr(8)


@gluon.jit
def next_tag(tag: gl.tensor) -> gl.tensor:
    return gl.where(tag == 255, 1, tag + 1)


@gluon.jit
def to_words(values: gl.tensor) -> gl.tensor:
    return values.to(gl.int32, bitcast=True) & -256


@gluon.jit
def to_values(words: gl.tensor) -> gl.tensor:
    return (words & -256).to(gl.float32, bitcast=True)


@record
class Exchange:
    workspace: gl.tensor
    abort: gl.tensor
    counter: gl.tensor
    timeout_ms: gl.tensor
    config: gl.constexpr  # has `programs`, `protocol` and `backoff_ns`

    @gluon.jit
    def publish(self, offsets: gl.tensor, words: gl.tensor, tag: gl.tensor, mask: gl.tensor) -> None:
        gl.store(self.workspace + offsets, words | tag, mask=mask, cache_modifier=".cg")

    @gluon.jit
    def end_phase(self) -> None:
        """Every program calls this between publishing and reading."""
        if self.config.protocol == "counter":
            # The increments sum to 2**31, so the top bit flips when the last program arrives.
            increment = gl.where(gl.program_id(0) == 0, 2**31 + 1 - self.config.programs, 1)
            gl.thread_barrier()  # thread 0 releases the whole program's stores...
            ptx.arrive_and_await_flip(self.counter, increment, self.abort, self.timeout_ms, self.config.backoff_ns)
            gl.thread_barrier()  # ...and acquires for the whole program

    @gluon.jit
    def peek(self, offsets: gl.tensor, tag: gl.tensor, mask: gl.tensor) -> gl.tensor:
        """Start reading. Words outside `mask` read as a zero that has already arrived."""
        return ptx.load_words(self.workspace + offsets, mask, tag)

    @gluon.jit
    def settle(self, offsets: gl.tensor, peeked: gl.tensor, tag: gl.tensor) -> gl.tensor:
        """Finish reading. Once the launch is aborted this returns at once, with whatever was there."""
        if self.config.protocol == "tagged":
            addresses = self.workspace + offsets
            peeked = ptx.await_tag(addresses, peeked, tag, self.abort, self.timeout_ms, self.config.backoff_ns)
        return peeked

    @gluon.jit
    def receive(self, offsets: gl.tensor, tag: gl.tensor, mask: gl.tensor) -> gl.tensor:
        return self.settle(offsets, self.peek(offsets, tag, mask), tag)
