"""Read an NVIDIA GPU's state through NVML. `card` is torch's record of the device's properties."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import pynvml

from kogtune.probes.readings import Attachment, Conditions, Setup, Usage, Wiring

_SLOWDOWN_EVENTS = 0xE8  # thermal, power-brake and hardware slowdowns; the other bits include being idle
_KERNEL_EXEC_TIMEOUT = 17  # CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT in cuda.h
_MPS_FOLDER = "/tmp/nvidia-mps"
_P2P_READ = 0  # pynvml's own constant is a tuple
_NVLINK_VERSIONS = {1: "1.0", 2: "2.0", 3: "2.2", 4: "3.0", 5: "3.1", 6: "4.0", 7: "5.0", 8: "6.0"}
_PCIE_PATHS = {
    pynvml.NVML_TOPOLOGY_INTERNAL: "on one board",
    pynvml.NVML_TOPOLOGY_SINGLE: "one switch",
    pynvml.NVML_TOPOLOGY_MULTIPLE: "several switches",
    pynvml.NVML_TOPOLOGY_HOSTBRIDGE: "one host bridge",
    pynvml.NVML_TOPOLOGY_NODE: "within a NUMA node",
    pynvml.NVML_TOPOLOGY_SYSTEM: "across NUMA nodes",
}

Value = TypeVar("Value")


def setup(card: Any) -> Setup:
    with _handle(card) as handle:
        return Setup(
            driver=_query(lambda _: pynvml.nvmlSystemGetDriverVersion(), handle),
            partition="mig" if _query(pynvml.nvmlDeviceIsMigDeviceHandle, handle) or "MIG" in card.name else None,
            memory_bus_bits=_query(pynvml.nvmlDeviceGetMemoryBusWidth, handle),
            memory_clock_mhz=_query(pynvml.nvmlDeviceGetMaxClockInfo, handle, pynvml.NVML_CLOCK_MEM),
        )


@contextmanager
def watching(card: Any) -> Iterator[Callable[[], Conditions]]:
    with _handle(card) as handle:
        yield partial(_conditions, handle)


@contextmanager
def watching_usage(card: Any) -> Iterator[Callable[[], Usage]]:
    with _handle(card) as handle:
        yield partial(_usage, handle)


def attachment(card: Any) -> Attachment:
    with _handle(card) as handle:
        board = _board(handle)
        node = _query(pynvml.nvmlDeviceGetNumaNodeId, board)
        generation = _query(pynvml.nvmlDeviceGetCurrPcieLinkGeneration, board)
        width = _query(pynvml.nvmlDeviceGetCurrPcieLinkWidth, board)
    return Attachment(
        numa_node=None if node is None or node < 0 else node,
        pcie=f"gen {generation} x{width}" if generation and width else None,
    )


def wiring(card: Any, other: Any) -> Wiring:
    with _handle(card) as our_handle, _handle(other) as their_handle:
        ours, theirs = _board(our_handle), _board(their_handle)
        if ours is None or theirs is None:
            return Wiring()
        address = _pci_address(_query(pynvml.nvmlDeviceGetPciInfo, theirs))
        if address and address == _pci_address(_query(pynvml.nvmlDeviceGetPciInfo, ours)):
            return Wiring("same card")
        status = _query(pynvml.nvmlDeviceGetP2PStatus, ours, theirs, _P2P_READ)
        peer_access = None if status in (None, pynvml.NVML_P2P_STATUS_UNKNOWN) else status == pynvml.NVML_P2P_STATUS_OK
        if direct := [link for link in _active_links(ours) if address and _far_end(ours, link) == address]:
            return Wiring("NVLink", _describe_links(ours, direct), peer_access)
        # Behind a switch, a link's far end is the switch. The GPU with fewer links limits the bandwidth.
        if switched := min(_switched_links(ours), _switched_links(theirs), key=len):
            return Wiring("NVSwitch", _describe_links(ours, switched), peer_access)
        # A virtual machine may hide the individual links, but still report that NVLink joins the pair.
        by_nvlink = _query(pynvml.nvmlDeviceGetP2PStatus, ours, theirs, pynvml.NVML_P2P_CAPS_INDEX_NVLINK)
        if by_nvlink == pynvml.NVML_P2P_STATUS_OK:
            return Wiring("NVLink", None, peer_access)
        path = _PCIE_PATHS.get(_query(pynvml.nvmlDeviceGetTopologyCommonAncestor, ours, theirs))
        return Wiring(path and "PCIe", path, peer_access)


def has_kernel_timeout(index: int) -> bool:
    """Ask the CUDA driver whether kernels have a time limit, as torch and NVML don't say. torch has initialised it."""
    driver, device, is_limited = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(device), index)
    driver.cuDeviceGetAttribute(ctypes.byref(is_limited), _KERNEL_EXEC_TIMEOUT, device)
    return bool(is_limited.value)


