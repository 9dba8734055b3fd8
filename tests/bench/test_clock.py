"""Tests the warning about a GPU timer that is too coarse for a trace or a rehearsal."""

from types import SimpleNamespace

import pytest

from kogtune.engine.backends.interpreter import InterpreterLauncher
from kogtune.engine.backends.monokernel import MonokernelBackend
from kogtune.engine.parallel.placement import Rehearsal
from kogtune.kernels.vendor import Machine
from kogtune.probes.gpu import clock
from kogtune.probes.gpu.harness import Gpu
from kogtune.probes.identity import identify
from tests.support.builds import instructions


@pytest.fixture
def timer(monkeypatch):
    """`timer(step_ns)` sets the resolution of the interpreter's timer. No kernel is launched."""
    monkeypatch.setattr(InterpreterLauncher, "prepare", lambda *_: None)
    monkeypatch.setattr(MonokernelBackend, "_launch", lambda *_: ())
    return lambda step_ns: monkeypatch.setattr(InterpreterLauncher, "clock_step_ns", lambda _: step_ns)


@pytest.mark.parametrize(("step_ns", "warns"), [(32, False), (1024, True)])
def test_a_trace_warns_of_a_coarse_timer(model, loaded, timer, warnings, step_ns, warns):
    timer(step_ns)
    kernel = loaded(model("mini-qwen3"), "portable", "cpu")
    assert warnings() == []
    kernel.trace([[1, 2]], 2)
    assert [f"{step_ns} ns" in it and "trace" in it for it in warnings()] == [True] * warns


@pytest.mark.parametrize(("link_us", "warns"), [(0.0, False), (2.0, True), (10.0, False)])
def test_a_rehearsal_warns_of_a_timer_too_coarse_for_its_link(model, loaded, timer, warnings, link_us, warns):
    timer(1024)
    loaded(model("mini-split"), "portable", "cpu", Rehearsal(2, link_us))
    assert ["link delay" in it for it in warnings()] == [True] * warns


@pytest.mark.parametrize(("architecture", "reading"), [("sm_90", "%globaltimer"), ("gfx942", "s_memrealtime")])
def test_the_measurement_reads_the_kernels_own_timer(architecture, reading):
    machine = Machine(architecture)
    assert instructions(clock.kernel(SimpleNamespace(machine=machine)).compile(machine.target)).count(reading) >= 2


@pytest.mark.gpu
def test_a_gpus_timer_moves():
    assert 0 < clock.step_ns(Gpu(identify("cuda:0"))) < 100_000
