"""How probed links choose the GPUs to tune on, and how tunings choose an engine's GPUs, on a fake host with four."""

from dataclasses import asdict, replace

import pytest

from kogtune.db.records import Tuning
from kogtune.db.store import Store
from kogtune.engine.loader import target
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.parallel import devices
from kogtune.engine.parallel.placement import Rehearsal
from kogtune.engine.tuning.selection import Tunings
from kogtune.probes.readings import Wiring
from kogtune.probes.results import Figure
from kogtune.probing import latest_links
from kogtune.tuner import weight_formats
from kogtune.tuner.multi_gpu import LinkCost
from kogtune.tuner.space import hopper_space
from kogtune.tuner.tune import options_to_tune
from tests.support import recorded

PROBES = recorded.probe("h100").found


@pytest.fixture(autouse=True)
def fake_gpus(host, monkeypatch):
    host.free_gib, host.kind, host.busy, host.opened = 80, "NVSwitch", set(), set()

    def free_bytes(device):
        host.opened.add(device.address)
        if device.address in host.busy:
            raise RuntimeError("CUDA error: out of memory")
        return host.free_gib << 30

    monkeypatch.setattr(devices, "host_devices", lambda: host.devices)
    monkeypatch.setattr(devices, "wiring", lambda *_: Wiring(host.kind))
    monkeypatch.setattr(target, "free_bytes", free_bytes)
    monkeypatch.setattr(weight_formats, "total_bytes", lambda device: 80 << 30)
    for module in (devices, target):
        monkeypatch.setattr(module, "find_device", lambda name: host.devices[int(str(name or 0)[-1])])


def tried(shape):
    found = options_to_tune(Options(f"shape:{shape}", devices="auto"), Store(), None, compare=False)
    return ["".join(address[-1] for address in options.devices) for options in found]


def store_tuning(shape, tokens_per_s, **where):
    placed = resolve(Options(f"shape:{shape}", **where))
    config, uuids = (
        asdict(placed.backend.default_config(placed.placement)),
        [it.uuid for it in placed.placement.devices],
    )
    Store().add_tuning(Tuning(placed.key(160), config, 160, tokens_per_s, None, None, shape, tuple(uuids)))


def test_a_large_model_is_tried_on_many_gpus_and_a_small_one_on_few_too():
    assert tried("qwen3-32b") == ["0123"]
    assert tried("llama-3.2-1b") == ["0123"]
    assert tried("qwen3-0.6b") == ["0", "01", "0123"]
    assert tried("smollm2-135m") == ["0", "012"]
    assert len(latest_links(Store()).record.gpus) == 4  # probed because none were stored


def test_slow_links_favour_fewer_gpus_unless_the_all_reduce_is_delayed(monkeypatch):
    monkeypatch.setattr("kogtune.probes.links.flags.between_gpus", lambda *_: Figure(120.0, 0.01))
    assert tried("laneformer-2b-blocking") == ["0"]
    assert tried("laneformer-2b") == ["0123"]


def test_the_best_linked_gpus_are_taken_and_one_with_no_peers_is_not(host):
    host.loners, host.slow = {"cuda:1"}, {("cuda:0", "cuda:2"), ("cuda:3", "cuda:0")}
    assert tried("qwen3-32b") == ["23"]


def test_gpus_with_no_peer_access_or_of_two_kinds_are_refused(host, refused):
    host.loners = {"cuda:2"}
    assert "cuda:0 and cuda:2 have no peer access" in refused("generate", "shape:qwen3-8b", "hi", "--devices", "0,2")
    host.devices[1] = replace(host.devices[1], hardware=replace(host.devices[1].hardware, units=114))
    assert "name devices of one kind" in refused("generate", "shape:qwen3-8b", "hi", "--devices", "0,1")


def test_untuned_auto_takes_the_fewest_gpus_that_hold_the_model_and_its_context(host, refused):
    def taken():
        found = Tunings(resolve(Options("shape:qwen3-32b", devices="auto")), Store()).target.placement
        return "".join(address[-1] for address in found.addresses)

    assert (taken(), host.opened) == ("0", {"cuda:0"})
    host.free_gib = 64  # enough for the weights, but not for the KV cache
    assert taken() == "01"
    host.busy, host.loners = {"cuda:0"}, {"cuda:2"}
    assert taken() == "13"
    host.free_gib, host.busy, host.loners = 10, set(), set()
    assert "for each of 4 ranks" in refused("generate", "shape:qwen3-32b", "hi", "--devices", "auto")


