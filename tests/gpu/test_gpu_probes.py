"""The probes on a real GPU. These tests check that the results are complete and plausible, and assert no speed."""

from dataclasses import replace

import pytest
import torch

from kogtune.probes import links
from kogtune.probes.gpu import barriers, flags, locality, transfers
from kogtune.probes.gpu.harness import Gpu
from kogtune.probes.identity import host_devices
from kogtune.probes.results import Figure, Skipped
from kogtune.probing import all_reduce_in_subprocess
from tests.support.checkpoints import random_ids

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu():
    return Gpu(host_devices()[0], quick=True)


def figures(link):
    return {name: result for name, result in vars(link).items() if isinstance(result, Figure | Skipped)}


def test_every_probe_gives_figures_and_the_report_shows_them(kogtune, kogtune_json, tmp_path):
    result = kogtune_json("probe", "--quick")
    found = result["devices"][0]
    assert not [name for name, part in found.items() if isinstance(part, dict) and "reason" in part]
    cases = {(cost["protocol"], cost["loaded"]) for cost in found["sync"]}
    assert cases == {(protocol, loaded) for protocol in barriers.PROTOCOLS for loaded in (False, True)}
    assert all("median" in link["flag_round_trip_us"] for link in result["links"]["host"])
    assert ("reason" in result["links"]["peers"]) == (len(result["devices"]) == 1)
    assert kogtune_json("lookup", "shape:qwen3-32b")["prediction"]["limit"] == "stream"
    assert kogtune("report", "-o", tmp_path / "page.html").exit_code == 0
    assert "Link matrix" in (tmp_path / "page.html").read_text()


@pytest.mark.hopper
def test_timing_finds_the_halves_of_l2_and_their_granule(gpu):
    found = locality.measure(gpu)
    assert (len(found.groups), found.granule_bytes) == (2, 4096), found.evidence
    assert sum(len(group.sites) for group in found.groups) == gpu.units


def test_the_pair_kernels_run_with_both_ends_on_one_card(gpu):
    there, back = links.measure_pair(gpu, Gpu(gpu.device, quick=True))
    for link in (there, back):
        assert all(isinstance(result, Figure) for result in figures(link).values()), link
    assert there.wiring.kind == "same card"


def test_every_pair_of_gpus():
    if len(devices := host_devices()) < 2:
        pytest.skip("needs two GPUs")
    found = links.measure_links(devices, True, lambda: all_reduce_in_subprocess(devices, True))
    assert len(found.peers) == len(devices) * (len(devices) - 1)
    results = [found.all_reduce, *(result for link in found.peers for result in figures(link).values())]
    assert {result.reason for result in results if isinstance(result, Skipped)} <= {"no peer access"}


def test_the_all_reduce_runs_in_its_own_process(gpu):
    assert all_reduce_in_subprocess([gpu.device], quick=True).words == 2048


def test_a_transfer_that_loses_a_word_gives_no_figure(gpu):
    flow = transfers.Flow(gpu, gpu, gpu, by_kernel=True)
    flow._sent[12345] = 0
    with pytest.raises(RuntimeError, match="damaged"):
        transfers.rates([flow])


def test_a_flag_that_nobody_answers_is_an_error(gpu):
    end = flags._Endpoint(gpu)
    end.start(gpu.zeros(32), gpu.zeros(32), initiates=True)
    with pytest.raises(RuntimeError, match="no answer"):
        end.round_trip_us()


@pytest.mark.hopper
def test_near_far_and_shared_buffers_give_the_same_bits(model, loaded, backend):
    kernel, ids = loaded(model("wide"), backend, split_positions=64), random_ids(300, 512)
    expected, placed = kernel.logits(ids), replace(kernel.config, copies=2)
    for far in (False, True):
        kernel.configure(placed, far)
        assert kernel.config == placed
        assert torch.equal(kernel.logits(ids), expected)
