import json
from types import SimpleNamespace

import pynvml
import pytest
import torch

from kogtune.db.store import Store
from kogtune.probes import cpu, gpu, identity
from kogtune.probes.measure import measure
from kogtune.probes.readings import Conditions
from kogtune.probes.results import Measurements, Skipped
from kogtune.probing import stored_or_probed


def test_probe_measures_prints_and_stores(kogtune, kogtune_json):
    result = kogtune_json("probe", "--quick")
    device, found = identity.host_devices()[0], result["devices"][0]
    assert found["name"] == device.name
    assert found["bandwidth"]["read_gb_per_s"] >= max(rate for _, rate in found["bandwidth"]["curve"]) > 0
    assert {cost["protocol"] for cost in found["sync"]} == ({"tagged", "counter"} if device.is_gpu else {"fork-join"})
    assert "reason" in found["locality"]
    assert "reason" in result["links"]
    assert stored_or_probed(device, Store()) == Measurements.from_json(found)
    assert "GB/s" in kogtune("probe", "--quick").stdout


@pytest.mark.gpu
def test_the_portable_exchange_can_be_probed(monkeypatch):
    monkeypatch.setattr(identity.Device, "is_hopper", False)
    costs = gpu.measure_sync(identity.identify("cuda:0"), repeats=1)
    assert {cost.protocol for cost in costs if cost.latency_us > 0} == {"tagged", "counter"}


def test_a_failed_probe_gives_its_reason_and_keeps_the_others(monkeypatch):
    def exhausted(*_):
        raise RuntimeError("out of memory\nand more")

    monkeypatch.setattr(cpu, "measure_bandwidth", exhausted)
    threads, device = torch.get_num_threads(), identity.identify("cpu")
    found = measure(device, quick=True)
    assert found.bandwidth == Skipped("failed: out of memory")
    assert found.sync[0].latency_us > 0
    assert Measurements.from_json(json.loads(json.dumps(found.to_json(device)))) == found
    assert torch.get_num_threads() == threads


def test_a_containers_quota_limits_the_cores(monkeypatch, tmp_path):
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    monkeypatch.setattr(identity, "_CGROUP", tmp_path)
    assert identity.identify("cpu").hardware.units == 1


def raising(code):
    def call(*_):
        raise pynvml.NVMLError(code)

    return call


@pytest.fixture
def h100(monkeypatch):
    """CUDA and NVML as in a virtual machine, where some calls are unsupported."""
    cuda = SimpleNamespace(
        name="H100", uuid="1234", major=9, minor=0, multi_processor_count=132, L2_cache_size=50 << 20
    )
    cuda.memory_bus_width, cuda.memory_clock_rate = 5120, 2_619_000
    cuda.regs_per_multiprocessor, cuda.shared_memory_per_block_optin = 65536, 227 << 10
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda address: cuda)
    nvml = {
        "Init": lambda: None,
        "Shutdown": lambda: None,
        "SystemGetDriverVersion": lambda: "580.1",
        "DeviceGetHandleByUUID": {"GPU-1234": "handle"}.get,
        "DeviceGetMemoryBusWidth": lambda handle: 5120,
        "DeviceGetMaxClockInfo": lambda handle, clock: 2619,
        "DeviceGetClockInfo": lambda handle, clock: 345,
        "DeviceIsMigDeviceHandle": lambda handle: 0,
        "DeviceGetCurrentClocksEventReasons": lambda handle: 0x1,
        "DeviceGetTemperature": raising(pynvml.NVML_ERROR_NOT_SUPPORTED),
        "DeviceGetComputeRunningProcesses": raising(pynvml.NVML_ERROR_NOT_SUPPORTED),
    }
    for name, function in nvml.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", function)
    return cuda


def test_idle_is_not_throttled_and_unknown_is_not_zero(h100):
    assert identity.conditions(identity.identify("cuda:0")) == Conditions(345, 345, None, False, None)


def test_the_key_ignores_names_indices_and_nvml_but_not_sms(h100, monkeypatch):
    device = identity.identify("cuda:0")
    assert (device.driver, device.is_hopper) == ("580.1", True)
    assert device.unit == identity.Unit(65536, 227 << 10)
    h100.name, h100.uuid = "Another badge", "5678"
    monkeypatch.setattr(pynvml, "nvmlInit", raising(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND))
    assert identity.identify("cuda:3").hardware.key == device.hardware.key
    h100.multi_processor_count = 114
    assert identity.identify("cuda:0").hardware.key != device.hardware.key
