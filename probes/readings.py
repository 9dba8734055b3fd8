"""What a GPU's management library can tell. In each field, None means that it won't say."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Setup:
    """What stays the same from one moment to the next."""

    driver: str | None = None
    partition: str | None = None  # "mig", or AMD's modes for compute and memory, such as "CPX/NPS4"
    memory_bus_bits: int | None = None
    memory_clock_mhz: int | None = None  # at most


@dataclass(frozen=True)
class Conditions:
    """A GPU's state at one moment."""

    sm_clock_mhz: int | None = None
    memory_clock_mhz: int | None = None
    temperature_c: int | None = None
    throttled: bool | None = None
    processes: int | None = None  # ours included


@dataclass(frozen=True)
class Usage:
    """What decides whether a device is free for other work."""

    free_bytes: int | None = None
    used_bytes: int | None = None
    busy_percent: int | None = None
    processes: int | None = None
    throttled: bool | None = None
    mps: bool = False  # NVIDIA's service, under which processes share one context and so one fate


@dataclass(frozen=True)
class Locator:
    """Finds a device with no torch. The UUID and the PCI address are named as in torch's record."""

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
    """How a GPU hangs from the host."""

    numa_node: int | None = None
    pcie: str | None = None  # as it runs now, such as "gen 5 x16"


@dataclass(frozen=True)
class Wiring:
    """What joins one GPU to another."""

    kind: str | None = None  # "NVSwitch", "NVLink", "xGMI", "PCIe" or "same card"
    detail: str | None = None
    peer_access: bool | None = None
