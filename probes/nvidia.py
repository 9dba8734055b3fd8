"""Readings of an NVIDIA GPU, through NVML. `card` is torch's record of its properties."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import pynvml

from kogtune.probes.readings import Conditions, Setup

_SLOWDOWN_EVENTS = 0xE8  # thermal, power-brake and hardware slowdowns; the lower bits include mere idleness

Value = TypeVar("Value")


def setup(card: Any) -> Setup:
    with _handle(card) as handle:
        return Setup(
            driver=_ask(lambda _: pynvml.nvmlSystemGetDriverVersion(), handle),
            partition="mig" if _ask(pynvml.nvmlDeviceIsMigDeviceHandle, handle) or "MIG" in card.name else None,
            memory_bus_bits=_ask(pynvml.nvmlDeviceGetMemoryBusWidth, handle),
            memory_clock_mhz=_ask(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_MEM),
        )


def conditions(card: Any) -> Conditions:
    with _handle(card) as handle:
        events = _ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
        processes = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
        return Conditions(
            sm_clock_mhz=_ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
            memory_clock_mhz=_ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_MEM),
            temperature_c=_ask(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
            throttled=None if events is None else bool(events & _SLOWDOWN_EVENTS),
            processes=None if processes is None else len(processes),
        )


@contextmanager
def _handle(card: Any) -> Iterator[Any]:
    """NVML's handle, or None. Joined by UUID, as NVML ignores CUDA_VISIBLE_DEVICES."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield None
        return
    try:
        find = pynvml.nvmlDeviceGetHandleByUUID
        yield _ask(find, f"GPU-{card.uuid}") or _ask(find, f"MIG-{card.uuid}")
    finally:
        pynvml.nvmlShutdown()


def _ask(question: Callable[..., Value], subject: object, *arguments: object) -> Value | None:
    """Any NVML call may be unsupported, above all in a virtual machine."""
    try:
        return None if subject is None else question(subject, *arguments)
    except pynvml.NVMLError:
        return None
