"""AMD readings, with the real amdsmi package over a fake C library, with a fake package, and with neither."""

import logging
import re
import subprocess
import sys
import threading
from importlib.metadata import distribution
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kogtune.probes import identity
from kogtune.probes.readings import Attachment, Conditions, Usage, Wiring
from kogtune.probes.usage import watching_usage

OUR_ADDRESS, OTHER_ADDRESS = "0001:c1:00.0", "0000:05:00.0"


@pytest.fixture(autouse=True)
def mi300x(monkeypatch, tmp_path):
    card = SimpleNamespace(
        name="AMD Instinct MI300X",
        uuid="1234",
        gcnArchName="gfx942:sramecc+:xnack-",
        multi_processor_count=304,
        L2_cache_size=4 << 20,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=65536,
        pci_domain_id=1,
        pci_bus_id=0xC1,
        pci_device_id=0,
    )
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda address: card)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    monkeypatch.delenv("ROCM_HOME", raising=False)
    monkeypatch.setitem(sys.modules, "amdsmi", None)
    return card


def unsupported(*_):
    raise RuntimeError("AMDSMI_STATUS_NOT_SUPPORTED")


def install_package(monkeypatch, addresses, modes=("SPX", "NPS1")):
    """Install a fake amdsmi. Its handles are PCI addresses, and only the card at OUR_ADDRESS has readings."""

    def ours(reading):
        return lambda handle, *_: reading if handle[:-1] == OUR_ADDRESS[:-1] else unsupported()

    package = SimpleNamespace(
        AmdSmiClkType=SimpleNamespace(GFX=0, MEM=4),
        AmdSmiTemperatureType=SimpleNamespace(HOTSPOT=1),
        AmdSmiTemperatureMetric=SimpleNamespace(CURRENT=0),
        amdsmi_init=lambda: None,
        amdsmi_shut_down=lambda: None,
        amdsmi_get_processor_handles=lambda: addresses,
        amdsmi_get_gpu_device_bdf=lambda handle: handle,
        amdsmi_get_gpu_driver_info=ours({"driver_version": "6.14.14"}),
        amdsmi_get_gpu_compute_partition=ours(modes[0]),
        amdsmi_get_gpu_memory_partition=ours(modes[1]),
        amdsmi_get_clock_info=lambda handle, clock: ours({"clk": {0: 2100, 4: 1300}[clock]})(handle),
        amdsmi_get_temp_metric=ours(61),
        amdsmi_get_violation_status=ours({"active_hbm_thrm": False, "active_vr_thrm": "N/A", "active_ppt_pwr": True}),
        amdsmi_get_gpu_process_list=ours([{"pid": 7}, {"pid": 8}]),
    )
    monkeypatch.setitem(sys.modules, "amdsmi", package)
    return package


@pytest.fixture
def real_package(monkeypatch):
    """Let the test import the real amdsmi afresh, because the package loads its C library on import."""
    monkeypatch.delitem(sys.modules, "amdsmi")
    yield
    for name in [name for name in sys.modules if name.startswith("amdsmi")]:
        del sys.modules[name]


def build_library(rocm):
    """Compile the fake C library. Any other function that the package binds returns "not supported"."""
    wrapper = distribution("amdsmi").locate_file("amdsmi/amdsmi_wrapper.py").read_text()
    names = set(re.findall(r"\.so'\]\.(\w+)", wrapper))
    (rocm / "rest.c").write_text("".join(f"__attribute__((weak)) int {name}() {{ return 2; }}\n" for name in names))
    (rocm / "lib").mkdir()
    sources = Path(__file__).parents[1] / "data/amd_smi.c", rocm / "rest.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", rocm / "lib/libamd_smi.so", *sources], check=True)


def read():
    device = identity.identify("cuda:0")
    return device.driver, device.hardware.partition, identity.conditions(device)


def test_without_rocm_the_card_is_still_identified_and_nothing_is_printed(real_package, monkeypatch, capfd):
    monkeypatch.setattr(logging.root, "handlers", [])
    device = identity.identify("cuda:0")
    assert (device.hardware, device.unit) == (
        identity.Hardware("gfx942", 304, l2_bytes=4 << 20),
        identity.Unit(65536, 65536),
    )
    assert read() == (None, None, Conditions())
    assert capfd.readouterr() == ("", "")
    assert logging.root.handlers == []


def test_the_real_package_finds_the_card_by_its_address(real_package, tmp_path):
    build_library(tmp_path)
    assert read() == ("6.14.14", "SPX", Conditions(temperature_c=61))


def test_driver_partition_and_conditions_are_read_from_amdsmi(monkeypatch):
    install_package(monkeypatch, [OTHER_ADDRESS, OUR_ADDRESS])
    assert read() == ("6.14.14", "SPX/NPS1", Conditions(2100, 1300, 61, False, 2))


