"""Decides where a search's trials run on this host. cluster.py does the same for a Ray cluster."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial

from kogtune.bench.workload import Workload
from kogtune.engine.backends.monokernel import gpu_builder
from kogtune.engine.loader.target import Options, Target, resolve
from kogtune.probes.identity import Device, host_devices, identify, locator
from kogtune.probes.usage import watching_usage
from kogtune.tuner.executor import LocalExecutor
from kogtune.tuner.pool import Site
from kogtune.tuner.trial import TrialRunner

MakeRunner = Callable[[Options, Workload], TrialRunner]

_MAX_COMPILES = 12  # kept small, because all these configs are proposed before any of their results are known


@dataclass(frozen=True)
class Work:
    """What any site needs to run a search's trials."""

    options: Options
    workload: Workload
    timeout_s: float
    make_runner: MakeRunner = TrialRunner

    def on(self, device: Device) -> "Work":
        return replace(self, options=replace(self.options, device=device.address))

    def executor(self, target: Target | None = None, sharers: int = 1) -> LocalExecutor:
        """Return an executor on this host, whose cores `sharers` executors divide for compiling."""
        target = target or resolve(self.options, check_memory=False)
        build_for = gpu_builder(target.backend, target.placement)
        return LocalExecutor(
            make_runner=partial(self.make_runner, self.options, self.workload),
            build_for=build_for,
            context=self.workload.context,
            timeout_s=self.timeout_s,
            batch_size=batch_size(target, identify("cpu").hardware.units, sharers),
            precompile=[asdict(target.backend.default_config(target.placement))],
        )


class Sites(ABC):
    @abstractmethod
    def for_search(self, work: Work, target: Target) -> list[Site]:
        """Return at least one site that has the target's hardware and kernel version, or raise."""


@dataclass(frozen=True)
class ThisHost(Sites):
    """The target's own devices. If the caller named none, every idle GPU of the same kind joins them."""

    make_runner: MakeRunner = TrialRunner

    def for_search(self, work: Work, target: Target) -> list[Site]:
        work, own, options = replace(work, make_runner=self.make_runner), target.placement.device, work.options
        is_open = own.is_gpu and options.device is None and options.devices is None
        twins = [it for it in host_devices() if it != own and it.hardware == own.hardware] if is_open else []
        idle = list(filter(is_idle, twins))
        first = Site(own.address, target.placement.devices, work.executor(target, 1 + len(idle)))
        return [first, *(Site(it.address, (it,), work.on(it).executor(target, 1 + len(idle))) for it in idle)]


def batch_size(target: Target, cores: int, sharers: int) -> int:
    """Return how many configs a site compiles at once."""
    return max(min(cores // sharers, _MAX_COMPILES), 1) if gpu_builder(target.backend, target.placement) else 1


def is_idle(device: Device) -> bool:
    """Return whether a GPU is known to have no process. A CPU always counts as idle."""
    with watching_usage(locator(device)) as read:
        usage = read()
    return not device.is_gpu or (usage.processes == 0 and not usage.busy_percent and not usage.mps)
