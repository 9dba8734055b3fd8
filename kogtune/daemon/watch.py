"""Whether some devices are free for a job, and whether they have stayed so."""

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
_USAGE_PERIOD_S = 0.25  # no process opens a GPU and leaves again sooner
_EMPTY_BYTES = 2 << 30  # the driver reserves some memory on a GPU with no process


@dataclass(frozen=True)
class Lease:
    """The devices that a job was given, and how they stood then. It passes to the job's processes."""

    folder: Path
    devices: tuple[Locator, ...]
    processes: int  # that the job may have on each
    last_busy_ns: tuple[int, ...]


class Watch:
    def __init__(self, folder: Path, devices: Sequence[Locator]) -> None:
        self._folder, self._devices = folder, tuple(devices)
        self.host = DeviceLocks(folder)
        self._locks = [DeviceLocks(folder, device.uuid) for device in devices]

    def lease(self, processes: int) -> Lease:
        """Take it before asking whether the devices are free, so that no request falls between the two."""
        return Lease(self._folder, self._devices, processes, self._last_busy_ns())

    def engine_at_work(self, lease: Lease) -> str | None:
        """Now, or at any time since the lease. This takes microseconds."""
        if self.host.shows(LockKind.BUSY):
            return "an engine is loading"
        if any(locks.shows(LockKind.BUSY) for locks in self._locks):
            return "an engine is serving a request"
        return "an engine was at work" if self._last_busy_ns() != lease.last_busy_ns else None

    def engine_unsettled(self, quiet_s: float) -> str | None:
        for locks in self._locks:
            # abs: a clock that was set back mustn't stall the daemon
            if locks.engine_count() and abs(time.time_ns() - locks.last_busy_ns()) < quiet_s * 1e9:
                return f"an engine has had a request in the last {quiet_s:g} s"
        return None

    def engines(self) -> int:
        """The most on one device."""
        return max(locks.engine_count() for locks in self._locks)

    def stranger(self, usages: Sequence[Usage], own_processes: int) -> str | None:
        """What else bars a job, or spoils its timings. With no processes of our own, the GPU must be at rest."""
        for device, locks, usage in zip(self._devices, self._locks, usages, strict=True):
            if device.is_gpu and (reason := _stranger(usage, locks.engine_count(), own_processes)):
                cure = "; install ROCm's amdsmi package" if device.is_amd and usage == Usage() else ""
                return f"{device.address} {reason}{cure}"
        return None

    def _last_busy_ns(self) -> tuple[int, ...]:
        return tuple(locks.last_busy_ns() for locks in (self.host, *self._locks))


@contextmanager
def usage_reader(devices: Sequence[Locator]) -> Iterator[Callable[[], list[Usage]]]:
    """Keep it open only while it is needed: an open management library keeps the driver from being unloaded."""
    with ExitStack() as opened:
        readers = [opened.enter_context(watching_usage(device)) for device in devices]
        yield lambda: [read() for read in readers]


@contextmanager
def guarding(lease: Lease) -> Iterator[Callable[[], str | None]]:
    """A function that says what has disturbed the job, if anything has. It may be called hundreds of times a second."""
    watch = Watch(lease.folder, lease.devices)
    with usage_reader(lease.devices) as read:

        @lru_cache(maxsize=1)
        def stranger(_period: float) -> str | None:
            return watch.stranger(read(), lease.processes)

        yield lambda: watch.engine_at_work(lease) or stranger(time.monotonic() // _USAGE_PERIOD_S)


def _stranger(usage: Usage, engines: int, own_processes: int) -> str | None:
    if usage.mps:
        return "is under MPS, where a failed trial could take its other clients down"
    if usage.processes is None or usage.busy_percent is None or usage.used_bytes is None:
        return "doesn't tell whether it is in use"
    if usage.processes > engines + own_processes:
        return "is held by another process"
    if usage.throttled:
        return "is throttled"
    if own_processes:
        return None
    if usage.processes < engines or (not usage.processes and usage.used_bytes > _EMPTY_BYTES):
        return "has processes that are hidden from the daemon"
    return "is busy" if usage.busy_percent > _IDLE_PERCENT else None
