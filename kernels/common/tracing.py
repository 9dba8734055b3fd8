"""Adds two things to each phase of a traced build: an entry in the trace, and an exchange that times its waits."""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.interfaces import Exchange
from kogtune.kernels.common.stopwatch import BEGAN, ENTRY_FIELDS, PEERS, Stopwatch
from kogtune.kernels.common.sync.routes import Routes
from kogtune.kernels.compiler import record
from kogtune.kernels.dimensions import Dimensions


@triton.constexpr_function
def phases(dims: Dimensions) -> tuple[str, ...]:
    """Return the names of one step's phases, in order. `election` is the trace's name for the grid argmax.

    Every layer lists the phases of all the modules. The entries of those that it doesn't run stay zero. A traced step
    makes no drafts, so an MTP head has one pass.
    """
    layer = [phase.name for phase in dims.layer.phases]
    mtp = ("mtp input", *layer, "mtp head") if dims.mtp else ()
    return "embed", *layer * dims.model_layers, "head", "election", *mtp


@triton.constexpr_function
def _entry_of(name: str | None, dims: Dimensions) -> int:
    """Return the index of the first phase with this name, or the number of phases for None."""
    return phases(dims).index(name) if name else len(phases(dims))


@triton.jit
def in_phase(cta: CTA, name: tl.constexpr, layer: tl.tensor = 0) -> CTA:
    """Record the start of a phase, and return a CTA that charges its waits to that phase. Untraced, return `cta`."""
    cta = still_in_phase(cta, name, layer)
    if cta.stopwatch.on:
        tl.store(cta.stopwatch.entry + BEGAN, cta.stopwatch.now())
    return cta


@triton.jit
def still_in_phase(cta: CTA, name: tl.constexpr, layer: tl.tensor) -> CTA:
    """Like `in_phase`, for a phase that has begun already."""
    if cta.stopwatch.on:
        dims: tl.constexpr = cta.plan.dims
        entry = (tl.program_id(0) * cta.batch.steps + cta.step.number) * _entry_of(None, dims)
        entry += _entry_of(name, dims) + layer * len(dims.layer.phases)
        if dims.mtp:
            entry += tl.where(layer == dims.model_layers, _entry_of("mtp input", dims) + 1 - _entry_of("head", dims), 0)
        stopwatch = Stopwatch(cta.batch.trace + entry * ENTRY_FIELDS, True, cta.stopwatch.machine)
        exchange = _TimedExchange(cta.exchange, cta.exchange.routes, cta.config, stopwatch)
        return cta.replacing(exchange, stopwatch, cta.step)
    else:
        return cta


@record
class _TimedExchange:
    untimed: Exchange
    routes: Routes
    config: tl.constexpr
    stopwatch: Stopwatch

    @triton.jit
    def publish(self, offsets: tl.tensor, words: tl.tensor, tag: tl.tensor, mask: tl.tensor) -> None:
        self.untimed.publish(offsets, words, tag, mask)

    @triton.jit
    def publish_groups(self, offsets: tl.tensor, words: tl.tensor, tag: tl.tensor, mask: tl.tensor) -> None:
        self.untimed.publish_groups(offsets, words, tag, mask)

    @triton.jit
    def end_phase(self) -> None:
        if self.config.protocol == "counter":
            since = self.stopwatch.now()
            self.untimed.end_phase()
            self._waited(since)
        else:
            self.untimed.end_phase()

    @triton.jit
    def start_read(self, addresses: tl.tensor, tag: tl.tensor, mask: tl.tensor) -> tl.tensor:
        return self.untimed.start_read(addresses, tag, mask)

    @triton.jit
    def finish_read(self, addresses: tl.tensor, seen: tl.tensor, tag: tl.tensor, tag_mask: tl.constexpr) -> tl.tensor:
        since = self.stopwatch.now()
        words = self.untimed.finish_read(addresses, seen, tag, tag_mask)
        self._waited(since)
        return words

    @triton.jit
    def receive(self, offsets: tl.tensor, tag: tl.tensor, mask: tl.tensor) -> tl.tensor:
        since = self.stopwatch.now()
        words = self.untimed.receive(offsets, tag, mask)
        self._waited(since)
        return words

    @triton.jit
    def receive_words(
        self, addresses: tl.tensor, tag: tl.tensor, mask: tl.tensor, tag_mask: tl.constexpr, outside: tl.constexpr
    ) -> tl.tensor:
        since = self.stopwatch.now()
        words = self.untimed.receive_words(addresses, tag, mask, tag_mask, outside)
        self._waited(since)
        return words

    @triton.jit
    def fence(self) -> None:
        self.untimed.fence()

    @triton.jit
    def aborted(self) -> tl.tensor:
        return self.untimed.aborted()

    @triton.jit
    def host_flag(self, flag: tl.tensor, wanted: tl.tensor) -> tl.tensor:
        return self.untimed.host_flag(flag, wanted)

    @triton.jit
    def _waited(self, since: tl.tensor) -> None:
        tl.debug_barrier()  # the wait lasts until the last warp has its words
        self.stopwatch.add(PEERS, since)
