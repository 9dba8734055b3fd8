"""A fake host with four H100s."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from kogtune import probing
from kogtune.probes import identity, links
from kogtune.probes.gpu.harness import Gpu
from kogtune.probes.readings import Attachment, Wiring
from kogtune.probes.results import AllReduce, Figure
from tests.support import recorded


@pytest.fixture
def host(monkeypatch):
    """Replace the GPU and link probes with fakes.

    Each rate encodes how it was measured. It is 300 GB/s between GPUs and 55 to or from the host, less 10 for a copy by
    a kernel, 1 if the target starts the copy, and 20 if both directions run at once. A test may add (source, target)
    routes to `slow` or `broken`, and the addresses of GPUs that have no peer access to `loners`.
    """
    probe = recorded.probe("h100")
    devices = [replace(probe.device, address=f"cuda:{index}", uuid=f"uuid-{index}") for index in range(4)]
    host = SimpleNamespace(devices=devices, slow=set(), broken=set(), loners=set())

    def rate(flow, together):
        source, target, driver, by_kernel = flow
        route = links._name(source), links._name(target)
        if route in host.broken:
            raise RuntimeError("the data arrived damaged")
        full = (300 if source and target else 55) - 10 * by_kernel - (driver is target) - 20 * together
        return Figure(full / 4 if route in host.slow else full, 0.01)

    monkeypatch.setattr(links, "Flow", lambda source, target, driver, by_kernel: (source, target, driver, by_kernel))
    monkeypatch.setattr(links.transfers, "rates", lambda flows: [rate(flow, len(flows) > 1) for flow in flows])
    monkeypatch.setattr(links.flags, "between_gpus", lambda *_: Figure(2.0, 0.01))
    monkeypatch.setattr(links.flags, "with_host", lambda *_: Figure(3.0, 0.01))
    monkeypatch.setattr(links, "probing", lambda device, quick: nullcontext(Gpu(device, quick)))
    monkeypatch.setattr(links, "wiring", lambda *_: Wiring("NVSwitch", "18 x NVLink 4.0", True))
    monkeypatch.setattr(links, "attachment", lambda device: Attachment(0, "gen 5 x16"))
    monkeypatch.setattr(Gpu, "preload", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda *pair: not host.loners & set(pair))
    monkeypatch.setattr(identity, "host_devices", lambda: host.devices)
    monkeypatch.setattr(probing, "measure", lambda device, quick: probe.found)
    monkeypatch.setattr(probing, "all_reduce_in_subprocess", lambda *_: AllReduce(2048, Figure(8.0, 0.01)))
    return host
