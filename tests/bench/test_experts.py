"""What `kogtune bench` counts for a mixture of experts."""

import gc
import weakref

import pytest
import torch

from kogtune.bench import run
from kogtune.bench.ceiling import bytes_per_token
from kogtune.bench.trace import Trace, weight_bytes
from kogtune.bench.workload import Workload
from kogtune.engine.loader.target import Options, Target, resolve
from kogtune.engine.parallel.placement import Placement, Rehearsal
from kogtune.engine.reference import rank
from kogtune.kernels.common.tracing import phases
from tests.benchmarks.replay import H100, placement_of
from tests.support.markers import slow_case

BRIEFLY = "--device", "cpu", "--prompt-tokens", 4, "--new-tokens", 6, "--runs", 1
EXPERT_BYTES = 2 * 3 * 768 * 2048  # of Qwen3-30B-A3B


@pytest.mark.parametrize(("batch", "max_batch"), [(1, 8), (4, 2), slow_case(3, 3), slow_case(2, 1)])
def test_the_ceiling_counts_the_experts_that_the_steps_chose(model, kogtune_json, monkeypatch, batch, max_batch):
    folder, sparse_layers = model("qwen3-moe"), 3
    decoded, usual = [], run._time_requests

    def route(x, scores, experts, usual=rank.route):
        routes = usual(x, scores, experts)
        decoded.extend(routes.choices if len(scores) == 1 else ())
        return routes

    def time_requests(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(rank, "route", route)
            decoded.clear()
            return usual(*arguments)

    monkeypatch.setattr(run, "_time_requests", time_requests)
    flags = "--dtype", "float32", "--batch", batch, "--max-batch", max_batch
    found, rows = kogtune_json("bench", folder, *BRIEFLY, *flags), min(batch, max_batch)
    chosen = torch.stack(decoded).view(-1, rows, sparse_layers, 5).transpose(1, 2).flatten(0, 1)
    experts = sum(len(it.unique()) for it in chosen) / len(chosen)
    assert (experts > 5) == (rows > 1)
    assert (found["experts"], found["experts_per_step"]) == (21, pytest.approx(experts))

    dims = resolve(Options(folder, "cpu")).placement.spec.dims
    weights = dims.parameters(0) + experts * sparse_layers * 3 * 139 * 200
    assert found["bytes_per_token"] == pytest.approx(4 * (weights / rows + dims.cached_values(4 + 3)), abs=4)


def test_bench_prints_the_experts_of_a_step(model, kogtune):
    assert "3 of each layer's 6 are read in a step" in kogtune("bench", model("mini-granitemoe"), *BRIEFLY).stdout


def test_a_rehearsed_rank_reads_a_whole_kv_head_and_a_slice_of_each_expert():
    placement = Placement(placement_of("qwen3-30b-a3b").spec, (H100,), 4096, 80 << 30, Rehearsal(8, 2.0))
    short, long = (bytes_per_token(placement, "bfloat16", Workload(prompt, 2)) for prompt in (1, 1001))
    assert long - short == 1000 * 48 * 2 * 128 * 2
    read = weight_bytes(placement)
    assert read["expert gate and up"] + read["expert down"] == 48 * 8 * EXPERT_BYTES // 8
    assert short == pytest.approx(read["all"], rel=1e-3)


def test_a_trace_leaves_out_the_ffn_that_a_layer_lacks(model):
    dims = resolve(Options(model("mini-qwen3-moe"), "cpu")).placement.spec.dims
    sparse = ["router", "expert gate and up", "expert down", "combine"]
    ran = [0, 1, 2, 3, 4, 5, 10, 11, 12, 15, 16, 17, 18, 19, 20]
    entries = torch.zeros(1, 1, 2, len(phases(dims)), 3, dtype=torch.int64)
    entries[0, 0, :, ran, 0] = 1000 * torch.arange(1, 2 * len(ran) + 1).view(2, -1)
    trace = Trace.of(entries, dims, sees_memory=False)
    spans = [it for it in trace.events() if it["ph"] == "X"]
    assert {it["dur"] for it in spans} == {1.0}
    layers = [[it["name"] for it in spans if it["args"].get("layer") == layer] for layer in (0, 1)]
    assert [names[3:] for names in layers] == [["gate and up", "down"], sparse]
    assert (trace.breakdown()["qkv"]["computing_us"], trace.breakdown()["router"]["computing_us"]) == (2, 1)


@pytest.mark.parametrize(("backend", "batch"), [("torch", 1), ("torch", 2), slow_case("portable", 1)])
def test_bench_never_holds_the_weights_twice(model, kogtune_json, monkeypatch, tmp_path, backend, batch):
    """A model may fill most of a GPU, and the probe and the trace can't wait for the garbage collector."""
    loaded, usual = [], Target.load

    def require_none_loaded(*_):
        assert not any(weights() is not None for weights in loaded)

    def load(target):
        require_none_loaded()
        kernel, weights = usual(target)
        loaded.append(weakref.ref(weights[0].embedding))
        return kernel, weights

    monkeypatch.setattr(Target, "load", load)
    monkeypatch.setattr(run, "measure_gb_per_s", require_none_loaded)
    flags = "--backend", backend, "--batch", batch, "--new-tokens", 2, "--trace", "-o", tmp_path / "trace.json"
    gc.disable()
    try:
        trace = kogtune_json("bench", model("mini-qwen3-moe"), *BRIEFLY, *flags)["trace"]
        require_none_loaded()
    finally:
        gc.enable()
    assert (len(loaded), "phases" in trace) == ((1, False) if backend == "torch" else (2, True))
