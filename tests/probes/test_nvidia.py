"""NVIDIA readings, with the real pynvml over a fake C library, whose functions fill arguments and return a status."""

import ctypes
from types import SimpleNamespace

import pynvml
import pytest
import torch

from kogtune.probes import identity
from kogtune.probes.readings import Attachment, Conditions, Usage, Wiring
from kogtune.probes.usage import watching_usage

INVALID_ARGUMENT, NOT_SUPPORTED, NOT_FOUND, INSUFFICIENT_SIZE = 2, 3, 6, 7
SWITCH, MIG_HANDLE = "switch", 100


class Nvml:
    """A fake NVML with boards 1 to 4 and their MIG slices. `nvlinks` has each link's far end, or None if it is down."""

    def __init__(self):
        self.nvlinks, self.p2p_status, self.unsupported = (
            {},
            0,
            {"nvmlDeviceGetTemperature", "nvmlDeviceGetTemperatureV"},
        )
        self.mps_clients = 0

    def __getattr__(self, name):
        def call(*arguments):
            if name in ("nvmlInitWithFlags", "nvmlShutdown"):
                return 0
            if name in self.unsupported or not hasattr(type(self), name.removeprefix("nvml")):
                return NOT_SUPPORTED
            return getattr(self, name.removeprefix("nvml"))(*map(plain, arguments)) or 0

        return call

    def SystemGetDriverVersion(self, text, size):
        text.value = b"580.1"

    def DeviceGetHandleByUUID(self, uuid, handle):
        kind, _, number = uuid.value.decode().partition("-")
        if not number.isdecimal() or (kind == "MIG") != (int(number) > MIG_HANDLE):
            return NOT_FOUND
        ctypes.c_void_p.from_buffer(handle.pointer).value = int(number)

    def DeviceIsMigDeviceHandle(self, device, result):
        result.value = device > MIG_HANDLE

    def DeviceGetDeviceHandleFromMigDeviceHandle(self, device, handle):
        if device < MIG_HANDLE:
            return INVALID_ARGUMENT
        ctypes.c_void_p.from_buffer(handle.pointer).value = device // MIG_HANDLE

    def DeviceGetMemoryBusWidth(self, device, result):
        result.value = 5120

    def DeviceGetMaxClockInfo(self, device, clock, result):
        result.value = 2619

    def DeviceGetClockInfo(self, device, clock, result):
        result.value = 345

    def DeviceGetCurrentClocksEventReasons(self, device, result):
        result.value = 0x1  # idle

    def DeviceGetTemperature(self, device, sensor, result):
        result.value = 40

    def DeviceGetTemperatureV(self, device, reading):
        reading.temperature = 41

    def DeviceGetMemoryInfo(self, device, memory):
        memory.free, memory.used = 70, 10

    def DeviceGetUtilizationRates(self, device, rates):
        rates.gpu = 35
        return NOT_SUPPORTED * (device > MIG_HANDLE)

    def DeviceGetMPSComputeRunningProcesses_v3(self, device, count, processes):
        count.value = self.mps_clients
        return INSUFFICIENT_SIZE * (processes is None and self.mps_clients)

    def DeviceGetPciInfo_v3(self, board, info):
        info.bus = board
        return INVALID_ARGUMENT * (board > MIG_HANDLE)

    def DeviceGetNumaNodeId(self, board, result):
        result.value = board // 3
        return INVALID_ARGUMENT * (board > MIG_HANDLE)

    def DeviceGetCurrPcieLinkGeneration(self, board, result):
        result.value = 5

    def DeviceGetCurrPcieLinkWidth(self, board, result):
        result.value = 8 if board == 4 else 16

    def DeviceGetTopologyCommonAncestor(self, one, other, result):
        result.value = 10 if one // 3 == other // 3 else 50

    def DeviceGetP2PStatus(self, one, other, index, result):
        is_on_nvlink = other in self.nvlinks.get(one, ()) or all(
            SWITCH in self.nvlinks.get(at, ()) for at in (one, other)
        )
        result.value = {0: self.p2p_status, 2: 0 if is_on_nvlink else 5}[index]

    def DeviceGetNvLinkState(self, board, link, result):
        if link >= len(self.nvlinks.get(board, ())):
            return INVALID_ARGUMENT if self.nvlinks else NOT_SUPPORTED
        result.value = self.nvlinks[board][link] is not None

    def DeviceGetNvLinkVersion(self, board, link, result):
        result.value = 6  # NVML's code for NVLink 4.0

    def DeviceGetNvLinkRemoteDeviceType(self, board, link, result):
        result.value = 2 if self.nvlinks[board][link] == SWITCH else 0

    def DeviceGetNvLinkRemotePciInfo_v2(self, board, link, info):
        far_end = self.nvlinks[board][link]
        info.domain, info.bus = (0xFFFFFFFF, 0xFF) if far_end == SWITCH else (0, far_end)


def plain(argument):
    """Convert a ctypes argument: a handle to its number, and a reference to its target."""
    if isinstance(argument, pynvml.c_nvmlDevice_t):
        return ctypes.cast(argument, ctypes.c_void_p).value
    target = getattr(argument, "_obj", argument)
    return SimpleNamespace(pointer=target) if isinstance(target, pynvml.c_nvmlDevice_t) else target


