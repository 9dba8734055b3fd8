"""The daemon, tested with real processes: engines, jobs, signals and kills."""

import errno
import logging
import os
import random
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path
from types import SimpleNamespace
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
import torch

from kogtune import Engine
from kogtune.cli.daemon import _ServiceLog
from kogtune.daemon import jobs, loop, publisher
from kogtune.daemon.due_jobs import Deployment
from kogtune.daemon.job_process import Preempted
from kogtune.daemon.monitor import DeviceMonitor
from kogtune.daemon.settings import Settings, load
from kogtune.daemon.survey import survey
from kogtune.db.file import reading
from kogtune.db.records import Trial, Tuning
from kogtune.db.store import Store
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.reference.accuracy import Yardstick
from kogtune.engine.tuning.device_locks import DeviceLocks, LockKind
from kogtune.probes.identity import host_devices, identify
from kogtune.probing import probe
from tests.support.daemons import daemon, ended
from tests.support.markers import slow_case
from tests.support.rules import check_logits

KILLS = int(os.environ.get("KOGTUNE_TEST_KILLS", 4))


@pytest.fixture(scope="module")
def probed_store(tmp_path_factory):
    store = Store(tmp_path_factory.mktemp("probed") / "store.duckdb")
    for device in {identify("cpu"), host_devices()[0]}:
        probe(device, store, quick=True)
    return store


@pytest.fixture
def probed(probed_store, db):
    db.write_bytes(probed_store.path.read_bytes())


@pytest.fixture
def config(tmp_path):
    def write(text):
        (path := tmp_path / "daemon.toml").write_text(text)
        return path

    return write


@pytest.fixture
def jobs_in_process(monkeypatch):
    """Run the daemon's surveys and probes in this process, which saves the seconds that each takes to import torch."""

    def run(_daemon, _preemption, _timeout_s, function, *arguments):
        return {"survey.survey": survey, "jobs.probe": jobs.probe}[function](*arguments)

    monkeypatch.setattr(loop.Daemon, "_run_in_process", run)


def trials():
    with reading(Store().path) as (connection, _):
        return connection.sql("SELECT model, dtype, context, config, outcome FROM trials ORDER BY id").fetchall()


def is_idle(running):
    return (status := running.status()) and status.doing == "idle"


def is_tuning(running):
    return (
        DeviceLocks(Store().folder).shows(LockKind.JOB)
        and running.status().doing.startswith("tune")
        and running.workers()[1:]
    )


@pytest.mark.parametrize("is_probed", [True, slow_case(False)])
def test_an_untuned_engine_preempts_the_job_and_later_switches_to_its_winner(
    model, device, config, db, probed, is_probed
):
    if not is_probed:
        db.unlink()
    engine = Engine(folder := model("llama2"), device)

    def request():
        reply = engine.generate([1, 2, 3], 16, ignore_end=True)
        assert (len(reply.token_ids), reply.finish_reason) == (16, "length")
        return reply

    assert request().config_source == "default"
    slowed_bfloat16 = (
        os.environ | {"PYTHONPATH": str(Path(__file__).parents[1] / "support/slow_bfloat16")}
        if device == "cpu"
        else None
    )
    with daemon("--config", config("quiet = 0.2\ntrials = 12"), env=slowed_bfloat16) as running:
        running.until(lambda: is_tuning(running))
        workers = running.workers()
        request()
        running.until(lambda: running.status().jobs["void"])
        assert ended(workers)
        running.until(lambda: running.status().jobs["promoted"] + running.status().jobs["kept"])
        [tuning] = Store().current_tunings()
        running.until(lambda: request().config_source == "tuned")
        assert (engine.config_source, asdict(engine._core.backend.config)) == ("tuned", tuning.config)
        assert device != "cpu" or tuning.config["compute_dtype"] == "float32"
        check_logits(engine, folder, 24)
        jobs = running.until_all("ok").jobs
        assert (jobs["promoted"] + jobs["kept"], jobs["failed"]) == (1, 0)
        assert {trial.outcome for trial in Store().trials(tuning.key)} == {"ok"}
        assert running.workers() == []
        print(running.log())


