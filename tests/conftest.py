"""Fixtures and markers that all the tests share."""

import gc
import json
import logging
import shutil
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import transformers
from click.testing import CliRunner
from hypothesis import settings

from kogtune.cli import main
from kogtune.engine.loader.checkpoint import Checkpoint
from kogtune.engine.loader.target import Options, resolve
from kogtune.probes.identity import host_devices
from tests.support import checkpoints, laneformers
from tests.support.browsers import browser, chromium  # noqa: F401 (fixtures)
from tests.support.hosts import host  # noqa: F401 (a fixture)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def pytest_collection_finish():
    gc.freeze()  # otherwise every full garbage collection walks all of torch and transformers


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if item.get_closest_marker("hopper") and not host_devices()[0].is_hopper:
        pytest.skip("needs an H100 or H200")


@pytest.fixture(autouse=True)
def db(tmp_path, monkeypatch):
    """Give each test its own store, so that none touches the user's."""
    path = tmp_path / "store.duckdb"
    monkeypatch.setenv("KOGTUNE_DB", str(path))
    return path


@pytest.fixture(scope="session", autouse=True)
def small_cpu_probe():
    """Shrink the CPU probe's 1 GiB buffer, which dozens of tests would each fill. Subprocesses keep the real size."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kogtune.probes.cpu._BUFFER_BYTES", 32 << 20)
        yield


@pytest.fixture
def nothing_shipped(monkeypatch):
    """Hide the tunings that ship with kogtune."""
    for module in ("engine.tuning.selection", "fleet.history"):
        monkeypatch.setattr(f"kogtune.{module}.shipped_tunings", list)


@pytest.fixture
def trials_in_process(monkeypatch):
    """Run a tuning's trials in this process, which saves the seconds that a worker takes to import torch."""

    def worker(set_up):
        runner = cache(set_up)
        return SimpleNamespace(
            start=runner,
            call=lambda _timeout_s, *arguments, **named: runner()(*arguments, **named),
            stop=runner.cache_clear,
            close=runner.cache_clear,
        )

    monkeypatch.setattr("kogtune.tuner.executor.Worker", worker)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(params=[pytest.param("hopper", marks=pytest.mark.hopper), "portable"])
def backend(request):
    """Run a GPU test once for each monokernel backend."""
    return request.param


@pytest.fixture
def loaded():
    """`loaded(folder, name, device, key=value)` returns a loaded backend, with those changes to its default config.

    A list of devices shards the model, with one rank for each entry.
    """

    def load(folder, name, device=None, rehearsal=None, max_batch=1, speculate="off", **changes):
        where = {"devices" if isinstance(device, list) else "device": device}
        options = Options(folder, backend=name, rehearsal=rehearsal, max_batch=max_batch, speculate=speculate, **where)
        target = resolve(options)
        backend, _ = target.load()
        backend.configure(replace(backend.default_config(target.placement), **changes))
        return backend

    return load


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """`model(name)` returns the folder of a test checkpoint. Tests share it, so don't change it."""

    @cache
    def folder(name, dtype=torch.bfloat16):
        path = tmp_path_factory.mktemp(name)
        if name == "real":
            return checkpoints.cut_smollm2(path)
        if name == "talker":
            return checkpoints.talker(path)
        if name in laneformers.CONFIGS:
            return laneformers.write(path, laneformers.CONFIGS[name])
        return checkpoints.build(path, checkpoints.EVERY[name], dtype)

    return folder


@pytest.fixture(scope="session")
def quantized(tmp_path_factory):
    """`quantized(name)` returns a checkpoint from tests/support/schemes.py. Tests share it, so don't change it."""
    from tests.support import schemes  # only the tests that use it need compressed-tensors

    return cache(lambda name: schemes.write(tmp_path_factory.mktemp(name), name))


@pytest.fixture
def edited(model, tmp_path):
    """`edited(name, key=value)` returns a copy of a checkpoint with its config changed. Passing `...` removes a key."""

    def copy(name, **changes):
        folder = shutil.copytree(model(name), tmp_path / "edited", dirs_exist_ok=True)
        config = json.loads((folder / "config.json").read_text()) | changes
        (folder / "config.json").write_text(
            json.dumps({key: value for key, value in config.items() if value is not ...})
        )
        return folder

    return copy


@pytest.fixture
def kogtune():
    """`kogtune(*arguments)` runs the command in this process, and returns click's result."""
    return lambda *arguments: CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def kogtune_json(kogtune):
    """`kogtune_json(*arguments)` runs the command with --json, checks that it succeeds, and returns the JSON."""

    def run(*arguments):
        result = kogtune(*arguments, "--json")
        assert result.exit_code == 0, result.stderr
        return json.loads(result.stdout)

    return run


@pytest.fixture
def refused(kogtune, monkeypatch):
    """`refused(*arguments)` checks that the command fails before it loads weights, and returns its one error line."""
    monkeypatch.setattr(Checkpoint, "load_weights", lambda *_: pytest.fail("loaded the weights"))

    def run(*arguments):
        result = kogtune(*arguments)
        assert (result.exit_code, result.stdout) == (1, "")
        [line] = result.stderr.splitlines()
        return line

    return run


@pytest.fixture
def warnings(caplog, monkeypatch):
    """`warnings()` returns the warnings that kogtune has logged so far."""
    log = logging.getLogger("kogtune")
    monkeypatch.setattr(log, "handlers", [])  # undo the CLI's logging set-up
    monkeypatch.setattr(log, "propagate", True)
    return lambda: [
        entry.getMessage() for entry in caplog.records if entry.name == "kogtune" and entry.levelname == "WARNING"
    ]
