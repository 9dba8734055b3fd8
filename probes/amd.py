"""Readings of an AMD GPU, through pyrsmi and then amdsmi. `card` is torch's record of its properties.

pyrsmi has no clocks or temperatures, and where the amdsmi package is installed its other calls here fail too.
So amdsmi, if it imports, answers whatever pyrsmi didn't. Both ignore HIP_VISIBLE_DEVICES, so a card is
found by its PCI address. The partitions of a split card share one, and torch doesn't tell them apart.
"""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout
from functools import lru_cache, partial
from importlib import import_module
from operator import itemgetter
from typing import Any

from kogtune.probes.readings import Attachment, Conditions, Setup, Usage, Wiring

_NO_ANSWERS = None, -1, "", "N/A"
_NO_NODE = 2**32 - 1  # the kernel's -1, unsigned
_LINK_KINDS = {1: "PCIe", 2: "xGMI"}
# As on NVIDIA, running at the power cap doesn't count.
_SLOWDOWNS = "active_prochot_thrm", "active_socket_thrm", "active_vr_thrm", "active_hbm_thrm"
_THROTTLE_PERIOD_S = 1  # asking takes a tenth of a second, so an answer is kept for this long

_open_libraries: dict[str, Any] = {}
_one_thread = threading.RLock()  # or one could shut a library down under another


def setup(card: Any) -> Setup:
    with _pyrsmi() as rocml:
        indices = _indices(rocml, card)
        driver = _ask(lambda: rocml.smi_get_kernel_version())
        compute = _ask(lambda: rocml.smi_get_device_compute_partition(indices[0]))
        memory = _ask(lambda: rocml.smi_get_device_memory_partition(indices[0]))
    with _amdsmi() as smi:
        handles = _handles(smi, card)
        driver = driver or _ask(lambda: smi.amdsmi_get_gpu_driver_info(handles[0])["driver_version"])
        compute = compute or _ask(lambda: smi.amdsmi_get_gpu_compute_partition(handles[0]))
        memory = memory or _ask(lambda: smi.amdsmi_get_gpu_memory_partition(handles[0]))
    return Setup(driver, "/".join(filter(None, (compute, memory))) or None)


