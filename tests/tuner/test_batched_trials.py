"""Trials of a batch. The torch backend runs them here, as it decodes a batch quickly on a CPU."""

from dataclasses import asdict, replace
from itertools import count

import pytest

from kogtune import KogtuneError
from kogtune.bench import workload
from kogtune.bench.workload import Workload
from kogtune.engine.backends.torch_backend import TorchBackend
from kogtune.engine.kvcache.cache import KVCache
from kogtune.engine.loader import target
from kogtune.engine.loader.memory import needed_bytes
from kogtune.engine.loader.target import Options, Target, resolve
from kogtune.kernels.paging import PAGE_SIZE
from kogtune.tuner.trial import TrialRunner

WORKLOAD = Workload(70, 6)  # more than one page


@pytest.fixture
def options(model, monkeypatch):
    monkeypatch.setattr(Target, "tuned_batch", property(lambda self: self.placement.max_batch))
    return Options(model("qwen2"), "cpu", max_context=WORKLOAD.context, max_batch=3)


def run(options):
    config = TorchBackend.default_config(resolve(options).placement)
    return TrialRunner(options, WORKLOAD)(asdict(config), runs=2)


def test_a_trial_counts_the_tokens_of_every_sequence(options, monkeypatch):
    monkeypatch.setattr(workload, "time", type("Clock", (), {"perf_counter": count().__next__}))  # a second per step
    trial = run(options)
    assert (trial.outcome, trial.tokens_per_s) == ("ok", 3)


def test_a_row_that_differs_makes_the_trial_wrong(options, monkeypatch):
    def copy_wrongly(cache, source, target):  # skipping the copy won't do: fresh memory may hold the last test's pool
        for pool in (cache.keys, cache.values):
            pool.narrow(2, target * PAGE_SIZE, PAGE_SIZE).fill_(1)

    monkeypatch.setattr(KVCache, "copy_page", copy_wrongly)
    trial = run(options)
    assert (trial.outcome, trial.detail) == ("wrong", "two rows with one prompt gave different tokens")


def test_a_trial_takes_all_the_memory_that_its_batch_needs_or_is_refused(options, monkeypatch):
    needed = needed_bytes(replace(resolve(options).placement, max_pool_pages=None), 0, WORKLOAD.context)
    monkeypatch.setattr(target, "free_bytes", lambda device: needed)
    assert run(options).outcome == "ok"
    monkeypatch.setattr(target, "free_bytes", lambda device: needed - 1)
    with pytest.raises(KogtuneError, match="no memory for 3 sequences of 76 tokens"):
        run(options)


@pytest.mark.gpu
def test_a_monokernel_is_tuned_for_a_batch(model, backend, kogtune_json):
    placed = model("llama2"), "--backend", backend
    tuned = kogtune_json("tune", *placed, "--max-batch", 8, "--trials", 2)
    assert (tuned["max_batch"], tuned["new_trials"]) == (8, {"ok": 2})
    sources = [kogtune_json("lookup", *placed, "--max-batch", size)["source"] for size in (1, 4, 8)]
    assert sources == ["default", "nearest", "tuned"]
