"""Identify a device and read its state. Nothing here is timed, and nothing changes a setting."""

import json
import os
import platform
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from typing import Any

import torch

from kogtune.probes import amd, nvidia
from kogtune.probes.readings import Attachment, Conditions, Locator, Wiring
from kogtune.probes.usage import CGROUP, host_free_bytes


@dataclass(frozen=True)
class Hardware:
    """The properties that decide a device's speed. Devices with the same values share their tunings."""

    architecture: str  # "sm_90", "gfx942", "x86_64"
    units: int  # usable SMs, CUs or cores
    cpu_model: str | None = None
    l2_bytes: int | None = None
    memory_bus_bits: int | None = None
    memory_clock_mhz: int | None = None
    partition: str | None = None

    @property
    def key(self) -> str:
        """Return the string under which this hardware's probes and tunings are stored.

        The entries are listed by hand, because any change to their names or order orphans every stored tuning. A new
        entry must be None for all the hardware that has a key today.
        """
        entries = {
            "architecture": self.architecture,
            "units": self.units,
            "cpu_model": self.cpu_model,
            "l2_bytes": self.l2_bytes,
            "memory_bus_bits": self.memory_bus_bits,
            "memory_clock_mhz": self.memory_clock_mhz,
            "partition": self.partition,
        }
        return json.dumps({name: value for name, value in entries.items() if value is not None})


@dataclass(frozen=True)
class Unit:
    """The resources of one SM or CU. They follow from the architecture, so a tuning's key leaves them out."""

    registers: int
    shared_bytes: int  # the most shared memory that one CTA may use


@dataclass(frozen=True)
class Device:
    """One GPU, or the CPU. It is stored with each probe, so the fields here and in its parts must not be renamed."""

    address: str  # as torch spells it: "cuda:0" or "cpu"
    name: str
    uuid: str
    driver: str | None
    hardware: Hardware
    unit: Unit | None = None  # None for a CPU

    @property
    def is_gpu(self) -> bool:
        return self.address != "cpu"

    @property
    def is_hopper(self) -> bool:
        return self.hardware.architecture == "sm_90"

    @property
    def is_amd(self) -> bool:
        return self.hardware.architecture.startswith("gfx")


def host_devices() -> list[Device]:
    """Return every visible GPU, or the CPU if there is none."""
    return [identify(f"cuda:{index}") for index in range(torch.cuda.device_count())] or [identify("cpu")]


def identify(address: str) -> Device:
    return _identify_cpu() if address == "cpu" else _identify_gpu(address)


def conditions(device: Device) -> Conditions:
    """Read the device's clocks, temperature, throttling and number of processes once."""
    with watching(device) as read:
        return read()


def watching(device: Device) -> AbstractContextManager[Callable[[], Conditions]]:
    """Yield a function that reads the conditions. It keeps NVML or amdsmi open, as opening them is slow."""
    if not device.is_gpu:
        return nullcontext(Conditions)
    return (amd.watching if device.is_amd else nvidia.watching)(_card(device))


def attachment(gpu: Device) -> Attachment:
    return (amd.attachment if gpu.is_amd else nvidia.attachment)(_card(gpu))


def wiring(gpu: Device, other: Device) -> Wiring:
    return (amd.wiring if gpu.is_amd else nvidia.wiring)(_card(gpu), _card(other))


def are_peers(gpu: Device, other: Device) -> bool:
    """Return whether a kernel on either GPU can access the other's memory."""
    reaches, one, two = torch.cuda.can_device_access_peer, gpu.address, other.address
    return one == two or (reaches(one, two) and reaches(two, one))


def has_watchdog(device: Device) -> bool:
    """Return whether the driver kills long kernels, as it does on a GPU that drives a display."""
    return device.is_gpu and not device.is_amd and nvidia.has_kernel_timeout(torch.device(device.address).index)


def free_bytes(device: Device) -> int:
    """Return how much memory this process could still allocate on the device."""
    if device.is_gpu:
        cached = torch.cuda.memory_reserved(device.address) - torch.cuda.memory_allocated(device.address)
        return torch.cuda.mem_get_info(device.address)[0] + cached
    return host_free_bytes()


def total_bytes(device: Device) -> int:
    """Return a GPU's memory, without opening a CUDA context on it. For the CPU, return the memory that is free."""
    return int(_card(device).total_memory) if device.is_gpu else host_free_bytes()


def locator(device: Device) -> Locator:
    """Return what a process without torch needs to find this device."""
    if not device.is_amd:
        return Locator(device.address, device.uuid)
    card = _card(device)
    return Locator(device.address, device.uuid, True, card.pci_domain_id, card.pci_bus_id, card.pci_device_id)


def _card(gpu: Device) -> Any:
    return torch.cuda.get_device_properties(gpu.address)


def _identify_gpu(address: str) -> Device:
    card: Any = torch.cuda.get_device_properties(address)
    setup = (amd if torch.version.hip else nvidia).setup(card)
    # Fall back on torch's figures, so that a container without NVML gets the same key. ROCm's torch may lack some.
    hardware = Hardware(
        architecture=card.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}",
        units=card.multi_processor_count,
        l2_bytes=card.L2_cache_size,
        memory_bus_bits=setup.memory_bus_bits or getattr(card, "memory_bus_width", None),
        memory_clock_mhz=setup.memory_clock_mhz or getattr(card, "memory_clock_rate", 0) // 1000 or None,
        partition=setup.partition,
    )
    shared_bytes = getattr(card, "shared_memory_per_block_optin", 0) or getattr(
        card, "shared_memory_per_block", 1 << 16
    )
    unit = Unit(card.regs_per_multiprocessor, shared_bytes)
    return Device(address, card.name, str(card.uuid), setup.driver, hardware, unit)


def _identify_cpu() -> Device:
    model = platform.processor() or platform.machine()
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        model = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), model)
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):  # no container, or its quota is "max"
        quota, period = map(int, (CGROUP / "cpu.max").read_text().split())
        cores = min(cores, ceil(quota / period))
    return Device("cpu", model, "cpu", None, Hardware(platform.machine(), cores, cpu_model=model))