@pytest.fixture(autouse=True)
def nvml(monkeypatch):
    library = Nvml()
    monkeypatch.setattr(pynvml, "nvmlLib", library)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    return library


@pytest.fixture
def visible(monkeypatch):
    """Return a function such that `visible(3, 1)` gives the devices that CUDA_VISIBLE_DEVICES=3,1 would show."""

    def show(*uuids, **changes):
        h100 = {"name": "H100", "major": 9, "minor": 0, "multi_processor_count": 132, "L2_cache_size": 50 << 20}
        h100 |= {"memory_bus_width": 5120, "memory_clock_rate": 2_619_000}
        h100 |= {"regs_per_multiprocessor": 65536, "shared_memory_per_block_optin": 227 << 10}
        cards = {f"cuda:{index}": SimpleNamespace(**h100 | changes, uuid=uuid) for index, uuid in enumerate(uuids)}
        monkeypatch.setattr(torch.cuda, "get_device_properties", cards.get)
        return list(map(identity.identify, cards))

    return show


def test_an_idle_gpu_is_not_throttled_and_an_unsupported_reading_is_none(visible):
    assert identity.conditions(*visible(1)) == Conditions(345, 345, None, False, None)


def test_the_temperature_comes_from_the_newer_call_if_the_driver_has_it(visible, nvml):
    for nvml.unsupported, expected in [(set(), 41), ({"nvmlDeviceGetTemperatureV"}, 40)]:
        assert identity.conditions(*visible(1)).temperature_c == expected


def test_usage_shows_mps_by_its_clients_or_its_control_pipe(visible, nvml, monkeypatch, tmp_path):
    def usage(uuid):
        with watching_usage(identity.locator(*visible(uuid))) as read:
            return read()

    monkeypatch.setenv("CUDA_MPS_PIPE_DIRECTORY", str(tmp_path))
    assert (usage(1), usage(101).busy_percent, usage("unknown")) == (Usage(70, 10, 35, None, False), None, Usage())
    nvml.mps_clients = 1
    assert usage(1).mps
    nvml.mps_clients = 0
    (tmp_path / "control").touch()
    assert usage(1).mps


def test_the_key_ignores_names_indices_and_nvml_but_not_sms(visible, nvml):
    [device] = visible(1)
    assert (device.driver, device.is_hopper, device.unit) == ("580.1", True, identity.Unit(65536, 227 << 10))
    assert visible(1, "unknown", name="Another badge")[1].hardware.key == device.hardware.key
    assert visible(1, multi_processor_count=114)[0].hardware.key != device.hardware.key


def test_nvswitch_joins_every_pair_and_a_link_that_is_down_counts_for_both_ends(visible, nvml):
    nvml.nvlinks = {board: [SWITCH] * 18 for board in (1, 2, 3)}
    nvml.nvlinks[3][4] = None
    one, two, three = visible(1, 2, 3)
    assert identity.wiring(one, two) == Wiring("NVSwitch", "18 x NVLink 4.0", True)
    assert identity.wiring(one, three) == identity.wiring(three, one) == Wiring("NVSwitch", "17 x NVLink 4.0", True)


def test_bridges_and_numa_nodes_follow_the_cards_when_cuda_reorders_them(visible, nvml):
    nvml.nvlinks = {1: [2] * 12, 2: [1] * 12, 3: [None] * 12, 4: [None] * 12}
    four, two, one = visible(4, 2, 1)
    assert identity.wiring(two, one) == Wiring("NVLink", "12 x NVLink 4.0", True)
    assert identity.wiring(four, two) == Wiring("PCIe", "across NUMA nodes", True)
    assert [identity.attachment(each) for each in (four, one)] == [
        Attachment(1, "gen 5 x8"),
        Attachment(0, "gen 5 x16"),
    ]


@pytest.mark.parametrize(("status", "peer_access"), [(1, False), (5, False), (6, None)])
def test_a_pcie_link_reports_missing_or_unknown_peer_access(visible, nvml, status, peer_access):
    nvml.p2p_status = status
    assert identity.wiring(*visible(1, 2)) == Wiring("PCIe", "one switch", peer_access)


def test_a_mig_slice_has_its_boards_attachment_and_links(visible, nvml):
    nvml.p2p_status = 5
    one, sibling, other = visible(101, 102, 301)
    assert one.hardware.partition == "mig"
    assert identity.attachment(other) == Attachment(1, "gen 5 x16")
    assert identity.wiring(one, sibling) == Wiring("same card")
    assert identity.wiring(one, other) == Wiring("PCIe", "across NUMA nodes", False)


def test_readings_that_a_virtual_machine_hides_are_unknown(visible, nvml):
    nvml.nvlinks = {board: [SWITCH] * 18 for board in (1, 2)}
    nvml.unsupported = {"nvmlDeviceGetNvLinkState", "nvmlDeviceGetNumaNodeId"}
    one, two, other_process = visible(1, 2, "unknown")
    assert (identity.wiring(one, two), identity.attachment(one)) == (
        Wiring("NVLink", None, True),
        Attachment(None, "gen 5 x16"),
    )
    assert (identity.wiring(one, other_process), identity.attachment(other_process)) == (Wiring(), Attachment())
    nvml.unsupported = {f"nvml{name}" for name in vars(Nvml)} - {"nvmlDeviceGetHandleByUUID"}
    assert (identity.wiring(one, two), identity.attachment(one)) == (Wiring(), Attachment())