@contextmanager
def watching(card: Any) -> Iterator[Callable[[], Conditions]]:
    with _pyrsmi() as rocml, _amdsmi() as smi:
        handles = _handles(smi, card)

        @lru_cache(maxsize=1)
        def throttled(_period: float) -> bool | None:
            violations = _ask(lambda: smi.amdsmi_get_violation_status(handles[0])) or {}
            slowdowns = [violations[name] for name in _SLOWDOWNS if violations.get(name) not in _NO_ANSWERS]
            return any(slowdowns) if slowdowns else None

        read = partial(_conditions, rocml, _indices(rocml, card), smi, handles)
        yield lambda: read(throttled(time.monotonic() // _THROTTLE_PERIOD_S))


@contextmanager
def watching_usage(card: Any) -> Iterator[Callable[[], Usage]]:
    with watching(card) as conditions, _pyrsmi() as rocml:
        yield lambda: _usage(rocml, _indices(rocml, card), conditions())


def attachment(card: Any) -> Attachment:
    with _pyrsmi() as rocml:
        node = _ask(lambda: rocml.smi_get_device_topo_numa_node_number(_indices(rocml, card)[0]))
    with _amdsmi() as smi:
        handles = _handles(smi, card)
        node = _ask(lambda: smi.amdsmi_topo_get_numa_node_number(handles[0])) if node is None else node
        width = _ask(lambda: smi.amdsmi_get_pcie_info(handles[0])["pcie_metric"]["pcie_width"])
    return Attachment(None if node == _NO_NODE else node, width and f"x{width}")


def wiring(card: Any, other: Any) -> Wiring:
    if _address(card) == _address(other):
        return Wiring("same card")
    with _pyrsmi() as rocml:
        pair = _indices(rocml, card)[:1] + _indices(rocml, other)[:1]
        link = _ask(lambda: rocml.smi_get_device_link_type(*pair))
        peer_access = _ask(lambda: rocml.smi_is_device_p2p_accessible(*pair))
    with _amdsmi() as smi:
        handles = _handles(smi, card)[:1] + _handles(smi, other)[:1]
        link = link or _ask(lambda: itemgetter("hops", "type")(smi.amdsmi_topo_get_link_type(*handles)))
        if peer_access is None:
            peer_access = _ask(lambda: bool(smi.amdsmi_is_P2P_accessible(*handles)))
    hops, kind = link or (0, 0)
    return Wiring(_LINK_KINDS.get(kind), f"{hops} hop{'s' * (hops > 1)}" if hops else None, peer_access)


def _conditions(rocml: Any, indices: list[int], smi: Any, handles: list[Any], throttled: bool | None) -> Conditions:
    # pyrsmi's list is the whole host's, and empty if the call fails.
    is_alone = bool(indices) and _ask(lambda: rocml.smi_get_device_count()) == 1
    processes = _ask(lambda: len(rocml.smi_get_device_compute_process()) or None) if is_alone else None
    if processes is None and len(handles) == 1:
        processes = _ask(lambda: len(smi.amdsmi_get_gpu_process_list(handles[0])))
    return Conditions(
        sm_clock_mhz=_ask(lambda: smi.amdsmi_get_clock_info(handles[0], smi.AmdSmiClkType.GFX)["clk"]),
        memory_clock_mhz=_ask(lambda: smi.amdsmi_get_clock_info(handles[0], smi.AmdSmiClkType.MEM)["clk"]),
        temperature_c=_ask(
            lambda: smi.amdsmi_get_temp_metric(
                handles[0], smi.AmdSmiTemperatureType.HOTSPOT, smi.AmdSmiTemperatureMetric.CURRENT
            )
        ),
        throttled=throttled,
        processes=processes,
    )


def _usage(rocml: Any, indices: list[int], state: Conditions) -> Usage:
    """Partitions can't be told apart, so a split card's is unknown."""
    questions = "smi_get_device_memory_total", "smi_get_device_memory_used", "smi_get_device_utilization"
    total, used, busy = (_ask(partial(getattr(rocml, it), *indices)) if len(indices) == 1 else None for it in questions)
    free = None if total is None or used is None else total - used
    return Usage(free, used, busy, state.processes, state.throttled)


def _address(card: Any) -> str:
    return f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}"


def _indices(rocml: Any, card: Any) -> list[int]:
    """pyrsmi's, one for each partition."""
    slot = card.pci_bus_id << 8 | card.pci_device_id << 3
    # Where it puts the domain depends on whether it found the amdsmi package. The low bits are the partition.
    addresses = card.pci_domain_id << 16 | slot, card.pci_domain_id << 32 | slot
    indices = range(_ask(lambda: rocml.smi_get_device_count()) or 0)
    return [index for index in indices if rocml.smi_get_device_pci_id(index) & ~7 in addresses]


def _handles(smi: Any, card: Any) -> list[Any]:
    """amdsmi's, one for each partition."""

    def is_ours(handle: object) -> bool:
        return bool(_ask(lambda: smi.amdsmi_get_gpu_device_bdf(handle).startswith(f"{_address(card)}.")))

    return list(filter(is_ours, _ask(lambda: smi.amdsmi_get_processor_handles()) or []))


def _pyrsmi() -> AbstractContextManager[Any]:
    return _opened("pyrsmi.rocml", "smi_initialize", "smi_shutdown")


def _amdsmi() -> AbstractContextManager[Any]:
    return _opened("amdsmi", "amdsmi_init", "amdsmi_shut_down")


@contextmanager
def _opened(module: str, start: str, stop: str) -> Iterator[Any]:
    """The library, or None. Both print to stdout, and pyrsmi would set up the root logger for the whole program."""
    with _one_thread, ExitStack() as cleanup:
        if module in _open_libraries:  # neither counts its users, so only the first may shut it down
            yield _open_libraries[module]
            return
        cleanup.enter_context(redirect_stdout(_MutedHere()))
        logging.root.addHandler(silence := logging.NullHandler())
        cleanup.callback(logging.root.removeHandler, silence)
        try:
            library = import_module(module)
            getattr(library, start)()
            cleanup.callback(_ask, getattr(library, stop))
        except Exception:  # with no ROCm, each fails in several unrelated ways
            library = None
        _open_libraries[module] = library
        cleanup.callback(_open_libraries.pop, module, None)
        yield library


class _MutedHere:
    """Stdout for every thread but this one, as an engine takes readings in the background."""

    def __init__(self) -> None:
        self._stdout, self._muted = sys.stdout, threading.get_ident()

    def write(self, text: str) -> int:
        return len(text) if threading.get_ident() == self._muted else self._stdout.write(text)

    def flush(self) -> None:
        self._stdout.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stdout, name)


def _ask(question: Callable[[], Any]) -> Any:
    """None if the library, the card or the answer is missing, whichever way that shows."""
    try:
        answer = question()
    except Exception:
        return None
    return None if answer in _NO_ANSWERS else answer
