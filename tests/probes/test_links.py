"""The link probes and the detection of slow links, on a fake host with four GPUs."""

import os
from dataclasses import replace

from kogtune import probing
from kogtune.db.store import Store
from kogtune.probes import links
from kogtune.probes.readings import Attachment
from kogtune.probes.results import Figure, Skipped


def measured(host):
    found = probing.probe_links(host.devices, Store())
    assert probing.latest_links(Store()).record == found
    results = {(link.source, link.target): list(vars(link).values())[3:] for link in found.every}
    return found, {route: [getattr(it, "median", None) or it.reason for it in row] for route, row in results.items()}


def test_every_direction_of_every_pair_gets_every_figure(host):
    found, figures = measured(host)
    assert (len(found.peers), len(found.host), found.slow, found.all_reduce.words) == (12, 8, (), 2048)
    assert figures["cuda:3", "cuda:1"] == figures["cuda:1", "cuda:3"] == [300, 280, 290, 289, 270, 2]
    assert figures["cuda:2", "host"] == [55, 35, 45, "the host runs no kernel", 25, 3]
    assert figures["host", "cuda:2"] == [54, 34, "the host runs no kernel", 44, 24, 3]


def test_a_single_gpu_gets_only_its_host_link_measured(host, kogtune):
    del host.devices[1:]
    found, figures = measured(host)
    assert found.peers == found.all_reduce == Skipped("only one GPU is visible")
    assert set(figures) == {("cuda:0", "host"), ("host", "cuda:0")}
    assert "only one GPU is visible" in kogtune("probe").stdout


def test_links_much_slower_than_the_others_are_reported(host, kogtune):
    host.slow = {("cuda:2", "cuda:0"), ("host", "cuda:3")}
    peer, from_host = measured(host)[0].slow
    assert peer.startswith("cuda:2 to cuda:0 is well below its peers: copy engine 75.0 GB/s against 300.0")
    assert from_host.startswith("host to cuda:3")
    printed = kogtune("probe").stdout
    assert all(words in printed for words in (peer, "NVSwitch, 18 x NVLink 4.0", "all-reduce"))


def test_kernels_are_skipped_on_a_broken_or_non_peer_link_and_the_other_links_are_measured(host, monkeypatch):
    host.loners, host.broken = {"cuda:3"}, {("cuda:0", "cuda:1")}
    monkeypatch.setattr(probing, "all_reduce_in_subprocess", lambda *_: 1 / 0)
    found, figures = measured(host)
    assert figures["cuda:0", "cuda:3"] == [300, 280, *["no peer access"] * 4]
    assert figures["cuda:0", "cuda:1"] == [*["failed: the data arrived damaged"] * 2, *[links._COPY_FAILED.reason] * 4]
    assert figures["cuda:1", "cuda:0"][0] == figures["cuda:1", "cuda:2"][0] == 300
    assert found.all_reduce == Skipped("failed: division by zero")


def test_a_host_link_is_measured_from_its_gpus_numa_node(host, monkeypatch, tmp_path):
    allowed, seen = os.sched_getaffinity(0), []
    (tmp_path / "node1" / f"cpu{max(allowed)}").mkdir(parents=True)
    monkeypatch.setattr(links, "_NUMA_NODES", tmp_path)
    monkeypatch.setattr(links, "attachment", lambda device: Attachment({"cuda:1": 1, "cuda:2": 7}.get(device.address)))
    monkeypatch.setattr(links.flags, "with_host", lambda gpu: seen.append(os.sched_getaffinity(0)) or Figure(3.0, 0))
    measured(host)
    assert seen == [allowed, {max(allowed)}, allowed, allowed]


def test_links_that_can_no_longer_be_probed_are_a_change(host, kogtune_json, monkeypatch):
    kogtune_json("probe")
    monkeypatch.setattr(probing, "measure_links", lambda *_: 1 / 0)
    result = kogtune_json("probe")
    assert len(result["devices"]) == 4
    assert [change["now"] for change in result["link_changes"]["found"]] == ["failed: division by zero"]


def test_changes_match_cards_by_uuid_when_their_indices_change(host, kogtune_json):
    host.slow = {("cuda:0", "cuda:1")}
    kogtune_json("probe")
    host.devices = [replace(device, uuid=f"uuid-{3 - index}") for index, device in enumerate(host.devices)]
    host.slow = {("cuda:3", "cuda:2")}
    assert kogtune_json("probe")["link_changes"]["found"] == []
    host.slow = set()
    first, *rest = kogtune_json("probe")["link_changes"]["found"]
    assert first == {"what": "cuda:3 to cuda:2: Copy engine, GB/s", "before": 75, "now": 300}
    assert all(change["what"].startswith("cuda:3 to cuda:2") for change in rest)


def test_the_report_has_the_whole_matrix(host, kogtune, tmp_path):
    kogtune("probe")
    kogtune("report", "-o", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert [page.count(f">{rate}</td>") for rate in ("300.0", "55.0", "54.0")] == [12, 4, 4]
