"""Tuning on real Ray clusters on loopback. Each coordinator is a process, as Ray reads its settings only once."""

import json
import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import psutil
import pytest

from kogtune.db.records import Trial
from kogtune.db.store import Store
from kogtune.engine.backends.hopper import HopperBackend
from kogtune.engine.loader.target import Options, resolve
from kogtune.tuner import cluster
from kogtune.tuner.ray_client import environment_for_own_cluster
from kogtune.tuner.tune import tune
from tests.support import recorded
from tests.support.servers import until

needs_ray = pytest.mark.skipif(not find_spec("ray"), reason="needs kogtune[ray]")
SITE = Path(__file__).parents[1] / "support/ray_site"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def kill_tree(process):
    with suppress(psutil.NoSuchProcess):
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


@contextmanager
def started(*command, env, **popen):
    env = env | {"PYTHONPATH": os.pathsep.join(filter(None, (str(SITE), env.get("PYTHONPATH"))))}
    with subprocess.Popen([sys.executable, "-P", *map(str, command)], env=env, text=True, **popen) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_tree(process)


@pytest.mark.slow
@needs_ray
def test_a_node_that_dies_in_a_trial_costs_nothing_else_and_another_version_is_left_out(model, tmp_path, db):
    folder, in_trial = shutil.copytree(model("llama2"), tmp_path / "model"), tmp_path / "in-trial"
    (folder / "model.safetensors").unlink()  # no worker needs the weights
    with ExitStack() as running:
        env = os.environ | running.enter_context(environment_for_own_cluster()) | {"OMP_NUM_THREADS": "2"}
        env |= {"RAY_TMPDIR": running.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        head = running.enter_context(started(SITE.with_name("ray_cluster.py"), in_trial, env=env, **pipes))
        address = next(line.strip() for line in head.stdout if line.startswith("127.0.0.1:"))
        command = "-m", "kogtune", "tune", folder, "--cluster", address, "--trials", 2, "--json"
        coordinator = running.enter_context(started(*command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE))
        until(lambda: in_trial.exists() or coordinator.poll() is not None, 300)
        sockets = (it for one in psutil.Process(head.pid).children(recursive=True) for it in one.net_connections())
        hosts = {end.ip.removeprefix("::ffff:") for it in sockets for end in (it.laddr, it.raddr) if end}
        print("kill it", file=head.stdin, flush=True)
        output, log = coordinator.communicate(timeout=300)
    assert coordinator.returncode == 0, log
    assert hosts <= {"127.0.0.1", "::1"}
    assert "its kernel version is another" in log and "Going on without" in log
    assert json.loads(output)["new_trials"] == {"ok": 2}
    [tuning] = Store().current_tunings()
    assert tuning.key == resolve(Options(model("llama2"), "cpu")).key(tuning.context)


@pytest.mark.slow
@needs_ray
def test_a_local_cluster_tunes_each_model_and_a_second_run_goes_on(model):
    def searches(*models):
        command = "-m", "kogtune", "tune", *models, "--cluster", "local", "--trials", 1, "--quantize", "int4", "--json"
        with started(*command, env=os.environ, stdout=subprocess.PIPE) as process:
            return [(it["model"], it["trials"]) for it in json.loads(process.communicate(timeout=400)[0])["searches"]]

    first, second = str(model("llama2")), str(model("qwen3"))
    assert searches(first) == [(first, 1)]
    assert searches(first, second) == [(first, 2), (second, 1)]


@pytest.mark.parametrize("address", ["nowhere", "127.0.0.1:99999", "127.0.0.1:{}"])
def test_an_address_with_no_cluster_is_refused(model, refused, address):
    assert "can't join the Ray cluster" in refused("tune", model("tiny"), "--cluster", address.format(free_port()))


def test_a_coordinator_with_no_gpu_searches_once_for_each_kind_of_card(monkeypatch, nothing_shipped):
    def worker(card):
        probed, ran = recorded.probe(card), []
        actor = SimpleNamespace(ran=ran, probe=SimpleNamespace(remote=lambda: probed.found))
        return cluster._Remote(card, actor, cluster._Description(16, probed.device, kernels, True), 1)

    def executor(remote, work, _target):
        def run(config):
            remote.actor.ran.append(resolve(work.options, check_memory=False).key(160).hardware)
            return Trial(config, 160, "ok", 1000.0)

        return nullcontext(SimpleNamespace(batch_size=2, run=run, check=run, try_batch=lambda batch: map(run, batch)))

    kernels = {"hopper": HopperBackend.version()}
    monkeypatch.setattr(cluster, "wait_for", lambda value: value)
    monkeypatch.setattr(cluster, "_RemoteExecutor", executor)
    sites = cluster.Cluster(workers := [worker("h100"), worker("h200"), worker("h100")])
    searches = sites.options_to_tune(Options("shape:llama-3.2-1b"), Store())
    tunings = [tune(options, Store(), 6, 60, None, None, sites).tuning for options in searches]
    hardware = [it.description.device.hardware.key for it in workers]
    assert [(it.key.backend, it.key.hardware) for it in tunings] == [("hopper", kind) for kind in hardware[:2]]
    assert [set(it.actor.ran) for it in workers] == [{kind} for kind in hardware]


@needs_ray
def test_the_engine_the_server_and_the_daemon_never_import_ray():
    modules = "kogtune.api", "kogtune.cli.serve", "kogtune.daemon.loop", "kogtune.daemon.jobs", "kogtune.daemon.survey"
    script = f"import sys, {', '.join(modules)}; print({{'ray', 'kogtune.tuner.ray_client'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-P", "-c", script], text=True) == "set()\n"


def test_without_ray_only_the_cluster_is_refused(model, refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    assert "install kogtune[ray]" in refused("tune", model("tiny"), "--cluster", "local")
    assert "no shape named" in refused("tune", model("tiny"), "shape:misspelt")
    assert not Store().exists()
