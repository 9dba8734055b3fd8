"""Readings of an AMD GPU, through pyrsmi and then amdsmi. `card` is torch's record of its properties.

pyrsmi has no clocks or temperatures, and where the amdsmi package is installed its other calls here fail too.
So amdsmi, if it imports, answers whatever pyrsmi didn't. Both ignore HIP_VISIBLE_DEVICES, so a card is
found by its PCI address. The partitions of a split card share one, and torch doesn't tell them apart.
"""

import io
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from importlib import import_module
from typing import Any

from kogtune.probes.readings import Conditions, Setup

_NO_ANSWERS = None, -1, "", "N/A"
# As on NVIDIA, running at the power cap doesn't count.
_SLOWDOWNS = "active_prochot_thrm", "active_socket_thrm", "active_vr_thrm", "active_hbm_thrm"


def setup(card: Any) -> Setup:
    with _pyrsmi(card) as (rocml, indices):
        driver = _ask(lambda: rocml.smi_get_kernel_version())
        compute = _ask(lambda: rocml.smi_get_device_compute_partition(indices[0]))
        memory = _ask(lambda: rocml.smi_get_device_memory_partition(indices[0]))
    with _amdsmi(card) as (smi, handles):
        driver = driver or _ask(lambda: smi.amdsmi_get_gpu_driver_info(handles[0])["driver_version"])
        compute = compute or _ask(lambda: smi.amdsmi_get_gpu_compute_partition(handles[0]))
        memory = memory or _ask(lambda: smi.amdsmi_get_gpu_memory_partition(handles[0]))
    return Setup(driver, "/".join(filter(None, (compute, memory))) or None)


def conditions(card: Any) -> Conditions:
    with _pyrsmi(card) as (rocml, indices):
        # Its list is the whole host's, and empty if the call fails.
        is_alone = bool(indices) and _ask(lambda: rocml.smi_get_device_count()) == 1
        processes = _ask(lambda: len(rocml.smi_get_device_compute_process()) or None) if is_alone else None
    with _amdsmi(card) as (smi, handles):
        if processes is None and len(handles) == 1:
            processes = _ask(lambda: len(smi.amdsmi_get_gpu_process_list(handles[0])))
        violations = _ask(lambda: smi.amdsmi_get_violation_status(handles[0])) or {}
        slowdowns = [violations[name] for name in _SLOWDOWNS if violations.get(name) not in _NO_ANSWERS]
        return Conditions(
            sm_clock_mhz=_ask(lambda: smi.amdsmi_get_clock_info(handles[0], smi.AmdSmiClkType.GFX)["clk"]),
            memory_clock_mhz=_ask(lambda: smi.amdsmi_get_clock_info(handles[0], smi.AmdSmiClkType.MEM)["clk"]),
            temperature_c=_ask(
                lambda: smi.amdsmi_get_temp_metric(
                    handles[0], smi.AmdSmiTemperatureType.HOTSPOT, smi.AmdSmiTemperatureMetric.CURRENT
                )
            ),
            throttled=any(slowdowns) if slowdowns else None,
            processes=processes,
        )


@contextmanager
def _pyrsmi(card: Any) -> Iterator[tuple[Any, list[int]]]:
    slot = card.pci_bus_id << 8 | card.pci_device_id << 3
    # Where it puts the domain depends on whether it found the amdsmi package. The low bits are the partition.
    addresses = card.pci_domain_id << 16 | slot, card.pci_domain_id << 32 | slot
    with _opened("pyrsmi.rocml", "smi_initialize", "smi_shutdown") as rocml:
        indices = range(_ask(lambda: rocml.smi_get_device_count()) or 0)
        yield rocml, [index for index in indices if rocml.smi_get_device_pci_id(index) & ~7 in addresses]


@contextmanager
def _amdsmi(card: Any) -> Iterator[tuple[Any, list[Any]]]:
    address = rf"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}\.\d"
    with _opened("amdsmi", "amdsmi_init", "amdsmi_shut_down") as smi:

        def is_ours(handle: object) -> bool:
            return bool(_ask(lambda: re.fullmatch(address, smi.amdsmi_get_gpu_device_bdf(handle))))

        yield smi, list(filter(is_ours, _ask(lambda: smi.amdsmi_get_processor_handles()) or []))


@contextmanager
def _opened(module: str, start: str, stop: str) -> Iterator[Any]:
    """The library, or None. Both print to stdout, and pyrsmi would set up the root logger for the whole program."""
    with ExitStack() as cleanup:
        cleanup.enter_context(redirect_stdout(io.StringIO()))
        logging.root.addHandler(silence := logging.NullHandler())
        cleanup.callback(logging.root.removeHandler, silence)
        try:
            library = import_module(module)
            getattr(library, start)()
            cleanup.callback(_ask, getattr(library, stop))
        except Exception:  # with no ROCm, each fails in several unrelated ways
            library = None
        yield library


def _ask(question: Callable[[], Any]) -> Any:
    """None if the library, the card or the answer is missing, whichever way that shows."""
    try:
        answer = question()
    except Exception:
        return None
    return None if answer in _NO_ANSWERS else answer
