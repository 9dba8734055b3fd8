"""`kogtune tune` and the executor, tested with real worker processes."""

import json
import re
import signal
import subprocess
import sys
from dataclasses import asdict, replace
from functools import partial

import psutil
import pytest
import torch

from kogtune import Engine, KogtuneError
from kogtune.bench.workload import Workload
from kogtune.cli.options import seconds
from kogtune.db.store import Store
from kogtune.engine.backends.compiler_pool import CompilerPool
from kogtune.engine.loader.target import Options, resolve
from kogtune.tuner.executor import LocalExecutor
from kogtune.tuner.search import config_key
from kogtune.tuner.trial import TrialRunner
from tests.kernels.builds import BUILDS
from tests.support import failing_trials, trial_runners
from tests.support.daemons import ended
from tests.support.markers import slow_case


def test_tune_then_lookup_generate_and_bench(model, device, kogtune, kogtune_json):
    placed = model("llama2"), "--device", device
    tuned = kogtune_json("tune", *placed, "--trials", 2)
    assert (tuned["trials"], tuned["new_trials"]) == (2, {"ok": 2})
    assert min(tuned["tokens_per_s"], tuned["default_tokens_per_s"]) > 0
    assert str(model("llama2")) in kogtune("status").stdout  # so a daemon would keep it tuned
    found = kogtune_json("lookup", *placed)
    assert (found["source"], found["config"]) == ("tuned", tuned["config"])
    assert Engine(model("llama2"), device).generate([1], 3).config_source == "tuned"

    bench = kogtune_json("bench", *placed, "--new-tokens", 8, "--runs", 3)
    assert (bench["config"], bench["tokens_per_s"]) == (tuned["config"], sorted(bench["runs"])[1])
    width = 4 if tuned["config"].get("compute_dtype") == "float32" else 2
    weights, cached = 2 * (4 * 256 * 256 + 3 * 256 * 688 + 512) + 513 * 256, 2 * 2 * 36 * 256
    assert bench["bytes_per_token"] == width * (weights + cached)
    read_gb_per_s = bench["tokens_per_s"] * bench["bytes_per_token"] / 1e9
    assert bench["ceiling_fraction"] == pytest.approx(read_gb_per_s / bench["ceiling_gb_per_s"])


@pytest.mark.usefixtures("trials_in_process")
def test_a_quantised_model_is_tuned_under_its_own_key_and_an_engine_loads_that(model, device, kogtune_json):
    tuned = kogtune_json("tune", model("llama2"), "--device", device, "--quantize", "int4", "--trials", 1)
    assert (tuned["quantization"], tuned["new_trials"]) == ("int4-g128-bf16", {"ok": 1})
    engines = (Engine(model("llama2"), device, quantize=quantize) for quantize in ("int4", "fp8", None))
    assert [engine.generate([1], 2).config_source for engine in engines] == ["tuned", "default", "default"]


@pytest.mark.gpu
@pytest.mark.hopper
def test_compare_tunes_both_monokernels_and_engines_take_the_faster(model, kogtune_json):
    tuned = kogtune_json("tune", model("llama2"), "--trials", 2, "--compare")
    assert set(tuned["backends"]) == {"hopper", "portable"}
    assert Engine(model("llama2")).backend == tuned["backend"] == max(tuned["backends"], key=tuned["backends"].get)
    assert Engine(model("llama2"), backend="portable").config_source == "tuned"


def test_compare_is_refused_together_with_backend(model, kogtune):
    assert "leave out --backend" in kogtune("tune", model("tiny"), "--compare", "--backend", "torch").stderr


def test_the_baseline_is_printed_beside_the_speed(model, kogtune):
    printed = kogtune("bench", model("qwen3"), "--device", "cpu", "--new-tokens", 4, "--runs", 1, "--baseline").stdout
    assert "tokens/s (transformers" in printed


@pytest.mark.gpu
def test_each_baseline_is_compiled_for_its_own_fixed_shapes(model, kogtune_json, monkeypatch):
    real_compile, inputs = torch.compile, []

    def record(graph, examples):
        inputs.append(examples)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, options: real_compile(function, backend=record))
    for new_tokens in (4, 24):
        inputs.clear()
        figures = kogtune_json("bench", model("qwen3"), "--new-tokens", new_tokens, "--runs", 1, "--baseline")
        assert "CUDA graph" in figures["baseline"].get("method", ""), figures["baseline"]
        assert inputs
        assert not any(isinstance(example, torch.SymInt) for examples in inputs for example in examples)


@pytest.mark.usefixtures("trials_in_process")
def test_a_spent_budget_allows_one_trial_and_one_round_of_the_confirmation(model, kogtune):
    placed = model("tiny"), "--device", "cpu", "--max-batch", 8, "--context", 1025
    result = kogtune("tune", *placed, "--budget", "0.01s", "--json")
    assert json.loads(result.stdout)["trials"] == 1
    assert not re.search(r"Confirming \d+/", result.stderr)  # which is printed after the last round
    [tuning] = Store().current_tunings()  # the torch backend is tuned for one sequence, whatever --max-batch says
    assert (tuning.key.max_batch, tuning.key.context_range) == (1, "8k")


