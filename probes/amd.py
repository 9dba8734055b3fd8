"""Read an AMD GPU's state through ROCm's amdsmi package. `card` is torch's record of the device's properties.

Without the package, every reading is unknown. amdsmi ignores HIP_VISIBLE_DEVICES, so a card is found by its PCI
address. The partitions of one card share that address, and torch doesn't tell them apart.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import lru_cache
from importlib import import_module
from operator import itemgetter
from typing import Any

from kogtune.probes.readings import Attachment, Conditions, Setup, Usage, Wiring

_NO_ANSWERS = None, -1, "", "N/A"
_NO_NODE = 2**32 - 1  # Linux's -1, read as unsigned
_LINK_KINDS = {1: "PCIe", 2: "xGMI"}
# As on NVIDIA, running at the power cap doesn't count as throttling.
_SLOWDOWNS = "active_prochot_thrm", "active_socket_thrm", "active_vr_thrm", "active_hbm_thrm"
_THROTTLE_PERIOD_S = 1  # the query takes a tenth of a second, so its answer is cached for this long

_open_library: list[Any] = []  # holds the amdsmi module (None if it failed) while it is in use
_library_lock = threading.RLock()  # stops one thread from shutting amdsmi down while another uses it


def setup(card: Any) -> Setup:
    with _amdsmi() as smi:
        handles = _handles(smi, card)
        driver = _query(lambda: smi.amdsmi_get_gpu_driver_info(handles[0])["driver_version"])
        compute = _query(lambda: smi.amdsmi_get_gpu_compute_partition(handles[0]))
        memory = _query(lambda: smi.amdsmi_get_gpu_memory_partition(handles[0]))
    return Setup(driver, "/".join(filter(None, (compute, memory))) or None)


@contextmanager
def watching(card: Any) -> Iterator[Callable[[], Conditions]]:
    with _amdsmi() as smi:
        handles = _handles(smi, card)

        @lru_cache(maxsize=1)
        def throttled(_period: float) -> bool | None:
            violations = _query(lambda: smi.amdsmi_get_violation_status(handles[0])) or {}
            slowdowns = [violations[name] for name in _SLOWDOWNS if violations.get(name) not in _NO_ANSWERS]
            return any(slowdowns) if slowdowns else None

        yield lambda: _conditions(smi, handles, throttled(time.monotonic() // _THROTTLE_PERIOD_S))


@contextmanager
def watching_usage(card: Any) -> Iterator[Callable[[], Usage]]:
    with watching(card) as conditions, _amdsmi() as smi:
        handles = _handles(smi, card)
        yield lambda: _usage(smi, handles, conditions())


def attachment(card: Any) -> Attachment:
    with _amdsmi() as smi:
        handles = _handles(smi, card)
        node = _query(lambda: smi.amdsmi_topo_get_numa_node_number(handles[0]))
        width = _query(lambda: smi.amdsmi_get_pcie_info(handles[0])["pcie_metric"]["pcie_width"])
    return Attachment(None if node == _NO_NODE else node, width and f"x{width}")


def wiring(card: Any, other: Any) -> Wiring:
    if _address(card) == _address(other):
        return Wiring("same card")
    with _amdsmi() as smi:
        pair = _handles(smi, card)[:1] + _handles(smi, other)[:1]
        hops, kind = _query(lambda: itemgetter("hops", "type")(smi.amdsmi_topo_get_link_type(*pair))) or (0, 0)
        peer_access = _query(lambda: bool(smi.amdsmi_is_P2P_accessible(*pair)))
    return Wiring(_LINK_KINDS.get(kind), f"{hops} hop{'s' * (hops > 1)}" if hops else None, peer_access)


def _conditions(smi: Any, handles: list[Any], throttled: bool | None) -> Conditions:
    return Conditions(
        sm_clock_mhz=_query(lambda: smi.amdsmi_get_clock_info(handles[0], smi.AmdSmiClkType.GFX)["clk"]),
        memory_clock_mhz=_query(lambda: smi.amdsmi_get_clock_info(handles[0], smi.AmdSmiClkType.MEM)["clk"]),
        temperature_c=_query(
            lambda: smi.amdsmi_get_temp_metric(
                handles[0], smi.AmdSmiTemperatureType.HOTSPOT, smi.AmdSmiTemperatureMetric.CURRENT
            )
        ),
        throttled=throttled,
        processes=_query(lambda: len(smi.amdsmi_get_gpu_process_list(handles[0]))) if len(handles) == 1 else None,
    )


def _usage(smi: Any, handles: list[Any], state: Conditions) -> Usage:
    """Return the card's usage. A partitioned card's is unknown, as its partitions can't be told apart."""
    if len(handles) != 1:
        return Usage(throttled=state.throttled)
    total = _query(lambda: smi.amdsmi_get_gpu_memory_total(handles[0], smi.AmdSmiMemoryType.VRAM))
    used = _query(lambda: smi.amdsmi_get_gpu_memory_usage(handles[0], smi.AmdSmiMemoryType.VRAM))
    busy = _query(lambda: smi.amdsmi_get_gpu_activity(handles[0])["gfx_activity"])
    return Usage(None if total is None or used is None else total - used, used, busy, state.processes, state.throttled)


def _address(card: Any) -> str:
    return f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}"


def _handles(smi: Any, card: Any) -> list[Any]:
    """Return amdsmi's handles for the card, one for each partition."""

    def is_ours(handle: object) -> bool:
        return bool(_query(lambda: smi.amdsmi_get_gpu_device_bdf(handle).startswith(f"{_address(card)}.")))

    return list(filter(is_ours, _query(lambda: smi.amdsmi_get_processor_handles()) or []))


@contextmanager
def _amdsmi() -> Iterator[Any]:
    """Yield the initialised library, or None. Its prints are muted, as they would corrupt a command's output."""
    with _library_lock, ExitStack() as cleanup:
        if not _open_library:  # amdsmi has no reference count, so only the outermost user may shut it down
            cleanup.enter_context(redirect_stdout(_ThreadMutedStdout()))
            try:
                library = import_module("amdsmi")
                library.amdsmi_init()
                cleanup.callback(_query, library.amdsmi_shut_down)
                _open_library.append(library)
            except Exception:  # without ROCm, the import and the init raise several unrelated types
                _open_library.append(None)
            cleanup.callback(_open_library.clear)
        yield _open_library[0]


class _ThreadMutedStdout:
    """A stdout that drops only this thread's writes, because an engine takes readings in a background thread."""

    def __init__(self) -> None:
        self._stdout, self._muted = sys.stdout, threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._muted else self._stdout.write(text)

    def flush(self) -> None:
        self._stdout.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stdout, name)


def _query(call: Callable[[], Any]) -> Any:
    """Return the result of an amdsmi call, or None if it raises or reports no value."""
    try:
        answer = call()
    except Exception:
        return None
    return None if answer in _NO_ANSWERS else answer
