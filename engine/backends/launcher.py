"""Launches a monokernel on GPUs. interpreter.py has the same interface for a CPU."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import permutations
from typing import Any, ClassVar

import torch
from torch import Tensor

from kogtune.engine.errors import KogtuneError
from kogtune.kernels.common.build import Build
from kogtune.probes.chiplets import Chiplets
from kogtune.probes.gpu import clock, locality
from kogtune.probes.gpu.harness import Gpu
from kogtune.probes.identity import Device, has_watchdog
from kogtune.probes.results import Skipped, attempt

# The driver ends a kernel on a display's GPU after about 7 s. A step of any model that fits takes under 0.1 s.
_STEPS_UNDER_A_WATCHDOG = 32


class Launcher(ABC):
    """Runs one launch for each rank, all at once. A failure raises RuntimeError."""

    default_timeout_ms: ClassVar[int]
    max_steps = sys.maxsize  # in one launch

    @abstractmethod
    def place(self, tensor: Tensor, device: torch.device) -> Tensor:
        """Return the tensor, or a copy of it, in memory that the device's kernel can reach."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | None) -> Tensor:
        """Allocate memory for the kernel. With no device, it is host memory that both sides can use during a launch."""

    @abstractmethod
    def map_pages(self, pages: Tensor) -> Chiplets | Skipped:
        """Find the chiplet that each page is nearest to. `pages` must be page-aligned and zeroed."""

    def clock_step_ns(self) -> int:
        """Return the resolution of the timer that the kernel reads."""
        return 1

    @abstractmethod
    def prepare(self, build: Build) -> None:
        """Do the one-time work of a build's first launch."""

    @abstractmethod
    def start(self, build: Build, arguments: Sequence[tuple[Any, ...]], timeout_ms: int) -> None:
        """Start the launches, and return without waiting. `arguments` has one tuple for each rank."""

    @abstractmethod
    def has_ended(self) -> bool: ...

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def interrupt(self) -> None:
        """End a cancelled launch now, if its current step could take long."""


class GpuLauncher(Launcher):
    default_timeout_ms = 2000

    def __init__(self, devices: Sequence[Device]) -> None:
        self._addresses = [device.address for device in devices]
        self._gpus = {device.address: Gpu(device) for device in devices}
        self._side_streams = [_new_stream(address) for address in self._addresses] if len(devices) > 1 else []
        self._kernels: dict[Build, list[Any]] = {}
        self._ends: list[torch.cuda.Event] = []
        if any(map(has_watchdog, devices)):
            self.max_steps = _STEPS_UNDER_A_WATCHDOG
        for source, target in permutations(self._gpus, 2):
            # A copy makes torch enable peer access. Check it, since NCCL hangs where peer access is broken.
            if torch.ones(1, device=source).to(target).item() != 1:
                raise KogtuneError(f"a copy from {source} to {target} arrived damaged; check the host's IOMMU and ACS")

    def place(self, tensor: Tensor, device: torch.device) -> Tensor:
        return tensor.to(device)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | None) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device or "cpu", pin_memory=device is None)

    def map_pages(self, pages: Tensor) -> Chiplets | Skipped:
        return attempt(locality.map_pages, self._gpus[str(pages.device)], pages)

    def clock_step_ns(self) -> int:
        return max(map(clock.step_ns, self._gpus.values()))

    def prepare(self, build: Build) -> None:
        """Compile and load the kernel on every GPU.

        Loading may wait for running kernels, so it would deadlock if some ranks had already started.
        """
        loaded = {}
        for address in self._gpus:
            with torch.cuda.device(address):
                loaded[address] = build.compile()[build.plan.grid_size, 1, 1]
        self._kernels[build] = [loaded[address] for address in self._addresses]

    def start(self, build: Build, arguments: Sequence[tuple[Any, ...]], timeout_ms: int) -> None:
        streams = self._streams_when_all_are_ready()
        try:
            for kernel, stream, rank_arguments in zip(self._kernels[build], streams, arguments, strict=True):
                with torch.cuda.device(stream.device):
                    kernel(*rank_arguments, build, stream=stream.cuda_stream)
        finally:
            # Record only after all launches: streams share hardware queues, so an event could block a peer's launch.
            self._ends = [stream.record_event() for stream in streams]

    def has_ended(self) -> bool:
        return all(end.query() for end in self._ends)  # type: ignore[no-untyped-call]

    def wait(self) -> None:
        for end in self._ends:
            end.synchronize()

    def interrupt(self) -> None:
        """Do nothing, since a step on a GPU takes only milliseconds."""

    def _streams_when_all_are_ready(self) -> list[torch.cuda.Stream]:
        """Return a stream for each rank that waits for the earlier work of every GPU.

        Otherwise a rank could write to a peer buffer that is yet to be cleared, or time out during another's prefill.
        """
        current = [torch.cuda.current_stream(address) for address in self._gpus]
        for stream in self._side_streams:
            for earlier in current:
                stream.wait_stream(earlier)
        return self._side_streams or current


def _new_stream(address: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(address)  # type: ignore[no-untyped-call]
