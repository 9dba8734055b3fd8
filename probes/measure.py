"""Runs the probes that apply to a device."""

from collections.abc import Callable
from typing import TypeVar

import torch

from kogtune.probes import cpu, gpu
from kogtune.probes.identity import Device, conditions
from kogtune.probes.results import Bandwidth, Measurements, Skipped

_REPEATS, _QUICK_REPEATS = 9, 3
_NO_LOCALITY = Skipped("kogtune has no locality probe yet")
NO_LINKS = Skipped("kogtune has no link probe yet")

Result = TypeVar("Result")


def measure(device: Device, quick: bool = False) -> Measurements:
    repeats = _QUICK_REPEATS if quick else _REPEATS
    probes = gpu if device.is_gpu else cpu
    return Measurements(
        bandwidth=measure_bandwidth(device, quick),
        sync=_attempt(probes.measure_sync, device, repeats),
        launch=_attempt(gpu.measure_launch, device, repeats) if device.is_gpu else Skipped("a CPU launches no kernels"),
        locality=_NO_LOCALITY,
        conditions=conditions(device),
    )


def measure_bandwidth(device: Device, quick: bool = False) -> Bandwidth | Skipped:
    probe = gpu.measure_bandwidth if device.is_gpu else cpu.measure_bandwidth
    return _attempt(probe, device, _QUICK_REPEATS if quick else _REPEATS)


def _attempt(probe: Callable[[Device, int], Result], device: Device, repeats: int) -> Result | Skipped:
    try:
        with torch.cuda.device(device.address if device.is_gpu else -1):
            return probe(device, repeats)
    except RuntimeError as error:  # out of memory, say: the other probes may still work
        return Skipped(f"failed: {str(error).splitlines()[0]}")
    finally:
        torch.cuda.empty_cache()
