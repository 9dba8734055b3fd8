"""What every phase is handed, and the three parts of it that each kernel writes in its own way."""

from typing import Any, Protocol, runtime_checkable

import triton
import triton.language as tl

from kogtune.kernels.common.stopwatch import Stopwatch
from kogtune.kernels.common.sync.cta_index import CTAIndex
from kogtune.kernels.common.sync.routes import Routes
from kogtune.kernels.compiler import record


@runtime_checkable
class Tiles(Protocol):
    """How weights get from memory to the multipliers. `place` is the kernel's own account of where it has got to.

    If the plan has `streamed_splits`, there is also `attend_settled`, as in hopper/settled.py.
    """

    def begin(self, group: Any, weights: tl.tensor) -> Any:
        """The place at which a batch starts. This comes before the wait for its inputs."""

    def accumulate(
        self,
        state: Any,
        group: Any,
        weights: tl.tensor,
        start: tl.tensor,
        inputs: tl.tensor,
        sums: tl.tensor,
        stopwatch: Stopwatch,
    ) -> tuple[tl.tensor, Any]:
        """Add the product of `inputs` and one tile of each slot, from column `start`, to `sums`."""


@runtime_checkable
class Exchange(Protocol):
    """How words travel between programs. Offsets are into the workspace, and are read in aligned groups of four."""

    routes: Routes
    config: tl.constexpr  # has `protocol`

    def publish(self, offsets: tl.tensor, words: tl.tensor, tag: tl.tensor, mask: tl.tensor) -> None: ...

    def end_phase(self) -> None:
        """Every program calls this between publishing and reading."""

    def start_read(self, offsets: tl.tensor, tag: tl.tensor, mask: tl.tensor) -> tl.tensor:
        """Start reading. Words outside `mask` read as a zero that has already arrived."""

    def finish_read(self, offsets: tl.tensor, seen: tl.tensor, tag: tl.tensor) -> tl.tensor:
        """Finish reading. Once the launch is aborted this soon returns, with whatever was there."""

    def receive(self, offsets: tl.tensor, tag: tl.tensor, mask: tl.tensor) -> tl.tensor:
        """Peek, then settle."""

    def receive_from_peers(
        self, addresses: tl.tensor, tag: tl.tensor, mask: tl.tensor, outside: tl.constexpr
    ) -> tl.tensor:
        """Wait for single words of an inbox, whatever the protocol. With `outside`, other GPUs may write them."""

    def fence(self) -> None:
        """Order this program's plain loads and stores with its words. It follows a barrier or a reduction."""

    def aborted(self) -> tl.tensor:
        """Whether a wait has timed out. Threads may disagree until a reduction over all of them."""

    def host_flag(self, flag: tl.tensor, wanted: tl.tensor) -> tl.tensor:
        """Whether a word of host memory is set, with the same proviso."""


@runtime_checkable
class Layouts(Protocol):
    """Makes tensors of indices. Gluon must be told which thread holds each element, and Triton can't be."""

    threads: tl.constexpr

    def columns(self, width: tl.constexpr) -> tl.tensor:
        """`[width]`, for a product's inputs."""

    def begin_sum(self, columns: tl.tensor) -> Any:
        """Start adding up such a tensor."""

    def end_sum(self, begun: Any) -> tl.tensor:
        """Its sum. Put a product between the two, so that warps can meet at its barriers."""

    def results(self, rows: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
        """`[rows, 1]` and `[1, BATCH]`, for its outputs."""

    def from_neighbour(self, results: tl.tensor) -> tl.tensor:
        """Each even slot gets the result of the odd slot after it."""

    def lanes(self, count: tl.constexpr) -> tl.tensor:
        """`[count, 1, 1]`: an axis in front of the results."""

    def for_each_lane(self, results: tl.tensor) -> tl.tensor:
        """The same values, ready to broadcast along that axis."""

    def sum_lanes(self, values: tl.tensor) -> tl.tensor:
        """Back to results."""

    def grid(
        self, rows: tl.constexpr, layers: tl.constexpr, width: tl.constexpr, run: tl.constexpr
    ) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
        """Three axes, ready to broadcast. A thread holds every layer of `run` neighbours along the width."""

    def regrid(self, values: tl.tensor, run: tl.constexpr) -> tl.tensor:
        """The same values, held as a grid with another `run` is."""


@record
class CTA:
    model: tl.tuple
    cache: tl.tuple
    request: tl.tuple
    peers: tl.tuple
    index: CTAIndex
    tiles: Tiles
    exchange: Exchange
    layouts: Layouts
    stopwatch: Stopwatch
    plan: tl.constexpr
    peer_buffer: tl.constexpr
    config: tl.constexpr  # has `keys_per_thread`, `split_positions` and `collective`; with a ring, `stream_positions`

    @triton.jit
    def lane(self) -> tl.tensor:
        """Among the lanes of all shards."""
        if self.plan.sharding.ranks > 1:
            return self.peers.first_lane + self.index.local_lane
        else:
            return self.index.local_lane

    @triton.jit
    def is_leader(self) -> tl.tensor:
        """One program of all the lanes' speaks with the host."""
        return (self.index.in_lane == 0) & (self.lane() == 0)