def _conditions(handle: object) -> Conditions:
    events = _query(pynvml.nvmlDeviceGetCurrentClocksEventReasons, handle)
    processes = _query(pynvml.nvmlDeviceGetComputeRunningProcesses, handle)
    return Conditions(
        sm_clock_mhz=_query(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_SM),
        memory_clock_mhz=_query(pynvml.nvmlDeviceGetClockInfo, handle, pynvml.NVML_CLOCK_MEM),
        temperature_c=_temperature_c(handle),
        throttled=None if events is None else bool(events & _SLOWDOWN_EVENTS),
        processes=None if processes is None else len(processes),
    )


def _temperature_c(handle: object) -> int | None:
    """Try both temperature calls. Older drivers lack the first, and CUDA 14 and its pynvml drop the second."""
    calls = (getattr(pynvml, name, None) for name in ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"))
    readings = (_query(call, handle, pynvml.NVML_TEMPERATURE_GPU) for call in calls if call)
    return next((reading for reading in readings if reading is not None), None)


def _usage(handle: object) -> Usage:
    memory, rates = _query(pynvml.nvmlDeviceGetMemoryInfo, handle), _query(pynvml.nvmlDeviceGetUtilizationRates, handle)
    state = _conditions(handle)
    # MPS starts its server only for its first client, which a job process would be, so look for its control pipe too.
    control = Path(os.environ.get("CUDA_MPS_PIPE_DIRECTORY") or _MPS_FOLDER, "control")
    return Usage(
        free_bytes=memory and memory.free,
        used_bytes=memory and memory.used,
        busy_percent=rates and rates.gpu,
        processes=state.processes,
        throttled=state.throttled,
        mps=os.path.exists(control) or bool(_query(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle)),
    )


def _board(handle: object) -> Any:
    """Return the whole GPU's handle. A MIG slice's links can only be queried through it."""
    return _query(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, handle) or handle


def _active_links(board: object) -> list[int]:
    links = range(pynvml.NVML_NVLINK_MAX_LINKS)
    return [link for link in links if _query(pynvml.nvmlDeviceGetNvLinkState, board, link)]


def _switched_links(board: object) -> list[int]:
    far_type = partial(_query, pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, board)
    return [link for link in _active_links(board) if far_type(link) == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH]


def _far_end(board: object, link: int) -> tuple[int, int, int] | None:
    return _pci_address(_query(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, board, link))


def _pci_address(info: Any) -> tuple[int, int, int] | None:
    return None if info is None else (info.domain, info.bus, info.device)


def _describe_links(board: object, links: list[int]) -> str:
    version = _NVLINK_VERSIONS.get(_query(pynvml.nvmlDeviceGetNvLinkVersion, board, links[0]) or 0)
    return f"{len(links)} x NVLink {version or ''}".strip()


@contextmanager
def _handle(card: Any) -> Iterator[Any]:
    """Yield NVML's handle for the card, or None. It is found by UUID, as NVML ignores CUDA_VISIBLE_DEVICES."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield None
        return
    try:
        find = pynvml.nvmlDeviceGetHandleByUUID
        yield _query(find, f"GPU-{card.uuid}") or _query(find, f"MIG-{card.uuid}")
    finally:
        pynvml.nvmlShutdown()


def _query(call: Callable[..., Value], subject: object, *arguments: object) -> Value | None:
    """Return the result of an NVML call, or None if it fails. Any call may be unsupported, especially in a VM."""
    try:
        return None if subject is None else call(subject, *arguments)
    except pynvml.NVMLError:
        return None
