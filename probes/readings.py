"""The records of what NVML or amdsmi reports about a GPU. In every field, None means unknown.

Several of these records are stored with each probe, so never rename a field.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Setup:
    """A GPU's properties that don't change while it runs."""

    driver: str | None = None
    partition: str | None = None  # "mig", or AMD's modes for compute and memory, such as "CPX/NPS4"
    memory_bus_bits: int | None = None
    memory_clock_mhz: int | None = None  # the maximum


@dataclass(frozen=True)
class Conditions:
    """A GPU's state at one moment."""

    sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    temperature_c: int | None = None
    throttled: bool | None = None
    processes: int | None = None  # including this one


@dataclass(frozen=True)
class Usage:
    """The readings that decide whether a device is free for other work."""

    free_bytes: int | None = None
    used_bytes: int | None = None
    busy_percent: int | None = None
    processes: int | None = None
    throttled: bool | None = None
    mps: bool = False  # under NVIDIA's Multi-Process Service, one process's GPU fault can kill the others


@dataclass(frozen=True)
class Locator:
    """Identifies a device without torch. The UUID and PCI fields have the names of torch's device properties."""

    address: str
    uuid: str
    is_amd: bool = False
    pci_domain_id: int = 0
    pci_bus_id: int = 0
    pci_device_id: int = 0

    @property
    def is_gpu(self) -> bool:
        return self.address != "cpu"


@dataclass(frozen=True)
class Attachment:
    """How a GPU is attached to the host."""

    numa_node: int | None = None
    pcie: str | None = None  # the link's current state, such as "gen 5 x16"


@dataclass(frozen=True)
class Wiring:
    """The kind of link between two GPUs."""

    kind: str | None = None  # "NVSwitch", "NVLink", "xGMI", "PCIe" or "same card"
    detail: str | None = None
    peer_access: bool | None = None
