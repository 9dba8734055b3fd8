"""Records times for a traced kernel. One thread of each CTA writes them, and never waits for the write."""

import triton
import triton.language as tl

from kogtune.kernels import vendor
from kogtune.kernels.compiler import record

# A phase's entry in the trace, in nanoseconds: its start, its wait for tiles, and its wait for other CTAs.
BEGAN, MEMORY, PEERS, ENTRY_FIELDS = (tl.constexpr(field) for field in range(4))


@record
class Stopwatch:
    """Times the waits of one phase. It compiles to nothing unless it is `on`."""

    entry: tl.tensor  # the address of the current phase's entry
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
        """Add the time since `since` to a field of the phase's entry."""
        if self.on:
            tl.atomic_add(self.entry + field, self.now() - since, sem="relaxed", scope="gpu")
