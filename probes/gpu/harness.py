"""Compile, launch and time the probes' kernels on one GPU."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from kogtune.kernels.compiler import compile_for, compile_with_tma
from kogtune.kernels.dimensions import power_of_two_above
from kogtune.kernels.vendor import Machine
from kogtune.probes.identity import Device, free_bytes, watching
from kogtune.probes.readings import Conditions
from kogtune.probes.results import Figure, repeat_count

TIMEOUT_MS = 2000  # for any wait in a kernel
LINE_WORDS = 32  # a cache line
_GATE_CYCLES = 20_000_000, 200_000_000  # how long the GPU sleeps while work is queued: about 10 ms, then a longer retry

Work = Callable[[], object]


@dataclass(frozen=True)
class Kernel:
    """A probe's kernel and the arguments to compile it with."""

    function: triton.JITFunction
    signature: Mapping[str, Any]  # the types of the runtime arguments, then the values of the constexpr ones
    warps: int
    evict_first: bool = False  # give Hopper's TMA loads an evict-first cache hint

    def compile(self, target: GPUTarget) -> CompiledKernel:
        """Compile for `target`, which needs no GPU. The launch isn't cooperative, as some probes run concurrently."""
        options = Machine(str(target.arch)).compile_options | {"launch_cooperative_grid": False}
        if self.function.is_gluon():
            return compile_with_tma(target, self.function, self.signature, self.warps, self.evict_first, **options)
        return compile_for(target, self.function, self.signature, self.warps, **options)


class Gpu:
    """One GPU that is being probed, with its loaded kernels and helpers for allocating and timing."""

    def __init__(self, device: Device, quick: bool = False, conditions: Callable[[], Conditions] = Conditions) -> None:
        self.device, self.quick, self.conditions = device, quick, conditions
        self.address, self.units = device.address, device.hardware.units
        self.machine = Machine(device.hardware.architecture)
        self.repeats = repeat_count(quick)
        self._loaded: dict[object, CompiledKernel] = {}

    @property
    def power_of_two_units(self) -> int:
        """Return the number of SMs, rounded down to a power of two."""
        return power_of_two_above(self.units + 1) // 2

    @cached_property
    def side_stream(self) -> torch.Stream:
        return torch.Stream(self.address)

    def launcher(self, kernel: Kernel, ctas: int) -> Callable[..., None]:
        """Return a function that launches the kernel on `ctas` CTAs, given only its runtime arguments.

        The kernel is loaded now, because loading it later would wait for any kernel that is running.
        """
        key = kernel.function.__name__, *kernel.signature.values(), kernel.warps
        with torch.cuda.device(self.address):
            if key not in self._loaded:
                self._loaded[key] = kernel.compile(triton.runtime.driver.active.get_current_target())
            launch = self._loaded[key][ctas, 1, 1]
        constants = [value for value in kernel.signature.values() if not isinstance(value, str)]
        return lambda *arguments: launch(*arguments, *constants)

    def preload(self, kernels: Iterable[Kernel]) -> None:
        """Compile and load kernels in parallel, since compiling takes longer than measuring."""

        def load(kernel: Kernel) -> None:
            with suppress(Exception):  # the probe that needs the kernel gets the error again, and reports it
                self.launcher(kernel, 1)

        first, *rest = kernels
        load(first)  # Triton sets up its driver on first use, with no lock
        with ThreadPoolExecutor() as threads:
            threads.map(load, rest)

    def zeros(self, words: int) -> torch.Tensor:
        return torch.zeros(words, dtype=torch.int32, device=self.address)

    def affordable_bytes(self, wanted: int) -> int:
        """Return `wanted`, capped at the largest power of two that leaves half of the free memory."""
        return min(wanted, power_of_two_above(free_bytes(self.device) // 2 + 1) // 2)

    def time_us(self, work: Work, gated: bool = False) -> list[float]:
        """Return the GPU time of each repeat of `work`.

        If `gated`, each repeat is queued in full behind a sleeping kernel, so the host's launch overhead isn't counted.
        """
        work()  # also keeps the GPU busy while the first repeat is queued
        if not gated:
            return intervals_us([record_event(), *(record_event(work) for _ in range(self.repeats))])
        return [_gated_us(work) for _ in range(self.repeats)]

    def figure(self, repeats: Iterable[float]) -> Figure:
        return Figure.of(repeats, self.conditions())


@contextmanager
def probing(device: Device, quick: bool) -> Iterator[Gpu]:
    with watching(device) as conditions:
        yield Gpu(device, quick, conditions)


def record_event(after: Work = tuple) -> torch.Event:
    """Call `after`, then record a timing event on the current stream."""
    after()
    event = torch.Event("cuda", enable_timing=True)
    event.record()
    return event


def intervals_us(events: list[torch.Event]) -> list[float]:
    """Wait for the last event, and return the time between each event and the next."""
    events[-1].synchronize()  # not the whole device: a kernel on another stream may run until we stop it
    return [start.elapsed_time(end) * 1e3 for start, end in pairwise(events)]


def _gated_us(work: Work) -> float:
    for cycles in _GATE_CYCLES:
        events = [record_event(partial(torch.cuda._sleep, cycles)), record_event(work)]
        if not events[0].query():
            return intervals_us(events)[0]
    raise RuntimeError("the host was too slow to queue the launches ahead of the GPU")
