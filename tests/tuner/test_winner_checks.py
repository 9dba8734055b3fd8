"""A winner's last check finds the faults that a trial can't. On a CPU, the torch backend stands in for a kernel."""

from dataclasses import asdict, replace

import pytest
import torch

from kogtune.bench.workload import Workload
from kogtune.engine.backends.torch_backend import TorchBackend
from kogtune.engine.loader import target
from kogtune.engine.loader.memory import needed_bytes
from kogtune.engine.loader.target import Options, resolve
from kogtune.kernels.hopper.config import CHOICES
from kogtune.tuner import trial
from kogtune.tuner.trial import TrialRunner

WORKLOAD, LONG = Workload(36, 4), 200


@pytest.fixture
def options(model, monkeypatch):
    monkeypatch.setattr(trial, "MonokernelBackend", TorchBackend)
    monkeypatch.setattr(trial, "_longest_checked", lambda _: LONG)
    return Options(model("qwen2"), "cpu", max_context=WORKLOAD.context, max_batch=3)


def outcomes(options, workload=WORKLOAD):
    """Return the result of a plain trial of the default config, and that of a winner's."""
    runner, resolved = TrialRunner(options, workload), resolve(options)
    config = asdict(resolved.backend.default_config(resolved.placement))
    return [(it.outcome, it.detail) for it in (runner(config, 1), runner(config, 1, is_winner=True))]


def test_a_sound_config_passes(options):
    assert outcomes(options) == [("ok", "")] * 2


def test_the_checked_contexts_lie_on_both_sides_of_every_threshold():
    thresholds = CHOICES["split_positions"] + CHOICES["stream_positions"]
    assert min(thresholds) > trial._SHORT_CONTEXT
    assert max(thresholds) + 16 < trial._LONG_CONTEXT


@pytest.mark.parametrize("context", [32, LONG])
def test_logits_that_are_wrong_only_at_another_context_are_found(options, monkeypatch, context):
    logits = TorchBackend.logits
    monkeypatch.setattr(
        TorchBackend, "logits", lambda self, ids, *rest: logits(self, ids, *rest) + (len(ids) == context)
    )
    plain, (outcome, detail) = outcomes(options)
    assert (plain, outcome) == (("ok", ""), "wrong")
    assert detail.startswith(f"at a context of {context}, logits are off")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda sampler, rows: replace(sampler, top_k=0, top_p=1.0, min_p=0.0), "filtered tokens aren't"),
        (lambda sampler, rows: replace(sampler, seed=sampler.seed + (rows > 1)), "row 1 of a batch got other tokens"),
    ],
    ids=["filters", "rows"],
)
def test_a_fault_in_sampling_is_found(options, monkeypatch, fault, message):
    run = TorchBackend.run
    monkeypatch.setattr(
        TorchBackend,
        "run",
        lambda self, batch: run(self, [replace(it, sampler=fault(it.sampler, len(batch))) for it in batch]),
    )
    plain, (outcome, detail) = outcomes(options)
    assert (plain, outcome) == (("ok", ""), "wrong")
    assert message in detail


def test_with_no_memory_for_the_long_context_the_winner_passes_and_says_so(options, monkeypatch):
    needed = needed_bytes(replace(resolve(options).placement, max_pool_pages=None), 0, WORKLOAD.context)
    monkeypatch.setattr(target, "free_bytes", lambda device: needed)
    outcome, detail = outcomes(options)[1]
    assert (outcome, detail[-40:]) == ("ok", "has no memory to check it at a long context"[-40:])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "quantize", "max_batch"),
    [
        *((shape, None, 1) for shape in ("smollm2-135m", "qwen3-30b-a3b", "gpt-oss-20b", "gemma-4-26b-a4b")),
        ("qwen3-0.6b", "int4", 8),
        ("qwen3.5-0.8b", None, 8),
    ],
)
@pytest.mark.hopper
def test_the_default_config_passes_on_a_gpu(shape, quantize, max_batch):
    options = Options(f"shape:{shape}", max_context=160, layers=4, max_batch=max_batch, quantize=quantize)
    assert outcomes(options, Workload(128, 32)) == [("ok", "")] * 2
    torch.cuda.empty_cache()
