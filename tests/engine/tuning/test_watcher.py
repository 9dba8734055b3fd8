"""A running engine: the usage reports that it writes, and how it picks up new tunings."""

import gc
import os
import threading
import time
from dataclasses import asdict, replace

import pytest

from kogtune import Engine
from kogtune.db.records import Tuning
from kogtune.db.store import Store
from kogtune.engine.backends.torch_backend import TorchBackend
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.tuning import reporter, usage_reports, watcher
from kogtune.engine.tuning.device_locks import DeviceLocks, LockKind
from kogtune.engine.tuning.usage_reports import UsageReportReader
from kogtune.probes.readings import Conditions
from tests.support.rules import check_logits

CONFIG = {"threads": 1, "compute_dtype": "float32"}


@pytest.fixture(autouse=True)
def often(monkeypatch):
    monkeypatch.setattr(watcher, "PERIOD_S", 0.02)


@pytest.fixture
def promote(model):
    key = resolve(Options(model("tiny"), "cpu")).key(48)
    return lambda speed=2.0: Store().add_tuning(Tuning(key, CONFIG, 48, speed, 1.0, None))


def eventually(condition):
    for _ in range(6000):
        if value := condition():
            return value
        time.sleep(0.02)
    pytest.fail("it never happened")


def out_of_memory(*_):
    raise RuntimeError("out of memory")


def samples(count):
    found = [sample for report in UsageReportReader(Store().folder).read() for sample in report.samples["1k"]]
    return found if len(found) >= count else None


def test_an_idle_engine_switches_to_a_new_config_by_itself(model, device):
    engine, target = Engine(model("llama2"), device), resolve(Options(model("llama2"), device))
    config = CONFIG if device == "cpu" else asdict(replace(engine._core.backend.config, backoff_ns=128, copies=2))
    Store().add_tuning(Tuning(target.key(48), config, 48, 2.0, 1.0, None))
    eventually(lambda: engine.config_source == "tuned")
    assert asdict(engine._core.backend.config) == config
    check_logits(engine, model("llama2"), 24)


def test_a_running_reply_keeps_its_config_and_the_next_has_the_new_one(model, promote, monkeypatch):
    engine = Engine(model("tiny"), "cpu")
    alone, scheduler, backend = engine.generate([1], 12, ignore_end=True), engine._core.scheduler, engine._core.backend
    step, update, is_offered = backend._step, scheduler.update_tunings, threading.Event()
    monkeypatch.setattr(scheduler, "update_tunings", lambda tunings: (update(tunings), is_offered.set())[0])
    monkeypatch.setattr(backend, "_step", lambda *it: (it[0].start == 0 or is_offered.wait(120)) and step(*it))
    stream = engine.stream([1], 12, ignore_end=True)
    next(stream)
    promote()
    assert (stream.reply().token_ids, stream.reply().config_source) == (alone.token_ids, "default")
    assert (engine.generate([1], 2).config_source, backend.config.compute_dtype) == ("tuned", "float32")


def test_a_config_that_fails_to_load_or_a_store_that_breaks_changes_nothing(model, promote, db, monkeypatch, warnings):
    engine = Engine(model("tiny"), "cpu")
    before = engine.generate([1], 8)
    with monkeypatch.context() as patch:
        patch.setattr(TorchBackend, "_in_dtype", out_of_memory)
        promote()
        eventually(lambda: "the new one failed: out of memory" in warnings()[-1])
        assert (engine.generate([1], 8).token_ids, engine.config_source) == (before.token_ids, "default")
    promote(speed=3.0)
    eventually(lambda: engine.config_source == "tuned")
    db.write_text("damaged")
    time.sleep(10 * watcher.PERIOD_S)
    assert engine.generate([1], 2).config_source == "tuned"


