"""How a traced kernel notes the time. One thread of a program writes, and never waits for the write."""

import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.kernels.compiler import record

# A phase's entry in the trace, in nanoseconds: when it began, and how long it waited for tiles and for other programs.
BEGAN, MEMORY, PEERS, ENTRY_FIELDS = (tl.constexpr(field) for field in range(4))


@record
class Stopwatch:
    """Unless it is `on`, it compiles to nothing."""

    entry: tl.tensor  # of the phase under way
    on: tl.constexpr
    machine: tl.constexpr

    @triton.jit
    def now(self) -> tl.tensor:
        if self.on:
            return vendor.now_ns(self.machine)
        else:
            return tl.cast(0, tl.int64)

    @triton.jit
    def add(self, field: tl.constexpr, since: tl.tensor) -> None:
        if self.on:
            tl.atomic_add(self.entry + field, self.now() - since, sem="relaxed", scope="gpu")
