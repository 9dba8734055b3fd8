"""`kogtune doctor` on this host, and with each thing broken."""

import json
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from kogtune import doctor
from kogtune.engine.backends.torch_backend import TorchBackend
from kogtune.engine.errors import KogtuneError
from kogtune.engine.worker import Crashed, Hung
from kogtune.probes.readings import Usage
from tests.support.builds import CARDS


@pytest.fixture
def examine(kogtune, monkeypatch):
    """`examine(decode)` returns the checks by name. `decode` stands in for the worker's run of a kernel."""

    def run(decode=lambda _: ("hopper", None)):
        worker = SimpleNamespace(call=lambda _timeout_s, address: decode(address), close=lambda: None)
        monkeypatch.setattr(doctor, "Worker", lambda _: worker)
        result = kogtune("doctor", "--json")
        checks = {check["name"]: check for check in json.loads(result.stdout)["checks"]}
        assert result.exit_code == any(check["result"] == "fail" for check in checks.values())
        assert all(bool(check["advice"]) == (check["result"] != "ok") for check in checks.values())
        return checks

    return run


@pytest.fixture
def gpu(monkeypatch):
    """Give the host an idle H100, and return a list that holds its usage."""
    usages = [Usage(used_bytes=0, busy_percent=0, processes=0)]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(doctor, "find_device", lambda _: CARDS["sm_90"])
    monkeypatch.setattr(doctor, "usage_reader", lambda _: nullcontext(lambda: usages))
    return usages


def test_this_host_runs_a_kernel_and_no_store_is_made(kogtune_json, db):
    found = kogtune_json("doctor")
    assert {check["result"] for check in found["checks"] if check["name"].startswith(("kernel", "store"))} == {"ok"}
    assert found["versions"]["torch backend"] == TorchBackend.version()
    assert not list(db.parent.iterdir())


def test_wrong_logits_fail(examine, monkeypatch):
    usual = TorchBackend.logits
    monkeypatch.setattr(TorchBackend, "logits", lambda *arguments: usual(*arguments) * 1.1)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    check = examine(doctor._decode)["kernel cpu"]
    assert check["result"] == "fail" and "torch is wrong" in check["detail"]


@pytest.mark.parametrize("error", [Crashed("status -11"), Hung("no answer"), KogtuneError("couldn't start")])
def test_a_kernel_that_dies_fails_with_its_cause(examine, gpu, error):
    check = examine(Mock(side_effect=error))["kernel cuda:0"]
    assert (check["result"], check["detail"]) == ("fail", str(error))


@pytest.mark.parametrize(("gpus", "result"), [(0, "warn"), (1, "fail")])
def test_tritons_tools_are_needed_only_with_a_gpu(examine, gpu, monkeypatch, tmp_path, gpus, result):
    (tmp_path / "file").touch()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(doctor.sysconfig, "get_path", lambda *_: str(tmp_path))
    checks = examine()
    assert [checks[name]["result"] for name in ("compiler", "headers", "cache")] == [result] * 3


def test_a_gpu_that_torch_cant_open_fails_and_the_cpu_is_still_checked(examine, gpu, monkeypatch):
    monkeypatch.setattr(doctor, "find_device", Mock(side_effect=KogtuneError("too old; install a newer driver")))
    checks = examine()
    assert (checks["driver"]["result"], checks["driver"]["advice"]) == ("fail", "install a newer driver")
    assert "kernel cpu" in checks


def test_a_gpu_that_cant_be_seen_idle_warns(examine, gpu):
    assert examine()["idle cuda:0"]["result"] == "ok"
    gpu[0] = Usage()
    check = examine()["idle cuda:0"]
    assert check["result"] == "warn" and "NVML" in check["advice"]


def test_a_damaged_store_fails_and_is_left_alone(examine, db):
    db.write_bytes(b"not a database")
    assert examine()["store"]["result"] == "fail"
    assert db.read_bytes() == b"not a database"