def test_a_config_for_another_range_that_fails_to_load_fails_no_request(model, monkeypatch, warnings):
    engine, target = Engine(model("tiny"), "cpu"), resolve(Options(model("tiny"), "cpu"))
    monkeypatch.setattr(TorchBackend, "_in_dtype", out_of_memory)
    store = Store()
    with store.transaction():
        store.add_tuning(Tuning(target.key(48), asdict(engine._core.backend.config), 48, 2.0, 1.0, None))
        store.add_tuning(Tuning(target.key(2000), CONFIG, 2000, 2.0, 1.0, None))
    eventually(lambda: engine.config_source == "tuned")
    assert [engine.generate([1] * 1030, 2).config_source for _ in range(2)] == ["default"] * 2
    assert sum("out of memory" in warning for warning in warnings()) == 1


def test_an_engine_reports_its_model_its_ranges_and_its_own_speed_and_leaves_no_thread(model, monkeypatch):
    monkeypatch.chdir(model("tiny").parent)
    gc.collect()
    threads, engine = set(threading.enumerate()), Engine(model("tiny").name, "cpu")
    engine.generate([1] * 1030, 2)  # too short to time
    engine.generate([1] * 10, 12, ignore_end=True)
    del engine
    assert set(threading.enumerate()) <= threads
    [report] = UsageReportReader(Store().folder).read()
    assert (report.model, report.uuids, report.backend, report.samples["8k"]) == (
        str(model("tiny")),
        ("cpu",),
        "torch",
        (),
    )
    [sample] = report.samples["1k"]
    assert (sample.position, sample.cause) == (16, None)


def test_a_backends_speed_leaves_out_the_hosts_pauses_or_else_is_not_given():
    times = reporter.TokenTimes()
    times.arrivals, times.waits = [step / 100 for step in range(11)], [0.005] * 11
    assert times.backend_speed(runs_ahead=True) == pytest.approx(100)
    assert times.backend_speed(runs_ahead=False) == pytest.approx(200)
    times.waits = [0.00001] * 11  # the kernel was far ahead of the host
    assert times.backend_speed(runs_ahead=True) is None


@pytest.mark.parametrize(
    ("reading", "cause"),
    [
        (Conditions(throttled=False, processes=1), None),
        (Conditions(throttled=True), "throttling"),
        (Conditions(processes=2), "another process on the GPU"),
    ],
)
def test_a_slow_reply_is_reported_with_its_cause(model, promote, monkeypatch, reading, cause):
    promote(speed=1e6)
    monkeypatch.setattr(reporter, "conditions", lambda device: reading)
    engine = Engine(model("tiny"), "cpu")
    engine.generate([1], 8, ignore_end=True)
    with DeviceLocks(Store().folder, "cpu").busy():
        engine.generate([1], 8, ignore_end=True)
    assert [sample.cause for sample in eventually(lambda: samples(2))] == [cause, "another engine's request"]


def test_the_device_is_locked_as_busy_for_just_as_long_as_a_reply_lasts(model):
    engine, locks = Engine(model("tiny"), "cpu"), DeviceLocks(Store().folder, "cpu")
    stream = engine.stream([1], 10**6, ignore_end=True)
    next(stream)
    assert (locks.shows(LockKind.BUSY), locks.engine_count()) == (True, 1)
    del stream
    assert not locks.shows(LockKind.BUSY)


def test_an_engine_serves_where_it_can_write_no_report(model, promote):
    Store().folder.write_text("a file in the folder's place")
    engine = Engine(model("tiny"), "cpu")
    promote()
    eventually(lambda: engine.generate([1], 8).config_source == "tuned")


def test_usage_reports_are_bounded_and_damaged_or_old_ones_are_ignored(model):
    engine, folder = Engine(model("tiny"), "cpu"), Store().folder
    for _ in range(40):
        engine.generate([1], 8, ignore_end=True)
    del engine
    assert len(samples(1)) == 32
    [path] = folder.glob("*.note")
    for name, content in {"cut": path.read_bytes()[:50], "binary": b"\xff\0", "list": b"[]"}.items():
        (folder / f"{name}.note").write_bytes(content)
    os.mkfifo(folder / "pipe.note")
    assert len(UsageReportReader(folder).read()) == 1
    os.utime(path, (0, time.time() - usage_reports.LIFETIME_S - 1))
    assert (UsageReportReader(folder).read(), path.exists()) == ([], False)
