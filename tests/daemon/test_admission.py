"""Each reason to wait, and each disturbance. The marks are real, and the GPU's readings are made up."""

import os
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kogtune.daemon import jobs, watch
from kogtune.daemon.admission import admit
from kogtune.daemon.due_jobs import Finding, Item, Want
from kogtune.daemon.job_process import Done, Void
from kogtune.db.records import Key, Trial
from kogtune.db.store import Store
from kogtune.engine.tuning import device_locks
from kogtune.engine.tuning.device_locks import DeviceLocks, LockKind, loading
from kogtune.engine.tuning.usage_reports import UsageReport
from kogtune.probes.readings import Locator, Usage

GIB = 1 << 30
GPU, KEY = Locator("cuda:0", "u"), Key("a", "h", "m", "d", "1k", "b", "k")
IDLE = Usage(free_bytes=79 * GIB, used_bytes=GIB, busy_percent=0, processes=0, throttled=False)
FINDING = Finding(Want("m"), KEY, (GPU,), None, None, {None: 20 * GIB, 8: 9 * GIB, 4: 6 * GIB})
REPORT = UsageReport(model="m", uuids=("u",), backend="b", dtype="d", max_context=9, spare_bytes=2 * GIB, samples={})


@pytest.fixture
def gpu(monkeypatch):
    card = SimpleNamespace(usage=IDLE)
    monkeypatch.setattr(watch, "watching_usage", lambda device: nullcontext(lambda: card.usage))
    return card


@pytest.fixture
def engine(gpu):
    """One that is loaded, and quiet for the moment."""
    seated = DeviceLocks(Store().folder, GPU.uuid)
    seated.register_engine()
    gpu.usage = replace(IDLE, processes=1)
    return seated


def ask(finding=FINDING, quiet_s=0):
    return admit(Item("s", (GPU,), finding, "age", ""), [REPORT], Store().folder, quiet_s)


@pytest.mark.parametrize(
    ("reading", "reason"),
    [
        ({"processes": 1}, "held by another process"),
        ({"busy_percent": 40}, "is busy"),
        ({"throttled": True}, "is throttled"),
        ({"mps": True}, "under MPS"),
        ({"processes": None}, "doesn't tell"),
        ({"busy_percent": None}, "doesn't tell"),
        ({"used_bytes": 30 * GIB}, "hidden from the daemon"),
        ({"free_bytes": 5 * GIB}, "it needs 6.0 GiB"),
    ],
)
def test_a_gpu_that_is_not_known_to_be_idle_or_lacks_the_memory_is_left_alone(gpu, reading, reason):
    assert ask().layers is None
    gpu.usage = replace(IDLE, **reading)
    assert reason in ask()


def test_a_loaded_but_quiet_engine_counts_as_idle(gpu, engine):
    assert ask().layers is None
    with engine.busy():
        assert ask() == "an engine is serving a request"
    assert ask(quiet_s=3600) == "an engine has had a request in the last 3600 s"
    with loading(Store().folder):
        assert ask() == "an engine is loading"
    gpu.usage = replace(IDLE, processes=2)
    assert "held by another process" in ask()
    gpu.usage = IDLE
    assert "hidden from the daemon" in ask()


def test_a_request_on_another_gpu_is_no_reason_to_wait(gpu):
    with DeviceLocks(Store().folder, "other").busy():
        assert ask(quiet_s=3600).layers is None


@pytest.mark.parametrize(("free_gib", "layers"), [(22, None), (21, 8), (10, 4)])
def test_beside_an_engine_the_job_takes_as_many_layers_as_leave_room_for_a_request(gpu, engine, free_gib, layers):
    gpu.usage = replace(gpu.usage, free_bytes=free_gib * GIB)
    assert ask().layers == layers


def test_a_probe_leaves_room_for_a_request_too(gpu, engine):
    assert ask(finding=None).lease.processes == 1
    gpu.usage = replace(gpu.usage, free_bytes=7 * GIB)
    assert "less can be spared" in ask(finding=None)


def test_engines_are_counted_by_process_and_a_killed_one_leaves_no_mark(engine):
    script = """if True:
        import sys, pathlib, kogtune.engine.tuning.device_locks as marks
        own = [marks.DeviceLocks(pathlib.Path(sys.argv[1]), "u") for _ in range(2)]
        for each in own: each.register_engine(), each.show(marks.LockKind.BUSY)
        print(flush=True), input()
    """
    seen, command = DeviceLocks(Store().folder, "u"), [sys.executable, "-P", "-c", script, Store().folder]
    others = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(3)]
    try:
        assert [other.stdout.readline() for other in others] == [b"\n"] * 3
        assert (seen.engine_count(), seen.shows(LockKind.BUSY)) == (4, True)
    finally:
        for other in others:
            other.kill()
            other.communicate()
    assert (seen.engine_count(), seen.shows(LockKind.BUSY)) == (1, False)


def test_a_forked_engine_has_a_seat_of_its_own(engine, monkeypatch):
    monkeypatch.setattr(os, "getpid", lambda: 1)
    (forked := DeviceLocks(Store().folder, "u")).register_engine()
    assert (forked.engine_count(), DeviceLocks(Store().folder, "u").engine_count()) == (1, 2)


def test_a_benchmark_keeps_jobs_away_after_its_engine_has_gone(model, kogtune_json, monkeypatch):
    monkeypatch.setattr(
        "kogtune.bench.run._baseline", lambda *_: {"busy": DeviceLocks(Store().folder).shows(LockKind.BUSY)}
    )
    assert kogtune_json("bench", model("tiny"), "--new-tokens", 2, "--runs", 1, "--baseline")["baseline"]["busy"]


def test_a_loading_engine_waits_for_the_job_to_go_but_not_for_ever(monkeypatch):
    job, pauses = DeviceLocks(Store().folder), []
    job.show(LockKind.JOB)
    monkeypatch.setattr(device_locks, "_JOB_EXIT_TIMEOUT_S", 0)
    with loading(Store().folder):
        assert job.shows(LockKind.BUSY)
    monkeypatch.setattr(device_locks, "_JOB_EXIT_TIMEOUT_S", 3600)
    monkeypatch.setattr(time, "sleep", lambda _: pauses.append(job.close()))
    with loading(Store().folder):
        assert len(pauses) == 1


def request(gpu, engine):
    time.sleep(0.02)  # a file's time moves in ticks
    with engine.busy():
        pass


@pytest.mark.parametrize(
    ("disturb", "result"),
    [
        (lambda gpu, engine: None, Done("kept", "")),
        (request, Void("an engine was at work")),
        (lambda gpu, _: setattr(gpu, "usage", replace(IDLE, processes=4)), Void("cuda:0 is held by another process")),
        (lambda gpu, _: setattr(gpu, "usage", replace(IDLE, throttled=True)), Void("cuda:0 is throttled")),
    ],
    ids=["nothing", "a request that came and went", "a tenant", "throttling"],
)
def test_a_disturbed_trial_is_void_and_those_before_it_are_kept(gpu, engine, disturb, result):
    first, second = Trial({"n": 1}, 8, "ok", 2.0), Trial({"n": 2}, 8, "crashed")

    def search(store):
        gpu.usage = replace(IDLE, processes=3, busy_percent=100)  # the engine and the job's own two
        store.add_trial(KEY, first)
        disturb(gpu, engine)
        store.add_trial(KEY, second)
        return Done("kept", "")

    assert jobs._guarded(search, Store().path, ask().lease) == result
    assert Store().trials(KEY) == ([first] if isinstance(result, Void) else [first, second])
