"""Running and storing probes, the hardware key, and compiling the probes' kernels without a GPU."""

import json
import re
from contextlib import nullcontext
from dataclasses import asdict, dataclass, replace

import pytest
import torch

from kogtune import probing
from kogtune.db.store import Store
from kogtune.kernels.releases import RELEASE
from kogtune.probes import cpu, identity, measure
from kogtune.probes.gpu import barriers, exchange, flags, latency, locality, transfers
from kogtune.probes.gpu.harness import Gpu
from kogtune.probes.results import NOT_RECORDED, Skipped
from kogtune.probing import Probe
from tests.support import recorded
from tests.support.builds import CARDS, instructions, spilled_bytes
from tests.support.markers import slow_case


def test_probe_measures_prints_and_stores(kogtune, kogtune_json):
    result = kogtune_json("probe", "--quick")
    device, found = identity.host_devices()[0], result["devices"][0]
    assert found["name"] == device.name
    assert found["bandwidth"]["read_gb_per_s"] >= max(rate for _, rate in found["bandwidth"]["curve"]) > 0
    assert {cost["protocol"] for cost in found["sync"]} == (set(barriers.PROTOCOLS) if device.is_gpu else {"fork-join"})
    assert ("reason" in found["locality"]) == ("reason" in result["links"]) == (not device.is_gpu)
    assert found["changes"] == {"since": None, "found": []}
    assert probing.history(Store(), 1)[device.uuid][0].record == Probe.from_json(found)
    printed = kogtune("probe", "--quick").stdout
    assert "GB/s" in printed
    assert "Changes since" in printed


def test_a_failed_probe_gives_its_reason_and_keeps_the_others(monkeypatch):
    def exhausted(*_):
        raise RuntimeError("out of memory\nand more")

    monkeypatch.setattr(cpu, "measure_bandwidth", exhausted)
    threads, device = torch.get_num_threads(), identity.identify("cpu")
    probe = Probe(device, measure.measure(device, quick=True))
    assert probe.found.bandwidth == Skipped("failed: out of memory")
    assert probe.found.sync[0].latency_us > 0
    assert Probe.from_json(json.loads(json.dumps(probe.to_json()))) == probe
    assert torch.get_num_threads() == threads


GPU_PROBES = {
    "bandwidth": "bandwidth",
    "locality": "locality",
    "latency": "latency",
    "sync": "barriers",
    "exchange": "exchange",
    "launch": "launch",
}


@pytest.fixture
def replayed_gpu(monkeypatch):
    """Make each GPU probe return what it measured on an H100."""
    probe = recorded.probe("h100")
    monkeypatch.setattr(torch.cuda, "device", lambda address: nullcontext())
    monkeypatch.setattr(measure, "probing", lambda device, quick: nullcontext(Gpu(device, quick)))
    monkeypatch.setattr(Gpu, "preload", lambda *_: None)
    for field, module in GPU_PROBES.items():
        result = getattr(probe.found, field)
        monkeypatch.setattr(getattr(measure, module), "measure", lambda gpu, result=result, **_: result)
    return probe


@pytest.mark.parametrize("broken", GPU_PROBES)
def test_a_failed_gpu_probe_keeps_the_other_results(replayed_gpu, monkeypatch, broken):
    monkeypatch.setattr(getattr(measure, GPU_PROBES[broken]), "measure", lambda *_, **__: 1 / 0)
    found = measure.measure(replayed_gpu.device)
    expected = replace(replayed_gpu.found, conditions=found.conditions, **{broken: Skipped("failed: division by zero")})
    assert found == expected


def test_a_gpu_too_old_for_the_monokernels_gets_only_bandwidth_and_launch(replayed_gpu):
    device = replayed_gpu.device
    found = measure.measure(replace(device, hardware=replace(device.hardware, architecture="sm_75")))
    assert {name for name in GPU_PROBES if not isinstance(getattr(found, name), Skipped)} == {"bandwidth", "launch"}


def test_an_older_versions_probe_is_readable_but_the_tuner_probes_again():
    device = identity.identify("cpu")
    old = asdict(device) | {
        "bandwidth": {"read_gb_per_s": 9.0, "varied": "threads", "curve": [[1, 9.0]]},
        "sync": [{"protocol": "fork-join", "participants": 1, "words": 1, "latency_us": 2.0}],
        "launch": {"round_trip_us": 21.0, "in_graph_us": 0.9},
        "locality": {"reason": "none"},
        "conditions": {},
    }
    Store().add_probe(device.hardware.key, None, old)
    found = probing.stored(device, Store())
    assert (found.bandwidth.read_gb_per_s, found.latency) == (9.0, NOT_RECORDED)
    assert probing.stored_or_probed(device, Store()) == probing.stored(device, Store()) != found
    Store().add_probe(device.hardware.key, None, old | {"bandwidth": {"read_gb_per_s": "fast"}})
    assert isinstance(probing.stored(device, Store()), Skipped)


def compiled(gpu, kernel):
    return kernel.compile(gpu.machine.target)


@pytest.mark.parametrize("architecture", [slow_case("sm_80"), "sm_90", "gfx942"])
def test_every_probe_compiles_and_its_accesses_have_the_right_scope(architecture):
    gpu = Gpu(CARDS[architecture], quick=True)
    kernels = *measure.kernels(gpu), *exchange.kernels(gpu, copies=2), transfers.kernel(), flags.kernel(gpu)
    assert not any(spilled_bytes(compiled(gpu, kernel)) for kernel in kernels)
    assert all("L2::cache_hint" in instructions(compiled(gpu, each)) for each in kernels if each.evict_first)

    def code(kernel):
        return instructions(compiled(gpu, kernel))

    is_amd = gpu.machine.is_amd
    atomics = code(locality.kernel(gpu)).count("global_atomic_add" if is_amd else "atom.global.gpu.relaxed.add")
    assert atomics == 18 * (3 if is_amd and RELEASE > (3, 6) else 1)  # a newer LLVM unrolls the loop around them
    assert ("s_memtime" if is_amd else "%clock") in code(latency.kernel(gpu))
    system_scope = ["store_dword.*sc0 sc1", "load_dword.*sc0 sc1"] if is_amd else ["st.relaxed.sys", "ld.volatile"]
    assert all(re.search(access, code(flags.kernel(gpu))) for access in system_scope)
    protocols = dict(zip(barriers.PROTOCOLS, map(code, barriers.kernels(gpu)), strict=True))
    assert len(set(protocols.values())) == len(protocols)
    assert ("buffer_wbl2 sc1" if is_amd else ".gpu.release.add") in protocols["counter"]


def test_a_new_hardware_field_leaves_the_key_unchanged():
    @dataclass(frozen=True)
    class Extended(identity.Hardware):
        tensor_cores: int = 528

    values = "gfx942", 304, "A CPU", 4096, 8192, 1300, "CPX/NPS4"
    expected = (
        '{"architecture": "gfx942", "units": 304, "cpu_model": "A CPU", "l2_bytes": 4096, '
        '"memory_bus_bits": 8192, "memory_clock_mhz": 1300, "partition": "CPX/NPS4"}'
    )
    assert Extended(*values).key == identity.Hardware(*values).key == expected
    assert Extended("x86_64", 8).key == '{"architecture": "x86_64", "units": 8}'


def test_a_containers_quota_limits_the_cores(monkeypatch, tmp_path):
    (tmp_path / "cpu.max").write_text("50000 100000\n")
    monkeypatch.setattr(identity, "CGROUP", tmp_path)
    assert identity.identify("cpu").hardware.units == 1