def test_an_unsupported_reading_is_none(monkeypatch):
    package = install_package(monkeypatch, [OUR_ADDRESS], modes=("N/A", "N/A"))
    package.amdsmi_get_violation_status = package.amdsmi_get_gpu_process_list = unsupported
    package.amdsmi_get_clock_info = lambda handle, clock: {"clk": "N/A"}
    assert read() == ("6.14.14", None, Conditions(temperature_c=61))


def test_a_partition_has_its_own_key_and_no_count_of_processes(monkeypatch):
    install_package(monkeypatch, [OUR_ADDRESS])
    whole = identity.identify("cuda:0").hardware.key
    install_package(monkeypatch, [f"{OUR_ADDRESS[:-1]}{xcd}" for xcd in range(8)], modes=("CPX", "NPS4"))
    assert read()[1:] == ("CPX/NPS4", Conditions(2100, 1300, 61, False, None))
    assert identity.identify("cuda:0").hardware.key != whole


def visible(monkeypatch, mi300x, *buses):
    """Return devices on these PCI buses, ordered as HIP_VISIBLE_DEVICES would. Bus 0xC1 is in domain 1."""
    cards = [SimpleNamespace(**vars(mi300x) | {"pci_bus_id": bus, "pci_domain_id": int(bus == 0xC1)}) for bus in buses]
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda address: cards[int(address.removeprefix("cuda:"))])
    return [identity.identify(f"cuda:{index}") for index in range(len(buses))]


def test_xgmi_and_pcie_links_are_told_apart_when_the_cards_are_reordered(monkeypatch, mi300x):
    package = install_package(monkeypatch, ["0000:01:00.0", OTHER_ADDRESS, OUR_ADDRESS])
    links = {True: {"hops": 2, "type": 1}, False: {"hops": 1, "type": 2}}
    package.amdsmi_topo_get_link_type = lambda *pair: links[OTHER_ADDRESS in pair]
    package.amdsmi_is_P2P_accessible = lambda *pair: OTHER_ADDRESS not in pair
    last, first, second = visible(monkeypatch, mi300x, 0xC1, 1, 5)
    assert identity.wiring(last, first) == identity.wiring(first, last) == Wiring("xGMI", "1 hop", True)
    assert identity.wiring(last, second) == Wiring("PCIe", "2 hops", False)
    package.amdsmi_is_P2P_accessible = unsupported
    assert identity.wiring(last, first) == Wiring("xGMI", "1 hop", None)


def test_a_nested_query_does_not_shut_amdsmi_down_while_it_is_in_use(monkeypatch):
    package, calls = install_package(monkeypatch, [OUR_ADDRESS]), []
    device = identity.identify("cuda:0")
    package.amdsmi_shut_down = lambda: calls.append("shut down")
    with identity.watching(device) as read:
        identity.attachment(device)
        assert (calls, read().sm_clock_mhz) == ([], 2100)
    assert calls


def test_amdsmi_gives_the_topology_of_cpx_partitions(monkeypatch, mi300x):
    addresses = [f"{card[:-1]}{xcd}" for card in (OTHER_ADDRESS, OUR_ADDRESS) for xcd in range(8)]
    package = install_package(monkeypatch, addresses, modes=("CPX", "NPS4"))
    ours, sibling, other = visible(monkeypatch, mi300x, 0xC1, 0xC1, 5)
    assert (identity.wiring(ours, other), identity.attachment(ours)) == (Wiring(), Attachment())
    package.amdsmi_topo_get_link_type = lambda one, two: {"hops": 1, "type": 2 if one[:-1] != two[:-1] else 0}
    package.amdsmi_is_P2P_accessible = lambda one, two: True
    package.amdsmi_topo_get_numa_node_number = lambda handle: 0 if handle.startswith("0001") else 2**32 - 1
    package.amdsmi_get_pcie_info = lambda handle: {"pcie_metric": {"pcie_width": 16 if "c1" in handle else "N/A"}}
    assert identity.wiring(ours, other) == Wiring("xGMI", "1 hop", True)
    assert identity.wiring(ours, sibling) == Wiring("same card")
    assert (identity.attachment(ours), identity.attachment(other)) == (Attachment(0, "x16"), Attachment())


def test_usage_is_read_from_a_locator_and_other_threads_can_still_print(monkeypatch, capfd):
    device = identity.locator(identity.identify("cuda:0"))
    with watching_usage(device) as read:
        assert read() == Usage()
        speaker = threading.Thread(target=print, args=["heard"])
        speaker.start()
        speaker.join()
    assert capfd.readouterr().out == "heard\n"
    package = install_package(monkeypatch, [OTHER_ADDRESS, OUR_ADDRESS])
    package.AmdSmiMemoryType = SimpleNamespace(VRAM=0)
    package.amdsmi_get_gpu_memory_total, package.amdsmi_get_gpu_memory_usage = lambda *_: 192, lambda *_: 2
    package.amdsmi_get_gpu_activity = lambda handle: {"gfx_activity": 0 if handle == OUR_ADDRESS else 99}
    with watching_usage(device) as read:
        assert read() == Usage(190, 2, 0, 2, False)
