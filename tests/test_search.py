"""The search and the confirmation, replayed on timings recorded from an H100 by record_timings.py."""

import json
import random
from dataclasses import asdict, replace
from pathlib import Path
from statistics import mean

import pytest

from kogtune.db.records import Trial
from kogtune.engine.backends.base import Placement
from kogtune.engine.backends.hopper import HopperBackend
from kogtune.engine.backends.portable import PortableBackend
from kogtune.engine.families import read_spec
from kogtune.engine.shapes import SHAPES
from kogtune.probes.identity import Device, Hardware, Unit
from kogtune.probes.results import Bandwidth, Measurements, Skipped, SyncCost
from kogtune.tuner import confirm
from kogtune.tuner.search import Search, identity
from kogtune.tuner.space import Space, hopper_space, portable_space, torch_space

RECORDED = json.loads((Path(__file__).parent / "data" / "timings.json").read_text())
PROBES = Measurements.from_json(RECORDED["probes"])
H100 = Device("cuda:0", "H100", "", None, Hardware(**RECORDED["probes"]["hardware"]), Unit(65536, 227 << 10))
PLACEMENT = Placement(read_spec(SHAPES["llama-3.2-1b"]), H100, 160, 80 << 30)
DEFAULT = asdict(HopperBackend.default_config(PLACEMENT))
VARIED = RECORDED["columns"][:-1]
SPEEDS = {identity(DEFAULT | dict(zip(VARIED, row, strict=True))): speed for *row, speed in RECORDED["rows"]}
BEST = max(SPEEDS.values())
NO_PROBES = replace(PROBES, bandwidth=Skipped("none"), sync=Skipped("none"))


def recorded_space(probes=PROBES):
    """The tuner's own space, cut to the configs that were recorded."""
    space = hopper_space(PLACEMENT, probes, RECORDED["context"])
    seen = set().union(*SPEEDS)
    choices = {
        name: tuple(value for value in values if (name, value) in seen) for name, values in space.choices.items()
    }
    return Space(choices, space.seeds, lambda config: identity(config) in SPEEDS)


def replay(search, count, batch=4, fails=lambda config: False):
    trials = []
    while configs := search.ask(min(batch, count - len(trials))):
        for config in configs:
            trials.append(
                Trial(config, 80, "crashed") if fails(config) else Trial(config, 80, "ok", SPEEDS[identity(config)])
            )
            search.tell(trials[-1])
    return trials


def speeds(trials):
    return [trial.tokens_per_s for trial in trials]


@pytest.mark.parametrize("seed", range(3))
def test_25_trials_come_within_1_percent_of_the_best(seed):
    search = Search(recorded_space(), seed=seed)
    trials = replay(search, 25)
    assert search.leaders(1)[0].tokens_per_s == max(speeds(trials)) >= 0.99 * BEST


