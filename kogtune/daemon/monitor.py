"""Checks whether devices are idle enough to start a job, and whether they stay so while it runs."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from kogtune.engine.tuning.device_locks import DeviceLocks, LockKind
from kogtune.probes.readings import Locator, Usage
from kogtune.probes.usage import watching_usage

_IDLE_PERCENT = 2
_USAGE_PERIOD_S = 0.25  # no process opens a GPU and exits faster than this
_EMPTY_BYTES = 2 << 30  # the driver reserves some memory on a GPU with no process


@dataclass(frozen=True)
class Lease:
    """The devices that a job was given, and when engines last used them. It is passed to the job's processes."""

    folder: Path
    devices: tuple[Locator, ...]
    processes: int  # how many the job may have on each device
    last_busy_ns: tuple[int, ...]  # of the host's lock file, then of each device's


class DeviceMonitor:
    """Reads the engines' device locks for some devices. Each check returns a reason in words, or None."""

    def __init__(self, folder: Path, devices: Sequence[Locator]) -> None:
        self._folder, self._devices = folder, tuple(devices)
        self.host = DeviceLocks(folder)
        self._locks = [DeviceLocks(folder, device.uuid) for device in devices]

    def lease(self, processes: int) -> Lease:
        """Return a new lease. Take it before checking that the devices are idle, so that no request goes unseen."""
        return Lease(self._folder, self._devices, processes, self._last_busy_ns())

    def engine_activity(self, lease: Lease) -> str | None:
        """Report an engine that is busy now, or has been since `lease` was taken. This takes microseconds."""
        if self.host.shows(LockKind.BUSY):
            return "an engine is loading"
        if any(locks.shows(LockKind.BUSY) for locks in self._locks):
            return "an engine is serving a request"
        return "an engine became busy" if self._last_busy_ns() != lease.last_busy_ns else None

    def recent_request(self, quiet_s: float) -> str | None:
        """Report a loaded engine that has had a request in the last `quiet_s` seconds."""
        for locks in self._locks:
            # `abs` keeps a clock that was set back from stalling the daemon.
            if locks.engine_count() and abs(time.time_ns() - locks.last_busy_ns()) < quiet_s * 1e9:
                return f"an engine has had a request in the last {quiet_s:g} s"
        return None

    def engine_count(self) -> int:
        """Return the largest number of engines on any one of the devices."""
        return max(locks.engine_count() for locks in self._locks)

    def interference(self, usages: Sequence[Usage], own_processes: int) -> str | None:
        """Report anything but an engine that rules out a job on a GPU, or would skew its timings.

        `own_processes` is how many the job may have. Before a job starts it is 0, and the GPU must also be idle.
        """
        for device, locks, usage in zip(self._devices, self._locks, usages, strict=True):
            if device.is_gpu and (reason := interference(usage, locks.engine_count(), own_processes)):
                advice = "; install ROCm's amdsmi package" if device.is_amd and usage == Usage() else ""
                return f"{device.address} {reason}{advice}"
        return None

    def _last_busy_ns(self) -> tuple[int, ...]:
        return tuple(locks.last_busy_ns() for locks in (self.host, *self._locks))


@contextmanager
def usage_reader(devices: Sequence[Locator]) -> Iterator[Callable[[], list[Usage]]]:
    """Yield a function that reads each device's usage.

    Keep it open only while needed, because an open NVML or amdsmi keeps the driver from being unloaded.
    """
    with ExitStack() as opened:
        readers = [opened.enter_context(watching_usage(device)) for device in devices]
        yield lambda: [read() for read in readers]


@contextmanager
def preemption_check(lease: Lease) -> Iterator[Callable[[], str | None]]:
    """Yield a function that returns why the job must stop, or None. It may be called hundreds of times a second."""
    monitor = DeviceMonitor(lease.folder, lease.devices)
    with usage_reader(lease.devices) as read:

        @lru_cache(maxsize=1)
        def disturbance(_period: float) -> str | None:
            return monitor.interference(read(), lease.processes)

        yield lambda: monitor.engine_activity(lease) or disturbance(time.monotonic() // _USAGE_PERIOD_S)


def interference(usage: Usage, engines: int, own_processes: int) -> str | None:
    """Return what rules out a job on a GPU with this usage, as a phrase that follows its name."""
    if usage.mps:
        return "is under MPS, where a failed trial could take its other clients down"
    if usage.processes is None or usage.busy_percent is None or usage.used_bytes is None:
        return "doesn't report whether it is in use"
    if usage.processes > engines + own_processes:
        return "is held by another process"
    if usage.throttled:
        return "is throttled"
    if own_processes:
        return None
    if usage.processes < engines or (not usage.processes and usage.used_bytes > _EMPTY_BYTES):
        return "has processes that are hidden from the daemon"
    return "is busy" if usage.busy_percent > _IDLE_PERCENT else None
