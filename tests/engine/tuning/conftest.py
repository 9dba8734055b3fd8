"""Stand-ins that let a test resolve, tune and look up a model on GPUs, without loading it."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from kogtune.db.records import Trial
from kogtune.engine.loader import target
from kogtune.engine.parallel import devices
from kogtune.probes.readings import Wiring
from kogtune.tuner import weight_formats


@pytest.fixture
def gpus(host, monkeypatch, nothing_shipped):
    """Give the host four H100s, each with 40 GiB free."""

    def find_device(name):
        return real_find(name) if name == "cpu" else host.devices[int(str(name or 0)[-1])]

    real_find = devices.find_device
    monkeypatch.setattr(devices, "wiring", lambda *_: Wiring("NVSwitch"))
    monkeypatch.setattr(target, "free_bytes", lambda device: 40 << 30)
    monkeypatch.setattr(weight_formats, "total_bytes", lambda device: 80 << 30)
    for module in ("engine.parallel.devices", "daemon.survey", "tuner.sites"):
        monkeypatch.setattr(f"kogtune.{module}.host_devices", lambda: host.devices)
    for module in (devices, target):
        monkeypatch.setattr(module, "find_device", find_device)


@pytest.fixture
def instant_trials(monkeypatch):
    """Make every trial pass at 8,000 tokens/s, without running it."""

    def executor(context, **_):
        def run(config):
            return Trial(config, context, "ok", 8000.0)

        return nullcontext(
            SimpleNamespace(batch_size=1, run=run, check=run, try_batch=lambda configs: map(run, configs))
        )

    monkeypatch.setattr("kogtune.tuner.sites.LocalExecutor", executor)
