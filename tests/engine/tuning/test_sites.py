"""Which of a host's GPUs a search uses."""

from contextlib import nullcontext

import pytest

from kogtune.bench.workload import Workload
from kogtune.engine.loader.target import Options, resolve
from kogtune.probes.readings import Usage
from kogtune.tuner import sites


@pytest.mark.parametrize(
    ("named", "used"),
    [({}, ["cuda:0", "cuda:3"]), ({"device": "cuda:0"}, ["cuda:0"]), ({"devices": "0,1"}, ["cuda:0"])],
)
def test_idle_twins_join_unless_the_caller_named_devices(gpus, monkeypatch, named, used):
    usages = {
        "cuda:1": Usage(processes=1, busy_percent=0),
        "cuda:2": Usage(),
        "cuda:3": Usage(processes=0, busy_percent=0),
    }
    monkeypatch.setattr(sites, "watching_usage", lambda it: nullcontext(lambda: usages[it.address]))
    monkeypatch.setattr(sites, "LocalExecutor", lambda make_runner, **_: resolve(make_runner.args[0]).placement.devices)
    options = Options("shape:llama-3.2-1b", max_context=160, **named)
    found = sites.ThisHost().for_search(sites.Work(options, Workload(32, 128), 60), resolve(options))
    assert [site.name for site in found] == used
    assert [site.executor for site in found] == [site.devices for site in found]
