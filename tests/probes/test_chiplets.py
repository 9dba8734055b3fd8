"""Finding chiplets in timings, and building route tables from the result."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kogtune.kernels.common.sync.routes import RouteShape
from kogtune.kernels.hardware import PAGE_WORDS
from kogtune.kernels.vendor import HOPPER, SITES
from kogtune.probes.chiplets import Timings, describe_locality, find_chiplets
from kogtune.probes.results import Skipped
from tests.support import recorded

XCDS = np.arange(304) % 8
IOD_OF_XCD = np.array([0, 0, 1, 1, 2, 2, 3, 3])
HOPS = {"square": np.array([[0, 1, 1, 2], [1, 0, 2, 1], [1, 2, 0, 1], [2, 1, 1, 0]]), "all to all": 1 - np.eye(4)}


@pytest.mark.parametrize("card", ["h100", "h200"])
def test_recorded_hopper_timings_show_two_halves_and_a_4_kib_granule(card):
    found = describe_locality(recorded.atomics(card))
    assert (len(found.groups), found.granule_bytes) == (2, 4096)
    assert sorted(site for group in found.groups for site in group.sites) == list(range(132))
    assert found.far_cycles > 1.5 * found.near_cycles
    # Rows are sorted by group, so a column of the map changes shade where the groups meet, and only there.
    assert np.flatnonzero(np.diff([int(row[0], 16) > 7 for row in found.heat_map.rows])) == found.groups[0].units - 1


def test_shuffled_timings_show_no_structure():
    timings, rng = recorded.atomics("h100"), np.random.default_rng(0)
    assert describe_locality(replace(timings, cycles=rng.permuted(timings.cycles, axis=2))).groups == ()


@pytest.mark.parametrize("wiring", HOPS)
@pytest.mark.parametrize("granule", [512, 4096, 16384])
def test_8_xcds_on_4_iods_are_found_as_4_groups(wiring, granule):
    homes = np.random.default_rng(1).integers(0, 4, 1024 * 512 // granule).repeat(granule // 512)
    cycles = 240 + 90 * HOPS[wiring][IOD_OF_XCD[XCDS][:, None], homes]
    timings = recorded.made_up(cycles, XCDS, noise=15)
    found = describe_locality(timings)
    assert [(group.units, group.sites) for group in found.groups] == [(76, (xcd, xcd + 1)) for xcd in (0, 2, 4, 6)]
    assert found.granule_bytes == granule
    assert found.far_cycles - found.near_cycles > 80
    chiplets = find_chiplets(timings)
    assert (chiplets.homes.tolist(), chiplets.site_groups) == (homes.tolist(), dict(enumerate(IOD_OF_XCD)))


@pytest.mark.parametrize("seed", range(10))
def test_pure_noise_shows_no_structure(seed):
    found = describe_locality(recorded.made_up(np.full((132, 256), 400), range(132), noise=3.0 * seed + 1, seed=seed))
    assert (found.summary, found.groups, found.granule_bytes, found.near_cycles) == (
        "no structure seen",
        (),
        None,
        None,
    )
    assert "noise" in found.evidence


def test_constant_timings_show_no_structure():
    assert describe_locality(Timings(np.full((4, 8, 64), 300.0), np.arange(8), 512)).summary == "no structure seen"


@pytest.mark.parametrize("seed", range(5))
def test_one_die_with_smoothly_varying_distances_shows_no_chiplets(seed):
    rng = np.random.default_rng(seed)
    sms, slices = rng.uniform(0, 100, (128, 1)), rng.uniform(0, 100, 512)
    assert "no clear groups" in find_chiplets(recorded.made_up(200 + abs(sms - slices), range(128), noise=1)).reason


def test_noisy_timings_give_the_right_groups_or_none():
    outcomes = [find_chiplets(recorded.halves(132, 160, noise)) for noise in (10, 40, 80, 120, 160, 400, 2000)]
    assert [isinstance(outcome, Skipped) for outcome in (outcomes[0], outcomes[-1])] == [False, True]
    for outcome in outcomes:
        assert isinstance(outcome, Skipped) or outcome.groups.tolist() == [0, 1] * 66


@given(st.integers(1, 100_000), st.integers(2, 8), st.booleans(), st.integers(0, 99))
def test_a_route_table_gives_each_copy_pages_of_its_own_near_its_chiplet(words, copies, far, seed):
    shape, rng = RouteShape.holding(words, copies, HOPPER), np.random.default_rng(seed)
    homes = rng.permutation(np.arange(shape.workspace_words // PAGE_WORDS) % copies).tolist()
    groups = dict(enumerate(rng.integers(0, copies, 132).tolist()))
    table = shape.table(groups, homes, far)
    polled, moves = table[: SITES.value], np.reshape(table[SITES.value :], (copies, shape.pages))
    pages = moves // PAGE_WORDS + np.arange(shape.pages)
    assert shape.pages * PAGE_WORDS >= words
    assert len(set(pages.flat)) == pages.size
    assert pages.min() >= shape.pages
    assert (np.take(homes, pages) == np.arange(copies)[:, None]).all()
    assert set(polled) <= set(range(copies))
    assert all((polled[site] == group) != far for site, group in groups.items())
    assert shape.table(groups, [0] * len(homes)) is None
