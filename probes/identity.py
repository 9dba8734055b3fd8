"""What a device is. Nothing here is timed, and nothing changes a setting."""

import json
import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from math import ceil
from pathlib import Path
from typing import Any, TypeVar

import psutil
import pynvml
import torch

_CGROUP = Path("/sys/fs/cgroup")
_SLOWDOWN_EVENTS = 0xE8  # thermal, power-brake and hardware slowdowns; the lower bits include mere idleness

Value = TypeVar("Value")


@dataclass(frozen=True)
class Hardware:
    """What decides a device's speed. Devices that agree on all of it share their tunings."""

    architecture: str  # "sm_90", "gfx942", "x86_64"
    units: int  # usable SMs, CUs or cores
    cpu_model: str | None = None
    l2_bytes: int | None = None
    memory_bus_bits: int | None = None
    memory_clock_mhz: int | None = None
    partition: str | None = None

    @property
    def key(self) -> str:
        return json.dumps({name: value for name, value in asdict(self).items() if value is not None})


@dataclass(frozen=True)
class Device:
    address: str  # as torch spells it: "cuda:0" or "cpu"
    name: str
    uuid: str
    driver: str | None
    hardware: Hardware

    @property
    def is_gpu(self) -> bool:
        return self.address != "cpu"

    @property
    def is_hopper(self) -> bool:
        return self.hardware.architecture == "sm_90"


@dataclass(frozen=True)
class Conditions:
    """A GPU's state at one moment. None means that the driver won't say."""

    sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    temperature_c: int | None = None
    throttled: bool | None = None
    processes: int | None = None  # ours included


def host_devices() -> list[Device]:
    """Every visible GPU, or the CPU if there is none."""
    return [identify(f"cuda:{index}") for index in range(torch.cuda.device_count())] or [identify("cpu")]


def identify(address: str) -> Device:
    return _identify_cpu() if address == "cpu" else _identify_gpu(address)


def conditions(device: Device) -> Conditions:
    if not device.is_gpu:
        return Conditions()
    with _nvml_handle(device.uuid) as handle:
        events = _ask(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
        processes = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
        return Conditions(
            sm_clock_mhz=_ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
            memory_clock_mhz=_ask(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_MEM),
            temperature_c=_ask(pynvml.nvmlDeviceGetTemperature, handle, pynvml.NVML_TEMPERATURE_GPU),
            throttled=None if events is None else bool(events & _SLOWDOWN_EVENTS),
            processes=None if processes is None else len(processes),
        )


def free_bytes(device: Device) -> int:
    """Memory that this process could still allocate."""
    if device.is_gpu:
        cached = torch.cuda.memory_reserved(device.address) - torch.cuda.memory_allocated(device.address)
        return torch.cuda.mem_get_info(device.address)[0] + cached
    available = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # no container, or its limit is "max"
        limit = int((_CGROUP / "memory.max").read_text())
        available = min(available, limit - psutil.Process().memory_info().rss)
    return available


def _identify_gpu(address: str) -> Device:
    cuda = torch.cuda.get_device_properties(address)
    uuid = str(cuda.uuid)
    with _nvml_handle(uuid) as handle:
        bus_bits = _ask(pynvml.nvmlDeviceGetMemoryBusWidth, handle)
        clock_mhz = _ask(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_MEM)
        hardware = Hardware(
            architecture=cuda.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{cuda.major}{cuda.minor}",
            units=cuda.multi_processor_count,
            l2_bytes=cuda.L2_cache_size,
            # CUDA knows these two as well, so a container without NVML finds the same tunings.
            memory_bus_bits=bus_bits or cuda.memory_bus_width,
            memory_clock_mhz=clock_mhz or cuda.memory_clock_rate // 1000,
            partition="mig" if _ask(pynvml.nvmlDeviceIsMigDeviceHandle, handle) or "MIG" in cuda.name else None,
        )
        driver = _ask(lambda _: pynvml.nvmlSystemGetDriverVersion(), handle)
    return Device(address, cuda.name, uuid, driver, hardware)


@contextmanager
def _nvml_handle(uuid: str) -> Iterator[Any]:
    """NVML's handle for a CUDA device, or None. Joined by UUID, as NVML ignores CUDA_VISIBLE_DEVICES."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield None
        return
    try:
        yield _ask(pynvml.nvmlDeviceGetHandleByUUID, f"GPU-{uuid}") or _ask(
            pynvml.nvmlDeviceGetHandleByUUID, f"MIG-{uuid}"
        )
    finally:
        pynvml.nvmlShutdown()


def _ask(question: Callable[..., Value], subject: object, *arguments: object) -> Value | None:
    """Any NVML call may be unsupported, above all in a virtual machine."""
    try:
        return None if subject is None else question(subject, *arguments)
    except pynvml.NVMLError:
        return None


def _identify_cpu() -> Device:
    model = platform.processor() or platform.machine()
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        model = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), model)
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # no container, or its quota is "max"
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        cores = min(cores, ceil(quota / period))
    return Device("cpu", model, "cpu", None, Hardware(platform.machine(), cores, cpu_model=model))
