"""The check at a first start on an unproven card. The CPU's interpreter stands in for such a card."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from kogtune import KogtuneError
from kogtune.db.store import Store
from kogtune.engine.backends import interpreter
from kogtune.engine.backends.portable import PortableBackend
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.runtime import self_check
from kogtune.engine.runtime.core import EngineCore
from kogtune.engine.runtime.self_check import self_checked
from kogtune.engine.worker import Crashed, Hung
from tests.support import sabotage
from tests.support.builds import CARDS


@pytest.fixture
def unproven(model, monkeypatch):
    """`unproven(key=value)` returns a target whose portable backend is kogtune's choice, and not the caller's."""
    monkeypatch.setattr(self_check, "_is_unproven", lambda device: True)

    def target(name="mini-qwen3", **options):
        chosen = resolve(Options(model(name), "cpu", "portable", **options))
        return replace(chosen, options=replace(chosen.options, backend=None))

    return target


@pytest.fixture
def worker(monkeypatch):
    """Replace the worker with one that runs `worker.check` in this process, and counts its calls."""

    def call(_timeout_s, *arguments):
        fake.calls += 1
        return fake.check(*arguments)

    fake = SimpleNamespace(call=call, close=lambda: None, calls=0, check=lambda *_: (True, None))
    monkeypatch.setattr(self_check, "Worker", lambda _set_up: fake)
    return fake


def test_only_gpus_other_than_hopper_are_unproven(model, worker):
    assert {name for name, card in CARDS.items() if not self_check._is_unproven(card)} == {"sm_90"}
    self_checked(resolve(Options(model("mini-qwen3"), "cpu", "portable")), Store())
    assert not worker.calls


def test_a_pass_holds_until_the_model_the_build_or_the_driver_changes(unproven, worker, warnings):
    usual = unproven()
    upgraded = replace(usual.placement, devices=(replace(usual.placement.device, driver="new"),))
    others = unproven("mini-gemma4"), unproven(speculate="ngram"), replace(usual, placement=upgraded)
    for calls, target in enumerate((usual, *others), 1):
        assert self_checked(target, Store()) is self_checked(target, Store()) is target
        assert worker.calls == calls
    assert not warnings()


@pytest.mark.parametrize(
    "check",
    [lambda *_: (True, "the cause"), Mock(side_effect=Crashed("the cause")), Mock(side_effect=Hung("the cause"))],
)
def test_a_failure_falls_back_with_a_warning_and_is_not_remembered(unproven, worker, warnings, check):
    worker.check = check
    core = EngineCore(unproven(), Store())
    core.close()
    assert core.target.backend.name == core.backend.name == "torch"
    assert "torch backend, as the portable kernel failed its check" in warnings()[0]
    assert warnings()[0].endswith(": the cause.")
    with pytest.raises(KogtuneError, match="the cause; use --backend torch"):
        self_checked(resolve(replace(unproven().options, backend="portable")), Store())


@pytest.mark.parametrize(
    ("step", "error"), [("resolve", KogtuneError("out of memory")), ("AccuracyCheck", torch.OutOfMemoryError())]
)
def test_a_check_that_cannot_run_warns_and_is_tried_again(unproven, worker, warnings, monkeypatch, step, error):
    worker.check, target = self_check._check, unproven()
    monkeypatch.setattr(self_check, step, Mock(side_effect=error))
    assert self_checked(target, Store()) is self_checked(target, Store()) is target
    assert ["unchecked" in it and it.endswith("out of memory.") for it in warnings()] == [True, True]


def test_a_failed_kernel_gives_way_to_the_other_which_is_checked_too(unproven, worker, warnings):
    class Ring(PortableBackend):
        name = "hopper"

    worker.check = lambda options, _config: (True, "the cause" if options.backend == "hopper" else None)
    target = replace(unproven(), backend=Ring, candidates=(Ring, PortableBackend))
    assert self_checked(target, Store()).candidates == (PortableBackend,)
    assert worker.calls == 2
    assert "Trying the portable kernel, as the hopper kernel failed its check" in warnings()[0]


def test_the_fallback_keeps_the_dtype_that_the_memory_was_counted_for(model, unproven, worker):
    worker.check, target = (
        Mock(side_effect=Crashed("it died")),
        resolve(Options(model("mini-qwen3", torch.float32), "cpu", "portable")),
    )
    fallen = self_checked(replace(target, options=replace(target.options, backend=None)), Store())
    assert (fallen.backend.name, fallen.placement.spec.dtype) == ("torch", "bfloat16")


def test_a_folder_that_cannot_be_written_costs_only_the_memory_of_a_pass(unproven, worker):
    Store().folder.write_text("")
    assert [self_checked(unproven(), Store()).backend.name for _ in range(2)] == ["portable"] * worker.calls


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), [("mini-qwen3", {}), ("mini-gpt-oss", {"max_batch": 8})])
def test_the_real_kernel_passes_in_a_real_worker(unproven, warnings, name, options):
    assert self_checked(unproven(name, **options), Store()).backend.name == "portable"
    assert (len(list((Store().folder / "checked").iterdir())), warnings()) == (1, [])


@pytest.mark.slow
def test_a_kernel_that_does_not_wait_fails(unproven, worker, warnings, monkeypatch):
    worker.check = self_check._check
    monkeypatch.setattr(interpreter, "interpreter_entry", sabotage.one_slow_cta_and_no_wait)
    assert self_checked(unproven(max_batch=8), Store()).backend.name == "torch"
    assert "logits are off" in warnings()[0]