@pytest.mark.parametrize(
    ("name", "stop"),
    [("llama2", signal.SIGINT), slow_case("llama3", signal.SIGINT), slow_case("llama3", signal.SIGKILL)],
)
@pytest.mark.usefixtures("trials_in_process")  # for the second run only
def test_an_interrupted_search_keeps_its_trials_leaves_no_worker_and_resumes(model, kogtune_json, name, stop):
    arguments = "tune", model(name), "--device", "cpu"
    key = resolve(Options(model(name), "cpu")).key(48)
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "kogtune", *arguments], stderr=subprocess.PIPE, text=True
    ) as tuner:
        assert any(line.startswith("Searching 1/") for line in tuner.stderr)
        workers = psutil.Process(tuner.pid).children()
        tuner.send_signal(stop)
        stderr = tuner.stderr.read()
    if stop == signal.SIGINT:
        assert (tuner.returncode, stderr.splitlines()[-1][:12]) == (130, "Interrupted.")
    assert workers
    assert ended(workers)

    before = Store().trials(key)
    resumed = kogtune_json(*arguments)
    after = Store().trials(key)
    assert after[: len(before)] == before != []
    assert len({config_key(trial.config) for trial in after}) == len(after) == resumed["trials"]


def test_each_failure_costs_one_trial_and_is_recorded_by_kind():
    acts = ["work", "work", "raise", "segfault", "hang", "wrong", "work"]
    with LocalExecutor(failing_trials.misbehaving, None, context=8, timeout_s=2, batch_size=1) as executor:
        trials = list(executor.try_batch([{"does": act} for act in acts]))
    assert [trial.outcome for trial in trials] == ["ok", "ok", "crashed", "crashed", "hung", "wrong", "ok"]
    assert trials[2].detail == "CUDA error: an illegal memory access"
    assert "status -11" in trials[3].detail
    assert trials[0].detail == trials[1].detail != trials[-1].detail  # the worker's process id


@pytest.mark.parametrize(
    ("where", "harm", "outcome"),
    [("cpu", "overwrite", "wrong"), pytest.param("cuda", "poison", "crashed", marks=pytest.mark.gpu)],
)
def test_corruption_by_one_trial_does_not_affect_the_next(model, where, harm, outcome):
    options = Options(model("llama2"), where, max_context=40)
    target = resolve(options)
    config = asdict(target.backend.default_config(target.placement))
    with LocalExecutor(
        partial(trial_runners.SabotagedTrialRunner, options, Workload(32, 8)), None, 40, 120, 1
    ) as executor:
        assert [trial.outcome for trial in executor.try_batch([config | {"does": harm}, config])] == [outcome, "ok"]


def test_a_config_that_does_not_compile_is_never_run():
    listed = BUILDS["hopper"]  # its tile_width is 2048, so the second config costs no extra build

    def build(config):
        return replace(listed, config=replace(listed.config, tile_width=config["tile_width"]))

    with LocalExecutor(failing_trials.misbehaving, build, 8, 60, batch_size=2) as executor:
        trials = list(executor.try_batch([{"does": "hang", "tile_width": 3000}, {"does": "work", "tile_width": 2048}]))
    assert [trial.outcome for trial in trials] == ["uncompilable", "ok"]
    assert "power of 2" in trials[0].detail


def test_a_finalist_is_compiled_once_beside_the_first_batch_and_is_not_run(monkeypatch):
    compiled = []
    monkeypatch.setattr(CompilerPool, "compile", lambda _, builds: compiled.append(builds) or [None] * len(builds))
    configs = [{"does": "work"}]
    with LocalExecutor(failing_trials.misbehaving, dict, 8, 60, 1, precompile=[{"does": "hang"}]) as executor:
        assert [trial.config for _ in range(2) for trial in executor.try_batch(configs)] == configs * 2
    assert compiled == [[*configs, {"does": "hang"}], configs]


def test_a_model_that_cannot_load_raises_instead_of_failing_a_trial(tmp_path):
    runner = partial(TrialRunner, Options(tmp_path), Workload(4, 4))
    with LocalExecutor(runner, None, 8, 60, 1) as executor, pytest.raises(KogtuneError, match=r"no config\.json"):
        executor.run({})


@pytest.mark.parametrize(("text", "value"), [("90", 90), ("5m", 300), ("1.5 H", 5400), ("1m30s", 90)])
def test_durations_are_parsed(text, value):
    assert seconds(text) == value


@pytest.mark.parametrize("text", ["", "0", "-5s", "5ms", "soon", "1,5m", "nan"])
def test_a_bad_duration_is_refused_in_one_line(kogtune, text):
    [line] = kogtune("tune", "shape:qwen3-8b", "--budget", text).stderr.splitlines()
    assert "'--budget'" in line
    assert "not a duration" in line