@pytest.mark.slow
def test_kill_9_at_random_moments_keeps_the_store_intact_leaves_no_worker_and_resumes(model, config, probed):
    """Each model, context range and dtype is a separate search. More kills use more, so that work remains."""
    dtypes, contexts = ("bfloat16", "float16")[: 1 + (KILLS > 9)], [48, 1030][: 1 + (KILLS > 9)]
    names = ["llama3", "llama2", "qwen3", "qwen2", "mistral"][: 1 + KILLS // 10]
    models = (
        f"{{model='{model(name)}',device='cpu',dtype='{it}',contexts={contexts}}}" for name in names for it in dtypes
    )
    settings, rng, kept = config(f"models = [{','.join(models)}]"), random.Random(0), []

    for _ in range(KILLS):
        with daemon("--config", settings) as running:
            if rng.random() < 0.4:  # while it starts, surveys or loads
                time.sleep(rng.uniform(0, 6))
            else:  # while it runs and stores trials
                running.until(lambda kept=kept: len(trials()) > len(kept) or is_idle(running))
                time.sleep(rng.uniform(0, 0.3))
            running.process.send_signal(signal.SIGSTOP)  # so that it starts no worker after we have listed them
            workers = running.workers()
        assert ended(workers)
        Store().check_writable()  # this reads every block
        assert trials()[: len(kept)] == kept
        kept = trials()
    assert kept
    with daemon("--config", settings, "--once") as running:
        assert running.process.wait() == 0, running.log()
    assert trials()[: len(kept)] == kept
    assert len(set(trials())) == len(trials())
    assert {outcome for *_, outcome in trials()} == {"ok"}
    assert len(Store().current_tunings()) == len(names) * len(dtypes) * len(contexts)


def test_status_metrics_reload_and_shutdown_of_a_running_daemon(model, config, db, kogtune, kogtune_json, probed):
    with socket.create_server(("127.0.0.1", 0)) as finder:
        port = finder.getsockname()[1]
    settings, request = config(f"metrics_port = {port}"), DeviceLocks(Store().folder, "cpu")
    with daemon("--config", settings) as running:

        def reload(text, answer):
            config(text)
            running.process.send_signal(signal.SIGHUP)
            running.until(lambda: answer in running.log())

        def metrics():
            return build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics").read().decode()

        running.until(lambda: is_idle(running))
        assert "another daemon" in kogtune("daemon", "--once").stderr
        with request.busy():
            reload(f"metrics_port = {port}\nmodels = [{{model='{model('tiny')}', device='cpu'}}]", "Reloaded")
            running.until_all("waiting")
            found = kogtune_json("status")
            [job] = found["items"]
            assert (found["pid"], job["trigger"]) == (running.process.pid, "untuned")
            assert "waiting: it has no tuning; an engine is serving a request" in kogtune("status").stdout

            reload("metrics_prot = 1", "error: Keeping the old settings")
            assert 'kogtune_due{trigger="untuned"} 1.0' in metrics()
            [info] = (line for line in metrics().splitlines() if line.startswith("kogtune_tuning_info"))
            assert 'config_source="default"' in info and 'backend="torch"' in info
            assert running.status().items[0].subject == job["subject"]
        assert not any("libtorch" in area.path for area in psutil.Process(running.process.pid).memory_maps())

        running.until(lambda: is_tuning(running))
        workers = running.workers()
        running.process.terminate()
        assert running.process.wait() == 0
        assert ended(workers)
        assert running.log().endswith("info: Stopped.\n")
    assert kogtune_json("status")["running"] is False


@pytest.mark.slow
def test_a_full_disk_in_a_job_is_a_clear_failure_that_backs_off_and_loses_nothing(model, db, probed):
    request = DeviceLocks(Store().folder, "cpu")
    request.show(LockKind.BUSY)
    with daemon("--model", model("tiny"), "--device", "cpu") as running:
        running.until_all("waiting")
        before = db.read_bytes()
        resource.prlimit(running.process.pid, resource.RLIMIT_FSIZE, (len(before) // 2, len(before) // 2))
        request.close()
        status = running.until_all("failed")
        assert f"can't write the store {db}" in status.items[0].waiting
        assert "the next try is 60s later" in running.log()
        assert (status.jobs["failed"], db.read_bytes()) == (1, before)


def test_a_model_folder_that_appears_after_the_start_is_found(model, config, tmp_path, probed, jobs_in_process):
    def states():
        running.cycle()
        return [(job.state, job.trigger) for job in running._publisher.status.items]

    file = config("models = [{model='./mounted/later', device='cpu'}]")
    with DeviceLocks(Store().folder, "cpu").busy(), loop.Daemon(Store(), lambda: load(file, [], {})) as running:
        assert states() == [("failed", None)]
        shutil.copytree(model("tiny"), tmp_path / "mounted/later")
        assert states() == [("waiting", "untuned")]


def test_a_new_host_is_probed_before_its_models_are_tuned(model, jobs_in_process, monkeypatch):
    monkeypatch.setattr("kogtune.daemon.survey.host_devices", lambda: [identify("cpu")])
    with loop.Daemon(Store(), lambda: Settings(models=[{"model": str(model("tiny")), "device": "cpu"}])) as running:
        running.cycle()
        status = running._publisher.status
    assert (status.jobs["probed"], status.items[-1].waiting) == (1, "the probe comes first")
    assert survey([], Store()).unprobed == ()


def test_an_unwritable_store_is_refused_at_the_start(kogtune, db, probed):
    db.chmod(0o444)
    before, result = db.read_bytes(), kogtune("daemon")
    assert (result.exit_code, db.read_bytes()) == (1, before)
    assert f"{db} is read-only" in result.stderr
    assert "can't write in" in kogtune("daemon", "--db", db / "below a file").stderr


@pytest.mark.usefixtures("jobs_in_process")
def test_once_fails_for_a_model_that_the_operator_named_but_not_for_one_that_an_engine_ran(edited, kogtune, probed):
    Engine(folder := edited("tiny"), "cpu")
    (folder / "config.json").unlink()
    result = kogtune("daemon", "--once")
    assert result.exit_code == 0
    assert f"skipped: {folder} has no config.json" in result.stdout
    result = kogtune("daemon", "--once", "--model", "shape:nothing")
    assert result.exit_code == 1
    assert "failed: there is no shape named 'nothing'" in result.stdout


def test_status_with_no_daemon_says_what_is_due(model, config, kogtune_json):
    target = resolve(Options(model("tiny"), "cpu"))
    Store().add_tuning(Tuning(target.key(48), {"threads": 1, "compute_dtype": "bfloat16"}, 48, 2.0, 1.0, "older"))
    found = kogtune_json("status", "--config", config(f"models = [{{model='{model('tiny')}', device='cpu'}}]"))
    assert [(job["trigger"], job["waiting"]) for job in found["items"][-2:]] == [
        ("hardware", "no daemon is running"),
        ("driver", "no daemon is running"),
    ]


def test_a_search_on_fewer_layers_resumes_and_its_winner_serves_the_whole_model(edited, kogtune_json, probed):
    folder = edited("llama2", num_hidden_layers=5)  # it has weights for 2 layers, but the search uses random ones
    [state] = survey([Deployment(str(folder), "cpu")], Store()).states.values()
    assert list(state.needed_bytes) == [None, 4, 2]
    assert list(state.needed_bytes.values()) == sorted(set(state.needed_bytes.values()), reverse=True)
    two_layer_key = resolve(Options(folder, "cpu", layers=2)).key(48)
    Store().add_trial(two_layer_key, earlier := Trial({"threads": 1, "compute_dtype": "bfloat16"}, 48, "ok", 1.0))
    lease = DeviceMonitor(Store().folder, state.devices).lease(processes=2)
    assert "on 2 layers" in jobs.tune(Store().path, lease, state.deployment, 2, Settings(trials=2)).detail
    assert (Store().trials(state.key), Store().trials(two_layer_key)[:-1]) == ([], [earlier])
    found = kogtune_json("lookup", folder, "--device", "cpu")
    assert (found["source"], found["reason"][-22:]) == ("tuned", "48, on 2 of its layers")


def test_a_job_that_is_preempted_before_storing_anything_backs_off(model, monkeypatch, probed):
    settings = Settings(models=[{"model": str(model("tiny")), "device": "cpu"}], quiet=100)
    clock, tries = SimpleNamespace(monotonic=lambda: clock.now, time=time.time, process_time=time.process_time), []

    def run_in_process(_daemon, _preemption, _timeout_s, function, *arguments):
        return survey(*arguments) if function == "survey.survey" else Preempted("an engine became busy")

    monkeypatch.setattr(loop, "time", clock)
    monkeypatch.setattr(loop.Daemon, "_run_in_process", run_in_process)
    with loop.Daemon(Store(), lambda: settings) as running:
        for clock.now in range(0, 3000, 50):
            tries += [clock.now] * (running.cycle() == 0)
        assert "preempted before it stored" in running._publisher.status.items[0].waiting
    assert tries == [0, 100, 300, 700, 1500, 2400]


def test_once_succeeds_when_a_job_only_has_to_wait(model, config, kogtune_json, monkeypatch, probed, jobs_in_process):
    monkeypatch.setattr(loop, "_COOLING_S", 0)
    with DeviceLocks(Store().folder, "cpu").busy():
        named = "--model", model("tiny"), "--device", "cpu"
        [job] = kogtune_json("daemon", "--once", "--config", config("quiet = 0.1"), *named)["items"]
    assert (job["state"], job["waiting"]) == ("waiting", "an engine is serving a request")


def test_a_survey_does_not_contact_the_hub_for_a_cached_model(model, monkeypatch, tmp_path):
    cached = tmp_path / "models--an--id"
    shutil.copytree(model("tiny"), cached / "snapshots" / "abc")
    (cached / "refs").mkdir()
    (cached / "refs" / "main").write_text("abc")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: pytest.fail("asked the Hub"))
    assert len(survey([Deployment("an/id", "cpu")], Store()).states) == 1


def test_a_status_that_cannot_be_written_is_logged_once_and_leaves_no_stale_one(monkeypatch, caplog, warnings):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    Store().folder.mkdir()
    status_publisher = publisher.StatusPublisher(Store().folder)
    status_publisher.show("first", [])
    monkeypatch.setattr(publisher, "publish", full)
    status_publisher.show("second", [])
    status_publisher.show("third", [])
    assert ["No space left" in entry.getMessage() for entry in caplog.records] == [True]
    assert not list(Store().folder.iterdir())


def test_under_journald_a_record_is_one_line_with_its_priority_and_no_time(monkeypatch, tmp_path):
    with (tmp_path / "journal").open("w") as stream:
        monkeypatch.setattr(sys, "stderr", stream)
        monkeypatch.setenv("JOURNAL_STREAM", "{0.st_dev}:{0.st_ino}".format(os.fstat(stream.fileno())))
        record = logging.makeLogRecord({"levelno": logging.ERROR, "msg": "a model's\n<0>name"})
        assert _ServiceLog().format(record) == "<3>a model's <0>name"


@pytest.mark.gpu
def test_on_a_nearly_full_gpu_the_daemon_tunes_fewer_layers_and_yields_to_another_process(config, probed):
    engine = Engine("shape:qwen3-1.7b", max_context=1024)
    ids, default, weights = list(range(24)), engine._core.backend.config, engine._core.backend._model.ranks[0].weights
    yardstick = Yardstick.measure(engine._core.target.placement.spec, [weights], ids, prefilled=0)
    torch.cuda.empty_cache()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - (15 << 29), dtype=torch.uint8, device="cuda")
    holds = [sys.executable, "-c", "import torch; print(flush=True); input(); torch.zeros(1, device='cuda'); input()"]
    with (
        subprocess.Popen(holds, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other_process,
        daemon("--config", config("quiet = 0.2\ntrials = 12")) as running,
    ):
        other_process.stdout.readline()
        running.until(lambda: is_tuning(running) and trials())
        other_process.stdin.write(b"\n")
        other_process.stdin.flush()
        assert "held by another process" in running.until_all("waiting").items[0].waiting
        assert running.status().jobs["void"] == 1
        other_process.kill()
        running.until(lambda: ": done; " in running.log())
        running.until(lambda: engine.generate(ids, 64).config_source == "tuned", period_s=0)
        print(log := running.log())
    [tuning] = Store().current_tunings()
    assert tuning.layers < 28
    assert asdict(engine._core.backend.config) == tuning.config
    assert (engine._core.backend.config != default) == ("a new config wins" in log)
    assert yardstick.problem(engine.logits(ids)) is None
    del ballast
    torch.cuda.empty_cache()
