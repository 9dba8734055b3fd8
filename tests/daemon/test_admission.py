"""When a job may start, and what preempts it. The device locks are real, and the GPU's readings are fake."""

import os
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kogtune.daemon import jobs, monitor
from kogtune.daemon.admission import admit
from kogtune.daemon.due_jobs import Deployment, DeploymentState, Job
from kogtune.daemon.job_process import JobResult, Preempted
from kogtune.db.records import Key, Trial
from kogtune.db.store import Store
from kogtune.engine.tuning import device_locks
from kogtune.engine.tuning.device_locks import DeviceLocks, LockKind, loading
from kogtune.engine.tuning.usage_reports import UsageReport
from kogtune.probes.readings import Locator, Usage

GIB = 1 << 30
GPU, KEY = Locator("cuda:0", "u"), Key("a", "h", "m", "d", "1k", "b", "k")
IDLE = Usage(free_bytes=79 * GIB, used_bytes=GIB, busy_percent=0, processes=0, throttled=False)
STATE = DeploymentState(Deployment("m"), KEY, (GPU,), None, None, {None: 20 * GIB, 8: 9 * GIB, 4: 6 * GIB})
REPORT = UsageReport(model="m", uuids=("u",), backend="b", dtype="d", max_context=9, spare_bytes=2 * GIB, samples={})


@pytest.fixture
def gpu(monkeypatch):
    card = SimpleNamespace(usage=IDLE)
    monkeypatch.setattr(monitor, "watching_usage", lambda device: nullcontext(lambda: card.usage))
    return card


@pytest.fixture
def engine(gpu):
    """Register an engine that is loaded but has no request."""
    locks = DeviceLocks(Store().folder, GPU.uuid)
    locks.register_engine()
    gpu.usage = replace(IDLE, processes=1)
    return locks


def try_admit(state=STATE, quiet_s=0):
    return admit(Job("s", (GPU,), state, "age", ""), [REPORT], Store().folder, quiet_s)


@pytest.mark.parametrize(
    ("reading", "reason"),
    [
        ({"processes": 1}, "held by another process"),
        ({"busy_percent": 40}, "is busy"),
        ({"throttled": True}, "is throttled"),
        ({"mps": True}, "under MPS"),
        ({"processes": None}, "doesn't report"),
        ({"busy_percent": None}, "doesn't report"),
        ({"used_bytes": 30 * GIB}, "hidden from the daemon"),
        ({"free_bytes": 5 * GIB}, "it needs 6.0 GiB"),
    ],
)
def test_no_job_starts_on_a_gpu_that_may_be_in_use_or_lacks_memory(gpu, reading, reason):
    assert try_admit().layers is None
    gpu.usage = replace(IDLE, **reading)
    assert reason in try_admit()


def test_a_loaded_but_quiet_engine_counts_as_idle(gpu, engine):
    assert try_admit().layers is None
    with engine.busy():
        assert try_admit() == "an engine is serving a request"
    assert try_admit(quiet_s=3600) == "an engine has had a request in the last 3600 s"
    with loading(Store().folder):
        assert try_admit() == "an engine is loading"
    gpu.usage = replace(IDLE, processes=2)
    assert "held by another process" in try_admit()
    gpu.usage = IDLE
    assert "hidden from the daemon" in try_admit()


def test_a_request_on_another_gpu_is_no_reason_to_wait(gpu):
    with DeviceLocks(Store().folder, "other").busy():
        assert try_admit(quiet_s=3600).layers is None


@pytest.mark.parametrize(("free_gib", "layers"), [(22, None), (21, 8), (10, 4)])
def test_beside_an_engine_the_job_takes_as_many_layers_as_leave_room_for_a_request(gpu, engine, free_gib, layers):
    gpu.usage = replace(gpu.usage, free_bytes=free_gib * GIB)
    assert try_admit().layers == layers


def test_a_probe_leaves_room_for_a_request_too(gpu, engine):
    assert try_admit(state=None).lease.processes == 1
    gpu.usage = replace(gpu.usage, free_bytes=7 * GIB)
    assert "less than that is free" in try_admit(state=None)


def test_engines_are_counted_by_process_and_a_killed_one_leaves_no_lock(engine):
    script = """if True:
        import sys, pathlib, kogtune.engine.tuning.device_locks as locks
        own = [locks.DeviceLocks(pathlib.Path(sys.argv[1]), "u") for _ in range(2)]
        for each in own: each.register_engine(), each.show(locks.LockKind.BUSY)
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


def test_a_forked_engine_is_counted_separately(engine, monkeypatch):
    monkeypatch.setattr(os, "getpid", lambda: 1)
    (forked := DeviceLocks(Store().folder, "u")).register_engine()
    assert (forked.engine_count(), DeviceLocks(Store().folder, "u").engine_count()) == (1, 2)


def test_a_benchmark_still_blocks_jobs_after_its_engine_is_freed(model, kogtune_json, monkeypatch):
    monkeypatch.setattr(
        "kogtune.bench.run._baseline", lambda *_: {"busy": DeviceLocks(Store().folder).shows(LockKind.BUSY)}
    )
    assert kogtune_json("bench", model("tiny"), "--new-tokens", 2, "--runs", 1, "--baseline")["baseline"]["busy"]


def test_a_loading_engine_waits_for_the_job_to_exit_until_a_timeout(monkeypatch):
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
    time.sleep(0.02)  # file timestamps are coarse
    with engine.busy():
        pass


@pytest.mark.parametrize(
    ("interfere", "result"),
    [
        (lambda gpu, engine: None, JobResult("kept", "")),
        (request, Preempted("an engine became busy")),
        (
            lambda gpu, _: setattr(gpu, "usage", replace(IDLE, processes=4)),
            Preempted("cuda:0 is held by another process"),
        ),
        (lambda gpu, _: setattr(gpu, "usage", replace(IDLE, throttled=True)), Preempted("cuda:0 is throttled")),
    ],
    ids=["nothing", "a request that came and went", "another process", "throttling"],
)
def test_a_preempted_trial_is_discarded_and_earlier_ones_are_kept(gpu, engine, interfere, result):
    first, second = Trial({"n": 1}, 8, "ok", 2.0), Trial({"n": 2}, 8, "crashed")

    def search(store):
        gpu.usage = replace(IDLE, processes=3, busy_percent=100)  # the engine and the job's own two
        store.add_trial(KEY, first)
        interfere(gpu, engine)
        store.add_trial(KEY, second)
        return JobResult("kept", "")

    assert jobs._guarded(search, Store().path, try_admit().lease) == result
    assert Store().trials(KEY) == ([first] if isinstance(result, Preempted) else [first, second])
