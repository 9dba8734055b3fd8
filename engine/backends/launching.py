"""Where a monokernel runs: on a GPU, or (in interpreting.py) in processes that stand for its programs."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import torch
from torch import Tensor

from kogtune.kernels.common.build import Build
from kogtune.probes.chiplets import Chiplets
from kogtune.probes.gpu import locality
from kogtune.probes.gpu.harness import Gpu
from kogtune.probes.identity import Device
from kogtune.probes.results import Skipped, attempt


class Launcher(ABC):
    """Runs one launch at a time. A launch that fails, or can't start, raises RuntimeError."""

    default_timeout_ms: ClassVar[int]

    @abstractmethod
    def place(self, tensor: Tensor) -> Tensor:
        """The tensor, or a copy, where the kernel can reach it."""

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, watched: bool = False) -> Tensor:
        """Memory for the kernel. If `watched`, the host can use it while the kernel runs."""

    @abstractmethod
    def map_pages(self, pages: Tensor) -> Chiplets | Skipped:
        """Which chiplet each page of some aligned zeros is near."""

    @abstractmethod
    def prepare(self, build: Build) -> None:
        """Do whatever is slow about a build's first launch."""

    @abstractmethod
    def start(self, build: Build, arguments: tuple[Any, ...]) -> None: ...

    @abstractmethod
    def has_ended(self) -> bool: ...

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def interrupt(self) -> None:
        """Spare the user the wait for a cancelled step to end, if that is long."""


class GpuLauncher(Launcher):
    default_timeout_ms = 2000

    def __init__(self, device: Device) -> None:
        self._device, self._gpu = device.address, Gpu(device)
        self._kernels: dict[Build, Any] = {}
        self._ended = torch.cuda.current_stream(self._device).record_event()

    def place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, watched: bool = False) -> Tensor:
        return torch.empty(shape, dtype=dtype, device="cpu" if watched else self._device, pin_memory=watched)

    def map_pages(self, pages: Tensor) -> Chiplets | Skipped:
        return attempt(locality.map_pages, self._gpu, pages)

    def prepare(self, build: Build) -> None:
        with torch.cuda.device(self._device):
            self._kernels[build] = build.compile()[build.plan.programs, 1, 1]

    def start(self, build: Build, arguments: tuple[Any, ...]) -> None:
        with torch.cuda.device(self._device):
            self._kernels[build](*arguments, build)
            self._ended = torch.cuda.current_stream().record_event()

    def has_ended(self) -> bool:
        return bool(self._ended.query())

    def wait(self) -> None:
        self._ended.synchronize()

    def interrupt(self) -> None:
        """A step takes milliseconds."""