def test_a_busy_gpu_is_not_tuned_on_and_is_an_error_if_it_is_named(host, refused):
    host.busy = {"cuda:0"}
    assert tried("qwen3-32b") == ["12"]
    assert "can't open cuda:0, cuda:1" in refused("generate", "shape:qwen3-8b", "hi", "--devices", "0,1")


def test_auto_takes_the_fastest_stored_placement_but_named_devices_are_kept(host, kogtune_json):
    def found(*arguments):
        result = kogtune_json("lookup", "shape:qwen3-8b", *arguments)
        return result["source"], "".join(address[-1] for address in result["devices"])

    store_tuning("qwen3-8b", 380, devices=[2, 3])
    assert found("--devices", "auto") == ("tuned", "23")
    store_tuning("qwen3-8b", 200, device=0)
    store_tuning("qwen3-8b", 350, devices=[0, 1, 2, 3])
    assert found("--devices", "auto") == ("tuned", "23")
    assert [found(), found("--devices", "1,0"), found("--devices", "0,0")] == [
        ("tuned", "0"),
        ("tuned", "10"),
        ("default", "00"),
    ]
    host.devices[3] = replace(host.devices[3], uuid="a new card")
    assert found("--devices", "auto") == ("tuned", "01")
    host.kind = "PCIe"
    assert found("--devices", "0,1") == ("nearest", "01")


@pytest.mark.usefixtures("nothing_shipped")
def test_a_rehearsals_tuning_serves_no_engine_and_is_reported_as_a_projection(kogtune, kogtune_json, tmp_path):
    store_tuning("laneformer-2b", 3000, rehearsal=Rehearsal(4, 2.0))
    for where in ([], ["--devices", "auto"], ["--devices", "0,1,2,3"]):
        assert kogtune_json("lookup", "shape:laneformer-2b", *where)["source"] == "default"
    kogtune("report", "-o", tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert "a projection for 4 GPUs with links of 2 us" in page
    assert "Projected" in page


@pytest.mark.parametrize(
    ("shape", "names", "link", "collectives", "first"),
    [
        ("qwen3-32b", "0,1,2,3", LinkCost(1.0, 300), ("one-shot", "two-shot"), "one-shot"),
        ("qwen3-32b", "0,1,2,3", LinkCost(1.0, 10), ("one-shot", "two-shot"), "two-shot"),
        ("qwen3-32b", "0,1", LinkCost(1.0, 300), ("one-shot", "two-shot"), "one-shot"),
        ("qwen3-32b", "0,0", None, ("one-shot", "two-shot"), "one-shot"),
        ("qwen3-32b", "0", None, ("one-shot",), "one-shot"),
        ("laneformer-2b", "0,1,2,3", LinkCost(1.0, 10), ("one-shot",), "one-shot"),
    ],
)
def test_the_links_choose_the_first_collective(shape, names, link, collectives, first):
    space = hopper_space(resolve(Options(f"shape:{shape}", devices=names), False).placement, PROBES, 160, link)
    assert (space.choices["collective"], space.seeds[0]["collective"]) == (collectives, first)


def test_lanes_on_one_gpu_split_its_sms_and_are_tried_grouped_by_chiplet():
    def space(shape, names, probes=PROBES):
        return hopper_space(resolve(Options(f"shape:{shape}", devices=names)).placement, probes, 160)

    assert max(space("llama-3.2-1b", "0,0,1,1").choices["programs"]) == 66
    assert max(space("laneformer-2b", "0,1").choices["programs"]) == 33
    assert any(seed["grouped"] for seed in space("laneformer-2b", "0").seeds)
    unmapped = replace(PROBES, locality=replace(PROBES.locality, groups=(), granule_bytes=None))
    assert space("laneformer-2b", "0", unmapped).choices["grouped"] == (False,)
    assert space("llama-3.2-1b", "0,0").choices["grouped"] == (False,)
