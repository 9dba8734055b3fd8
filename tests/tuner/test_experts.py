"""Tuning a mixture of experts: its trials, its stand-in of a few layers, its keys and the daemon's estimates."""

from dataclasses import asdict, replace
from unittest.mock import Mock

import pytest

from kogtune.bench.workload import Workload
from kogtune.daemon.due_jobs import Deployment
from kogtune.daemon.survey import survey
from kogtune.db.store import Store
from kogtune.engine.backends.torch_backend import TorchBackend
from kogtune.engine.loader.stand_in import can_stand_in
from kogtune.engine.loader.target import Options, Target, resolve
from kogtune.engine.reference import rank
from kogtune.engine.reference.accuracy import Yardstick
from kogtune.engine.reference.routing import route
from kogtune.tuner.trial import TrialRunner

WORKLOAD = Workload(60, 3)


@pytest.fixture
def options(model, monkeypatch):
    monkeypatch.setattr(Target, "tuned_batch", property(lambda self: self.placement.max_batch))
    return Options(model("qwen3-moe"), "cpu", max_context=WORKLOAD.context, max_batch=3)


def config_of(options, **changes):
    return asdict(TorchBackend.default_config(resolve(options).placement)) | changes


def test_the_reference_runs_again_only_for_other_choices(options, monkeypatch):
    monkeypatch.setattr(Yardstick, "measure", measure := Mock(wraps=Yardstick.measure))
    runner = TrialRunner(options, WORKLOAD)
    for changes in ({}, {}, {"compute_dtype": "float32"}):
        assert runner(config_of(options, **changes), runs=1).outcome == "ok"
        runner._replies.clear()
    first, second = (call.args[-1] for call in measure.call_args_list)
    assert not first.equal(second)  # bfloat16 overturns a near tie, and both configs are right


def test_a_config_that_chooses_the_wrong_experts_is_wrong(options, monkeypatch):
    monkeypatch.setattr(rank, "route", lambda _, scores, experts: route(-scores, experts))
    trial = TrialRunner(options, WORKLOAD)(config_of(options), runs=1)
    assert (trial.outcome, "passed over an expert" in trial.detail) == ("wrong", True)


def test_a_batch_has_different_prompts_and_a_faulty_row_still_shows(options, monkeypatch):
    inputs, usual = [], TorchBackend.run

    def run(backend, batch):
        inputs.append({entry.token for entry in batch})
        return usual(backend, [*batch[:2], replace(batch[2], token=0)])

    monkeypatch.setattr(TorchBackend, "run", run)
    trial = TrialRunner(options, WORKLOAD)(config_of(options), runs=2)
    assert (trial.outcome, trial.detail, len(inputs[0])) == ("wrong", "two runs gave different tokens", 3)


@pytest.mark.parametrize("name", ["gpt-oss", "gemma4-moe"])
def test_gpt_oss_and_gemma_are_tuned_on_two_layers(model, kogtune_json, trials_in_process, name):
    placed = model(name), "--device", "cpu"
    assert kogtune_json("tune", *placed, "--layers", 2, "--trials", 2, "--context", 4)["new_trials"] == {"ok": 2}
    assert kogtune_json("lookup", *placed, "--context", 4)["source"] == "tuned"


def test_a_few_layers_tune_the_whole_model_and_no_other(model, edited, kogtune, kogtune_json, trials_in_process, db):
    placed = model("qwen3-moe"), "--device", "cpu"
    tuned = kogtune_json("tune", *placed, "--layers", 2, "--trials", 2, "--context", 4)
    assert (tuned["layers"], tuned["new_trials"]) == (2, {"ok": 2})
    found = kogtune("lookup", *placed).stdout
    assert all(part in found for part in ("tuned for this device", "on 2 of its layers", "limited by"))
    assert kogtune_json("lookup", *placed, "--context", 2000)["source"] == "nearest"
    assert kogtune_json("lookup", edited("qwen3-moe", num_experts_per_tok=4), "--device", "cpu")["source"] == "default"
    kogtune("report", "-o", page := db.with_name("page.html"))
    assert "5 of 21 experts" in page.read_text()


def test_layers_that_cannot_stand_in_are_refused(model, refused):
    for layers in (1, 4):
        assert "use 2 or more, and fewer than all" in refused("tune", model("qwen3-moe"), "--layers", layers)
    assert "leave out --layers" in refused("tune", model("mini-qwen3-moe"), "--layers", 1)
    assert "whole model's speed" in refused("tune", model("qwen3-moe"), "--layers", 2, "--compare")


def test_a_stand_in_has_both_ffns_in_each_of_their_formats(model):
    spec = resolve(Options(model("qwen3-moe"), "cpu", quantize="fp8")).placement.spec
    held = spec.formats["expert_down"][0]
    mixed = spec.with_formats({"expert_down": [held, None, None, None]})
    assert [can_stand_in(it, layers) for it in (spec, mixed) for layers in (2, 3)] == [True, True, False, True]


def test_the_daemon_counts_every_expert_of_each_layer_and_one_at_a_time_in_fp32():
    [state] = survey([Deployment("shape:qwen3-30b-a3b", "cpu")], Store()).states.values()
    needed = state.needed_bytes
    assert list(needed) == [None, 32, 16, 8, 4, 2]
    assert (needed[4] - needed[2]) / 2 == pytest.approx(128 * 3 * 768 * 2048 * 2, rel=0.05)
    assert needed[2] < 10e9 < 61e9 < needed[None] < 68e9