def test_the_probes_first_guess_is_in_the_best_tenth_and_pruning_keeps_the_best():
    space = recorded_space()
    assert SPEEDS[identity(Search(space).ask(1)[0])] >= sorted(SPEEDS.values())[-len(SPEEDS) // 10]
    assert all(value in space.choices[name] for name, value in max(SPEEDS, key=SPEEDS.get))


def test_with_no_seeds_the_search_learns_where_the_fast_configs_are():
    space = replace(recorded_space(NO_PROBES), seeds=())
    later = [speed for seed in range(4) for speed in speeds(replay(Search(space, seed=seed), 30)[15:])]
    assert mean(later) > 1.01 * mean(SPEEDS.values())


def test_the_search_learns_from_failures():
    space = replace(recorded_space(NO_PROBES), seeds=())
    runs = (
        replay(Search(space, seed=seed), 30, fails=lambda config: config["tile_width"] == 2048) for seed in range(4)
    )
    assert mean(trial.outcome == "crashed" for trials in runs for trial in trials[10:]) < 0.25  # chance gives half


def test_a_resumed_search_repeats_nothing_and_ends_when_the_space_does():
    space = recorded_space()
    space = replace(
        space,
        choices=space.choices | {"tile_width": (2048,), "evict_first": (True,), "protocol": ("tagged",)},
        seeds=(),
    )
    foreign = Trial(DEFAULT | {"in_flight_kib": 7}, 80, "ok", 1e9)  # from a space that has since changed
    first = replay(Search(space), 5)
    resumed = Search(space, [foreign, *first])
    tried = [identity(trial.config) for trial in first + replay(resumed, 1000)]
    inside = [config for config in SPEEDS if all(value in space.choices[name] for name, value in config)]
    assert len(tried) == len(inside)
    assert set(tried) == set(inside)
    assert foreign not in resumed.leaders(3)


def test_the_probes_prune_the_portable_space_and_every_proposal_is_legal():
    slow_counter = SyncCost("tagged", 128, 2048, 0.9), SyncCost("counter", 128, 2048, 7.7)
    space = portable_space(PLACEMENT, replace(PROBES, sync=slow_counter), 160)
    assert space.choices["protocol"] == ("tagged",)
    starved = space.seeds[0] | {"tile_rows": 4, "warps": 4, "tile_width": 1024, "tiles_ahead": 1}  # 8 KiB in flight
    assert not space.is_legal(starved)
    assert portable_space(PLACEMENT, NO_PROBES, 160).is_legal(starved)
    proposals = Search(space).ask(30)
    assert len(proposals) == 30
    assert all(PortableBackend.is_legal(config, PLACEMENT) for config in proposals)
    assert all(len({config[name] for config in proposals}) > 1 for name in ("tile_width", "tiles_ahead", "warps"))


def test_the_probes_prune_and_seed_the_gpu_space():
    curve = tuple((kib, min(kib, 64) * 50.0) for kib in (8, 16, 32, 48, 64, 96, 128))
    sync = SyncCost("tagged", 128, 2048, 5.0), SyncCost("counter", 128, 2048, 1.0), SyncCost("tagged", 128, 16, 0.1)
    space = hopper_space(
        PLACEMENT, replace(PROBES, bandwidth=Bandwidth(3200.0, "in_flight_kib", curve), sync=sync), 160
    )
    assert (space.choices["in_flight_kib"], space.choices["protocol"]) == ((32, 40, 48, 64, 96), ("counter",))
    assert (space.seeds[0]["in_flight_kib"], space.seeds[0]["protocol"]) == (64, "counter")


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("sms", [16, 78, 132])
def test_every_proposal_is_legal(shape, sms):
    device = replace(H100, hardware=replace(H100.hardware, units=sms))
    placement = replace(PLACEMENT, spec=read_spec(SHAPES[shape]), device=device)
    proposals = Search(hopper_space(placement, PROBES, 5000)).ask(30)
    assert len(set(map(identity, proposals))) == 30
    assert all(HopperBackend.is_legal(config, placement) for config in proposals)


def test_the_probes_prune_and_seed_the_cpu_space():
    placement = replace(PLACEMENT, device=Device("cpu", "cpu", "cpu", None, Hardware("x86_64", 64)))
    bandwidth = Bandwidth(100.0, "threads", ((1, 10.0), (8, 70.0), (16, 95.0), (64, 100.0)))
    sync = tuple(
        SyncCost("fork-join", threads, threads, cost) for threads, cost in ((1, 2), (8, 5), (16, 9), (64, 900))
    )
    space = torch_space(placement, replace(PROBES, bandwidth=bandwidth, sync=sync), 160)
    assert (space.choices["threads"], space.seeds[0]["threads"]) == ((8, 16), 16)


def winner(true_speeds, noise, seed, drift=0.0):
    """Config 0 is the incumbent."""
    chance, calls = random.Random(seed), []

    def run(config):
        calls.append(config)
        speed = true_speeds[config["n"]]
        return (
            Trial(config, 80, "ok", speed * chance.gauss(1 + drift * len(calls), noise))
            if speed
            else Trial(config, 80, "wrong")
        )

    return confirm.pick(confirm.race([{"n": n} for n in range(len(true_speeds))], run), {"n": 0}).config["n"]


def test_only_a_gain_beyond_the_noise_is_promoted():
    assert sum(winner([100, 100], 0.01, seed) for seed in range(200)) <= 10
    assert sum(winner([100, 105], 0.01, seed) for seed in range(200)) >= 195
    assert winner([100, 100], 0.0, 0, drift=0.001) == 0
    assert winner([100, 103, 106], 0.001, 0) == 2


def test_a_finalist_or_an_incumbent_that_fails_is_out():
    assert winner([100, None], 0.0, 0) == 0
    assert winner([None, 50], 0.0, 0) == 1
