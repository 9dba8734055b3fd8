"""Compiles, launches and times the probes' kernels on one GPU."""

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

from kogtune.kernels.compiler import compile_for, compile_for_hopper
from kogtune.kernels.dimensions import power_of_two_above
from kogtune.kernels.vendor import Machine
from kogtune.probes.identity import Device, free_bytes, watching
from kogtune.probes.readings import Conditions
from kogtune.probes.results import Figure, repeat_count

TIMEOUT_MS = 2000  # for any wait in a kernel
LINE_WORDS = 32  # a cache line
_GATE_CYCLES = 20_000_000, 200_000_000  # about 10 ms, and longer for a host that needs it

Work = Callable[[], object]


@dataclass(frozen=True)
class Kernel:
    function: triton.JITFunction
    signature: Mapping[str, Any]  # types, and then the values of its constants
    warps: int
    evict_first: bool = False  # for Hopper's bulk copies

    def compile(self, target: GPUTarget) -> CompiledKernel:
        """Needs no GPU. The launch isn't cooperative, as some of these run side by side."""
        options = Machine(str(target.arch)).compile_options | {"launch_cooperative_grid": False}
        if self.function.is_gluon():
            return compile_for_hopper(self.function, self.signature, self.warps, self.evict_first, **options)
        return compile_for(target, self.function, self.signature, self.warps, **options)


class Gpu:
    def __init__(self, device: Device, quick: bool = False, conditions: Callable[[], Conditions] = Conditions) -> None:
        self.device, self.quick, self.conditions = device, quick, conditions
        self.address, self.units = device.address, device.hardware.units
        self.machine = Machine(device.hardware.architecture)
        self.repeats = repeat_count(quick)
        self._loaded: dict[object, CompiledKernel] = {}

    @property
    def even_units(self) -> int:
        """The most SMs that are a power of two."""
        return power_of_two_above(self.units + 1) // 2

    @cached_property
    def side_stream(self) -> torch.Stream:
        return torch.Stream(self.address)

    def launcher(self, kernel: Kernel, programs: int) -> Callable[..., None]:
        """Loads the kernel now, since loading would wait for any that is running. Launches leave out its constants."""
        key = kernel.function.__name__, *kernel.signature.values(), kernel.warps
        with torch.cuda.device(self.address):
            if key not in self._loaded:
                self._loaded[key] = kernel.compile(triton.runtime.driver.active.get_current_target())
            launch = self._loaded[key][programs, 1, 1]
        constants = [value for value in kernel.signature.values() if not isinstance(value, str)]
        return lambda *arguments: launch(*arguments, *constants)

    def preload(self, kernels: Iterable[Kernel]) -> None:
        """Compiling takes longer than measuring, so do it side by side."""

        def load(kernel: Kernel) -> None:
            with suppress(Exception):  # the probe that needs the kernel meets the error again, and reports it
                self.launcher(kernel, 1)

        first, *rest = kernels
        load(first)  # Triton sets up its driver on first use, with no lock
        with ThreadPoolExecutor() as threads:
            threads.map(load, rest)

    def zeros(self, words: int) -> torch.Tensor:
        return torch.zeros(words, dtype=torch.int32, device=self.address)

    def affordable_bytes(self, wanted: int) -> int:
        """A power of two that leaves half of the free memory."""
        return min(wanted, power_of_two_above(free_bytes(self.device) // 2 + 1) // 2)

    def time_us(self, work: Work, gated: bool = False) -> list[float]:
        """If `gated`, each repeat is queued in full before it starts, so that the host's speed doesn't count."""
        work()  # also keeps the GPU busy while the first repeat is queued
        if not gated:
            return intervals_us([mark(), *(mark(work) for _ in range(self.repeats))])
        return [_gated_us(work) for _ in range(self.repeats)]

    def figure(self, repeats: Iterable[float]) -> Figure:
        return Figure.of(repeats, self.conditions())


@contextmanager
def probing(device: Device, quick: bool) -> Iterator[Gpu]:
    with watching(device) as conditions:
        yield Gpu(device, quick, conditions)


def mark(after: Work = tuple) -> torch.Event:
    after()
    event = torch.Event("cuda", enable_timing=True)
    event.record()
    return event


def intervals_us(marks: list[torch.Event]) -> list[float]:
    marks[-1].synchronize()  # not the whole device, where another stream may be waiting for us
    return [start.elapsed_time(end) * 1e3 for start, end in pairwise(marks)]


def _gated_us(work: Work) -> float:
    for cycles in _GATE_CYCLES:
        marks = [mark(partial(torch.cuda._sleep, cycles)), mark(work)]
        if not marks[0].query():
            return intervals_us(marks)[0]
    raise RuntimeError("the host was too slow to queue the launches ahead of the GPU")
