"""Tests `kogtune bench --trace`: the breakdown by phase, and the file for Perfetto."""

import json
from collections import defaultdict
from itertools import pairwise

import pytest
import torch

from kogtune import outputs
from kogtune.bench.trace import Trace, trace_decode
from kogtune.bench.workload import Workload
from kogtune.engine.backends import interpreter
from kogtune.engine.backends.monokernel import MonokernelBackend
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.sampling.sampler import Sampler
from kogtune.kernels.common.tracing import phases
from kogtune.kernels.dimensions import Dimensions
from tests.support import sabotage

BRIEFLY = "--prompt-tokens", 2, "--new-tokens", 2, "--runs", 1
TWO_LAYERS = Dimensions(2, 64, 64, 1, 1, 64, 64, (0, 0))  # these tests depend only on its phases


def check_tracks(path):
    """Check that each CTA's phases follow one another with no gap and that their parts add up. Return the tracks."""
    tracks = defaultdict(list)
    for event in json.loads(path.read_text())["traceEvents"]:
        if event["ph"] == "X":
            tracks[event["pid"], event["tid"]].append(event)
            parts = [ns for name, ns in event["args"].items() if name.endswith("_ns")]
            assert min(parts) >= 0
            assert sum(parts) == round(event["dur"] * 1e3)
    for events in tracks.values():
        assert tuple(event["name"] for event in events) == phases(TWO_LAYERS)
        assert events[-3]["args"]["layer"] == 1
        assert all(one["ts"] + one["dur"] == pytest.approx(other["ts"]) for one, other in pairwise(events))
    return tracks


def test_the_breakdown_is_a_mean_over_ctas_and_whole_warm_steps():
    count = len(phases(TWO_LAYERS))
    entries = torch.zeros(1, 2, 4, count, 3, dtype=torch.int64)
    entries[..., 0] = 1_800_000_000 * 10**9 + 1000 * torch.arange(4 * count).view(4, count)
    entries[0, 0, :, [1, 6], 1] = 400  # the first CTA waits for both layers' qkv
    entries[0, :, :, -1, 2] = 250
    entries[0, :, [0, 3], :, 1:] = 499
    found = Trace.of(entries, TWO_LAYERS, sees_memory=True).breakdown()
    assert found["qkv"] == pytest.approx({"weights_us": 0.4, "peers_us": 0, "computing_us": 1.6})
    assert found["election"] == pytest.approx({"weights_us": 0, "peers_us": 0.25, "computing_us": 0.75})
    assert sum(found["all"].values()) == pytest.approx(count)


def test_bench_prints_the_breakdown_and_writes_a_track_for_each_cta(model, kogtune, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "kogtune-trace.json").symlink_to("linked.json")
    printed = kogtune("bench", model("mini-qwen3"), "--device", "cpu", "--backend", "portable", *BRIEFLY, "--trace")
    assert "Waiting for peers" in printed.stdout
    assert "Weights, MB" in printed.stdout
    assert f"programs={len(check_tracks(tmp_path / 'linked.json'))} " in printed.stdout


def test_the_breakdown_is_kept_if_the_trace_file_cannot_be_written(model, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(outputs, "write_atomically", full)
    count = len(phases(TWO_LAYERS))
    entries = torch.zeros(1, 1, 2, count, 3, dtype=torch.int64)
    entries[..., 0] = torch.arange(2 * count).view(2, count)
    monkeypatch.setattr("kogtune.bench.trace._record", lambda *_: Trace.of(entries, TWO_LAYERS, sees_memory=False))
    target = resolve(Options(model("mini-qwen3"), "cpu", "portable"))
    found = trace_decode(target, None, Workload(2, 2), tmp_path / "trace.json")
    assert "No space" in found["reason"]
    assert found["phases"]["all"]["computing_us"] > 0


def test_the_speed_is_kept_if_the_trace_fails(model, kogtune_json, tmp_path, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("out of memory")

    monkeypatch.setattr(MonokernelBackend, "trace", fail)
    placed = model("mini-shallow"), "--device", "cpu", "--backend", "portable"
    found = kogtune_json("bench", *placed, *BRIEFLY, "--trace", "-o", tmp_path / "trace.json")
    assert found["tokens_per_s"] > 0
    assert "out of memory" in found["trace"]["reason"]


def test_the_trace_shows_the_other_ctas_waiting_for_a_slow_one(model, loaded, monkeypatch):
    monkeypatch.setattr(interpreter, "interpreter_entry", sabotage.one_slow_cta)
    kernel = loaded(model("mini-qwen3"), "portable", "cpu", programs=3, tile_rows=16)
    waits = Trace.of(kernel.trace([[1, 2]], 2), TWO_LAYERS, sees_memory=False).parts["peers"].sum((0, 2, 3))
    assert waits.argmin() == sabotage.SLOW_CTA


def test_torch_has_no_kernel_to_trace(model, kogtune_json, tmp_path):
    path = tmp_path / "trace.json"
    found = kogtune_json("bench", model("tiny"), "--backend", "torch", *BRIEFLY, "--trace", "-o", path)
    assert "no kernel" in found["trace"]["reason"]
    assert not path.exists()


def test_an_unwritable_trace_path_is_refused_first(kogtune, db, tmp_path):
    for path, cause in [(db, "the store"), (tmp_path, "can't write"), (tmp_path / "absent/trace", "can't write")]:
        assert cause in kogtune("bench", "shape:qwen3-32b", "--trace", "-o", path).stderr
    assert "goes with --trace" in kogtune("bench", "shape:qwen3-32b", "-o", tmp_path / "trace.json").stderr


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "devices"), [("qwen3", "0"), ("split-llama", "0,0")])
def test_a_gpu_is_traced_at_a_long_context(model, backend, kogtune_json, tmp_path, name, devices):
    placed, path = (model(name), "--backend", backend, "--devices", devices), tmp_path / "trace.json"
    found = kogtune_json("bench", *placed, "--prompt-tokens", 900, "--runs", 1, "--trace", "-o", path)
    assert len(check_tracks(path)) == found["config"]["programs"] * len(found["devices"])
    assert ("weights_us" in found["trace"]["phases"]["all"]) == (backend == "hopper")


@pytest.mark.gpu
def test_a_traced_build_chooses_the_same_tokens(model, loaded, backend):
    kernel, prompt = loaded(model("qwen3"), backend), list(range(400))
    reply = list(kernel.decode(prompt, Sampler(20)))
    kernel.trace([prompt], 20)
    assert kernel._mailbox.chosen[:20, 0].tolist() == reply
