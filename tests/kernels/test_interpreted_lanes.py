"""The lanes' protocol in Triton's interpreter, with a launch for each rank and a process for each CTA."""

import os
import signal

import pytest
import torch

from kogtune import KogtuneError
from kogtune.engine.backends import interpreter
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.parallel.placement import Rehearsal
from kogtune.engine.reference.accuracy import Yardstick
from kogtune.engine.sampling.sampler import Sampler
from kogtune.probes.chiplets import find_chiplets
from tests.support import laneformers, recorded, sabotage
from tests.support.checkpoints import random_ids
from tests.support.markers import slow_case
from tests.support.rules import check_logits, rule_for


@pytest.fixture
def interpreted(model, in_interpreter):
    """`interpreted(name, ranks, key=value)` returns a portable backend on the CPU, by default with one CTA a lane."""
    usual = {"programs": 1, "tile_rows": 128}
    return lambda name, ranks, **changes: in_interpreter(model(name), ranks, **usual | changes)


@pytest.mark.slow
def test_the_laneformer_sample_matches(model, interpreted):
    rule = rule_for(model("lanes-sample"), laneformers.SAMPLE_TOKENS)
    rule.exact = laneformers.SAMPLE_LOGITS
    rule.check_logits(interpreted("lanes-sample", 2).logits(laneformers.SAMPLE_TOKENS))


@pytest.mark.parametrize(
    ("name", "ranks", "changes"),
    [
        ("lanes-mini-early", 2, {}),
        ("lanes-mini-own-head", 1, {"programs": 2, "tile_rows": 16, "protocol": "counter"}),
        ("lanes-mini-quiet-ffn", 2, {}),
        ("mini-split", 4, {"collective": "two-shot"}),
        slow_case("mini-split", 4, {}),
        slow_case("mini-split", 8, {}),
    ],
)
def test_every_kind_of_lane_meets_the_accuracy_rule(model, interpreted, name, ranks, changes):
    check_logits(interpreted(name, ranks, **changes), model(name), 3)


@pytest.mark.parametrize(
    ("name", "changes"),
    [slow_case("mini-split", {"collective": "two-shot", "programs": 2, "tile_rows": 32}), ("lanes-mini-own-head", {})],
)
def test_a_slow_lane_changes_no_bit(model, interpreted, monkeypatch, name, changes):
    expected = check_logits(interpreted(name, 2, **changes), model(name), 2)
    monkeypatch.setattr(interpreter, "interpreter_entry", sabotage.one_slow_lane)
    assert torch.equal(check_logits(interpreted(name, 2, **changes), model(name), 2), expected)


def test_a_slow_lane_breaks_the_logits_if_the_others_do_not_wait(model, interpreted, monkeypatch):
    monkeypatch.setattr(interpreter, "interpreter_entry", sabotage.one_slow_lane_and_no_wait)
    with pytest.raises(AssertionError):
        check_logits(interpreted("lanes-mini-own-head", 2), model("lanes-mini-own-head"), 2)


def test_grouped_ctas_get_distinct_indices_when_all_are_on_one_chiplet(model, interpreted, monkeypatch):
    def map_pages(launcher, pages):
        found = find_chiplets(recorded.halves(sites=16, addresses=len(pages) // 1024))
        found.site_groups.update(dict.fromkeys(range(2), 1))
        return found

    monkeypatch.setattr(interpreter.InterpreterLauncher, "map_pages", map_pages)
    kernel = interpreted("lanes-mini-early", 1, copies=2, grouped=True)
    assert kernel.config.grouped
    check_logits(kernel, model("lanes-mini-early"), 2)


def test_lanes_sample_the_same_token_and_all_time_out_if_one_stops(model, interpreted, monkeypatch):
    kernel, prompt, sampling = interpreted("mini-split", 2), random_ids(9, 41), Sampler(4, 1.0, seed=3)
    reply = list(kernel.decode(prompt, sampling))
    exact = rule_for(model("mini-split"), prompt + reply).exact
    assert reply == [sampling.choose(exact[position], position) for position in range(8, 12)]
    assert min(reply) < 21 <= max(reply)  # from both lanes' vocabularies
    with monkeypatch.context() as patch:
        patch.setattr(kernel, "_timeout_ms", 300)
        os.kill(kernel._launcher._workers[1]._child._process.pid, signal.SIGSTOP)
        with pytest.raises(KogtuneError, match="gave up in rank 0 of 2 after waiting 300 ms"):
            next(kernel.decode(prompt, Sampler(5000)))
    assert next(kernel.decode(prompt, sampling)) == reply[0]


@pytest.mark.parametrize(("name", "gpus"), [slow_case("lanes-mini-early", 2), ("mini-split", 8)])
def test_a_rehearsal_does_the_first_ranks_real_work(model, name, gpus):
    target, ids = resolve(Options(model(name), "cpu", "portable", rehearsal=Rehearsal(gpus, 2.0))), [1, 4, 2]
    kernel, weights = target.load()
    kernel.configure(kernel.default_config(target.placement))
    assert Yardstick.measure(target.placement.spec, weights, ids, 1).problem(kernel.logits(ids, 1)) is None
