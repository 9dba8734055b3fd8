"""Run the probes that apply to a device."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import TypeVar

import torch

from kogtune.probes import cpu
from kogtune.probes.gpu import bandwidth, barriers, exchange, latency, launch, load, locality
from kogtune.probes.gpu.harness import Gpu, Kernel, probing
from kogtune.probes.identity import Device, conditions
from kogtune.probes.results import Bandwidth, Locality, Measurements, Skipped, attempt, repeat_count

_GPUS_ONLY = Skipped("it applies only to a GPU")
_UNSUPPORTED = Skipped("it shares device code with the monokernels, which this GPU can't run")

Result = TypeVar("Result")


def measure(device: Device, quick: bool = False) -> Measurements:
    """Run every probe of one device. A probe that fails is recorded as `Skipped`, and the others still run."""
    if not device.is_gpu:
        sync = attempt(cpu.measure_sync, device, repeat_count(quick))
        rates = measure_bandwidth(device, quick)
        return Measurements(rates, sync, _GPUS_ONLY, _GPUS_ONLY, conditions(device), _GPUS_ONLY, _GPUS_ONLY)
    with probing(device, quick) as gpu:
        gpu.preload(kernels(gpu))

        def if_supported(probe: Callable[[Gpu], Result]) -> Result | Skipped:
            return _attempt(probe, gpu) if gpu.machine.is_supported else _UNSUPPORTED

        rates = _attempt(bandwidth.measure, gpu)  # first, as it also brings the clocks up
        structure = if_supported(locality.measure)
        chiplets = len(structure.groups) if isinstance(structure, Locality) else 0
        return Measurements(
            bandwidth=rates,
            locality=structure,
            latency=if_supported(latency.measure),
            sync=if_supported(barriers.measure),
            exchange=if_supported(partial(exchange.measure, chiplets=chiplets)),
            launch=_attempt(launch.measure, gpu),
            conditions=gpu.conditions(),
        )


def measure_bandwidth(device: Device, quick: bool = False) -> Bandwidth | Skipped:
    if not device.is_gpu:
        return attempt(cpu.measure_bandwidth, device, repeat_count(quick))
    with probing(device, quick) as gpu:
        return _attempt(bandwidth.measure, gpu)


def kernels(gpu: Gpu) -> Iterator[Kernel]:
    """Yield the kernels that `measure` always runs, so that they can be compiled in parallel beforehand."""
    yield from (launch.kernel(), *bandwidth.kernels(gpu))
    if gpu.machine.is_supported:
        yield from (probe.kernel(gpu) for probe in (locality, load, latency))
        yield from (*barriers.kernels(gpu), *exchange.kernels(gpu))


def _attempt(probe: Callable[[Gpu], Result], gpu: Gpu) -> Result | Skipped:
    def run() -> Result:
        with torch.cuda.device(gpu.address):
            return probe(gpu)

    result = attempt(run)
    with suppress(RuntimeError):  # after a fault on the GPU, every call raises
        torch.cuda.empty_cache()
    return result
