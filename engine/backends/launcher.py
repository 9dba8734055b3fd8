"""Where a monokernel runs: on GPUs, or (in interpreting.py) in processes that stand for its programs."""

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

# The driver ends a kernel on a display's GPU after about 7 s. A step that fills such a card takes under 0.1 s.
_STEPS_UNDER_A_WATCHDOG = 32


class Launcher(ABC):
    """Runs a launch for each shard, side by side, for one request at a time. A failure raises RuntimeError."""

    default_timeout_ms: ClassVar[int]
    max_steps = sys.maxsize  # in one launch

    @abstractmethod
    def place(self, tensor: Tensor, device: torch.device) -> Tensor:
        """The tensor, or a copy, where that device's kernel can reach it."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | None) -> Tensor:
        """Memory for the kernel. With no device it is the host's, which can use it while the kernel runs."""

    @abstractmethod
    def map_pages(self, pages: Tensor) -> Chiplets | Skipped:
        """Which chiplet each page of some aligned zeros is near."""

    def clock_step_ns(self) -> int:
        """Return the resolution of the timer that the kernel reads."""
        return 1

    @abstractmethod
    def prepare(self, build: Build) -> None:
        """Do whatever is slow about a build's first launch."""

    @abstractmethod
    def start(self, build: Build, arguments: Sequence[tuple[Any, ...]], timeout_ms: int) -> None:
        """`arguments` has each shard's."""

    @abstractmethod
    def has_ended(self) -> bool: ...

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def interrupt(self) -> None:
        """Spare the user the wait for a cancelled step to end, if that is long."""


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
            # A copy is what makes torch enable peer access. Where that is advertised and broken, NCCL would hang.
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
        """Loading a kernel may wait for those that are running, so it can't be left until some lanes have started."""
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
            # Streams share a few hardware queues, where an event could hold up a launch that its kernel waits for.
            self._ends = [stream.record_event() for stream in streams]

    def has_ended(self) -> bool:
        return all(end.query() for end in self._ends)  # type: ignore[no-untyped-call]

    def wait(self) -> None:
        for end in self._ends:
            end.synchronize()

    def interrupt(self) -> None:
        """A step takes milliseconds."""

    def _streams_when_all_are_ready(self) -> list[torch.cuda.Stream]:
        """No lane may write to an inbox that is yet to be cleared, or time out on another's prefill."""
        current = [torch.cuda.current_stream(address) for address in self._gpus]
        for stream in self._side_streams:
            for earlier in current:
                stream.wait_stream(earlier)
        return self._side_streams or current


def _new_stream(address: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(address)  # type: ignore[no-untyped-call]
