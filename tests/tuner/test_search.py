"""The search and the confirmation, replayed on timings recorded from an H100."""

import random
from dataclasses import asdict, replace
from statistics import mean, median

import pytest

from kogtune.db.records import Trial
from kogtune.engine.backends.hopper import HopperBackend
from kogtune.engine.backends.portable import PortableBackend
from kogtune.engine.loader.shapes import SHAPES
from kogtune.probes.identity import Device, Hardware
from kogtune.probes.results import Bandwidth, SyncCost
from kogtune.tuner import confirm
from kogtune.tuner.search import Search, config_key
from kogtune.tuner.space import Space, hopper_space, neighbours, portable_space, torch_space
from tests.benchmarks.replay import NO_PROBES, PROBES, RECORDED, Grid, placement_of, searched
from tests.support import recorded
from tests.support.quantized import FORMATS, packed_as

GRID = Grid("llama-3.2-1b")
PLACEMENT, DEFAULT, SPEEDS = GRID.placement, GRID.default, GRID.speeds
recorded_space, replay = GRID.space, GRID.replay


def exchange(protocol, latency_us, kernel, placement="none"):
    return SyncCost(protocol, 128, 2048, latency_us, loaded=True, placement=placement, kernel=kernel)


def proposed(space, count):
    return Search(space).ask(count)


def speeds(trials):
    return [trial.tokens_per_s for trial in trials]


def shortfalls_after_12_trials(shape, batch):
    grid = Grid(shape)
    return [grid.shortfall(searched(grid, True, batch, seed, count=12)) for seed in range(3)]


@pytest.mark.parametrize("shape", RECORDED)
def test_12_trials_in_batches_of_4_come_within_1_percent_of_the_best_of_each_grid_that_the_search_has_not_seen(shape):
    assert median(shortfalls_after_12_trials(shape, 4)) <= 0.01


def test_one_batch_of_12_comes_within_1_percent_in_the_median_over_the_grids():
    assert len(RECORDED) >= 4
    assert median(it for shape in RECORDED for it in shortfalls_after_12_trials(shape, 12)) <= 0.01


def test_the_probes_first_guess_is_in_the_best_tenth_and_pruning_keeps_the_best():
    space = recorded_space()
    assert SPEEDS[config_key(Search(space).ask(1)[0])] >= sorted(SPEEDS.values())[-len(SPEEDS) // 10]
    assert all(value in space.choices[name] for name, value in max(SPEEDS, key=SPEEDS.get))


def test_with_no_seeds_the_search_learns_where_the_fast_configs_are():
    space = replace(recorded_space(NO_PROBES), seeds=())
    later = [speed for seed in range(4) for speed in speeds(replay(Search(space, seed=seed), 30)[15:])]
    assert mean(later) > 1.01 * mean(SPEEDS.values())


def test_changes_that_each_helped_are_combined():
    start, gains = dict.fromkeys("abcdefgh", 0), {"b": 0.03, "e": 0.02, "h": 0.01}
    choices = dict.fromkeys(start, (0, 1))
    configs = start, *neighbours(start, choices)
    history = [Trial(it, 80, "ok", 1 + sum(gains.get(name, -0.05) for name in it if it[name])) for it in configs]
    assert start | dict.fromkeys(gains, 1) in Search(Space(choices, configs, lambda _: True), history).ask(4)


def test_the_search_expects_no_gain_once_it_has_the_best_of_a_grid_and_long_before_it_has_tried_all():
    for shape in RECORDED:
        search, trials = (grid := Grid(shape)).search(), []
        while search.may_gain():
            trials += grid.replay(search, 12, batch=12)
        assert 12 <= len(trials) <= len(grid.speeds) // 3
        assert grid.shortfall(trials) <= 0.01


def test_the_prediction_orders_configs_that_nothing_else_tells_apart():
    space = Space({"n": (1, 2, 4), "m": (1, 2, 4)}, ({"n": 2, "m": 2},), lambda _: True)
    for name in "nm":
        assert Search(space, predict=lambda config, name=name: 100 + 5 * config[name]).ask(1)[0][name] == 4


@pytest.mark.parametrize(
    ("outcomes", "is_retried"),
    [
        (["crashed"], True),
        (["ok", "hung"], True),
        (["uncompilable", "hung"], True),
        (["crashed", "hung", "crashed"], False),
        (["crashed", "ok"], False),
        (["wrong"], False),
        (["wrong", "crashed"], False),
    ],
)
def test_a_later_run_retries_a_config_whose_failure_may_have_passed(outcomes, is_retried):
    history = [Trial({"n": 1}, 80, outcome, 1.0 if outcome == "ok" else None) for outcome in outcomes]
    search = Search(Space({"n": (1,)}, ({"n": 1},), lambda _: True), history)
    assert (search.tried, search.ask(1)) == (1, [{"n": 1}] * is_retried)
    search.tell(Trial({"n": 1}, 80, "crashed"))
    assert (search.tried, search.ask(1)) == (1, [])


def test_the_search_learns_from_failures():
    space = replace(recorded_space(NO_PROBES), seeds=())
    runs = (
        replay(Search(space, seed=seed), 30, fails=lambda config: config["tile_width"] == 2048) for seed in range(4)
    )
    assert (
        mean(trial.outcome == "crashed" for trials in runs for trial in trials[10:]) < 0.25
    )  # random configs would fail half the time


def test_a_resumed_search_repeats_nothing_and_ends_when_the_space_does():
    space = recorded_space()
    space = replace(
        space,
        choices=space.choices | {"tile_width": (2048,), "protocol": ("tagged",)},
        seeds=(),
    )
    outdated = Trial(DEFAULT | {"in_flight_kib": 7}, 80, "ok", 1e9)  # from a space that has since changed
    first = replay(Search(space), 5)
    resumed = Search(space, [outdated, *first])
    tried = [config_key(trial.config) for trial in first + replay(resumed, 1000)]
    inside = [config for config in SPEEDS if all(value in space.choices[name] for name, value in config)]
    assert len(tried) == len(inside)
    assert set(tried) == set(inside)
    assert outdated not in resumed.best_trials(3)


def test_the_probes_prune_the_portable_space_and_every_proposal_is_legal():
    slow_counter = exchange("tagged", 0.9, "portable"), exchange("counter", 7.7, "portable")
    space = portable_space(PLACEMENT, replace(PROBES, exchange=slow_counter), 160)
    assert space.choices["protocol"] == ("tagged",)
    starved = space.seeds[0] | {"tile_rows": 4, "warps": 4, "tile_width": 1024, "tiles_ahead": 1}  # 8 KiB in flight
    assert not space.is_legal(starved)
    assert portable_space(PLACEMENT, NO_PROBES, 160).is_legal(starved)
    proposals = proposed(space, 30)
    assert len(proposals) == 30
    assert all(PortableBackend.is_legal(config, PLACEMENT) for config in proposals)
    assert all(len({config[name] for config in proposals}) > 1 for name in ("tile_width", "tiles_ahead", "warps"))


def test_the_probes_prune_and_seed_the_gpu_space():
    curve = tuple((kib, min(kib, 64) * 50.0) for kib in (8, 16, 32, 48, 64, 96, 128))
    costs = exchange("tagged", 5.0, "hopper"), exchange("counter", 1.0, "hopper"), exchange("tagged", 0.1, "portable")
    space = hopper_space(
        PLACEMENT, replace(PROBES, bandwidth=Bandwidth(3200.0, "in_flight_kib", curve), exchange=costs), 160
    )
    assert (space.choices["in_flight_kib"], space.choices["protocol"]) == ((32, 40, 48, 64, 96, 128), ("counter",))
    assert (space.seeds[0]["in_flight_kib"], space.seeds[0]["protocol"]) == (64, "counter")


def test_a_large_models_first_batch_tries_the_full_bandwidth_and_the_largest_ring():
    h200 = recorded.probe("h200")
    batch = Search(hopper_space(placement_of("qwen3-32b", h200.device), h200.found, 160)).ask(12)
    rates = dict(h200.found.bandwidth.curve)
    deep = [config for config in batch if rates[config["in_flight_kib"]] > 0.98 * max(rates.values())]
    catching_up = [config for config in deep if config["catch_up_kib"] > config["in_flight_kib"]]
    assert {(config["tile_width"], config["ring_kib"]) for config in catching_up} == {(1024, 208), (2048, 192)}


@pytest.mark.parametrize(
    ("context", "offered"),
    [(129, (256,)), (160, (128, 256)), (257, (128, 256)), (258, (256, 512)), (1000, (256, 1024)), (4096, (256,))],
)
def test_a_second_stream_positions_is_tried_only_if_it_changes_the_timed_reply(context, offered):
    assert hopper_space(PLACEMENT, PROBES, context).choices["stream_positions"] == offered


@pytest.mark.parametrize("space_of", [hopper_space, portable_space])
def test_chiplet_copies_are_tried_if_pages_can_be_placed_and_first_if_probed_faster(space_of):
    def offered(**changes):
        space = space_of(PLACEMENT, replace(PROBES, **changes), 160)
        return space.choices["copies"], space.seeds[0]["copies"]

    assert offered() == ((1, 2), 2)
    slow_near = tuple(replace(cost, latency_us=9.0) if cost.placement == "near" else cost for cost in PROBES.exchange)
    assert offered(exchange=slow_near) == ((1, 2), 1)
    assert offered(locality=replace(PROBES.locality, granule_bytes=1024)) == ((1,), 1)
    assert offered(locality=replace(PROBES.locality, groups=(), granule_bytes=None)) == ((1,), 1)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("sms", [16, 78, 132])
def test_every_proposal_is_legal(shape, sms):
    h100 = PLACEMENT.device
    placement = placement_of(shape, replace(h100, hardware=replace(h100.hardware, units=sms)))
    proposals = proposed(hopper_space(placement, PROBES, 5000), 30)
    assert len(set(map(config_key, proposals))) == 30
    assert all(HopperBackend.is_legal(config, placement) for config in proposals)


def test_a_batchs_space_leaves_out_what_its_build_ignores_or_cannot_run():
    placement = replace(placement_of("smollm2-135m"), max_batch=8)
    hopper, portable = (space_of(placement, PROBES, 1024) for space_of in (hopper_space, portable_space))
    default = asdict(HopperBackend.default_config(placement))
    assert all(hopper.choices[name] == (default[name],) for name in ("fold", "keys_per_thread", "stream_positions"))
    assert (hopper.choices["warps"], min(hopper.choices["tile_width"])) == ((4, 8), 1024)
    assert min(portable.choices["tile_rows"]) == 16
    for space in (hopper, portable):
        assert space.choices["split_positions"] == (64, 128, 256, 512, 1024)
        assert len(proposed(space, 12)) == 12


@pytest.mark.parametrize("held", FORMATS, ids=lambda held: held.name)
def test_one_quantised_sequence_gets_a_batchs_space_less_what_its_format_cannot_run(held):
    placement = replace(PLACEMENT, spec=packed_as(PLACEMENT.spec, held))
    space, batch = (hopper_space(it, PROBES, 160) for it in (placement, replace(PLACEMENT, max_batch=8)))
    widths, rings = (1024,) if held.bits == 4 else (1024, 2048), space.choices["ring_kib"]
    splits = 64, 128, 256  # the last makes no split
    assert space.choices == {**batch.choices, "tile_width": widths, "ring_kib": rings, "split_positions": splits}
    assert (max(rings) == 208) == (held.group == 0)
    assert asdict(HopperBackend.default_config(placement)) in space.seeds
    assert any(seed["ring_kib"] == max(rings) and seed["in_flight_kib"] > 32 for seed in space.seeds)


@pytest.mark.parametrize("backend", [HopperBackend, PortableBackend])
def test_a_stored_config_without_copies_is_still_legal(backend):
    stored = asdict(backend.default_config(PLACEMENT))
    del stored["copies"]
    assert backend.is_legal(stored, PLACEMENT)


def test_the_probes_prune_and_seed_the_cpu_space(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    placement = replace(PLACEMENT, devices=(Device("cpu", "cpu", "cpu", None, Hardware("x86_64", 64)),))
    bandwidth = Bandwidth(100.0, "threads", ((1, 10.0), (8, 70.0), (16, 95.0), (64, 100.0)))
    sync = tuple(
        SyncCost("fork-join", threads, threads, cost) for threads, cost in ((1, 2), (8, 5), (16, 9), (64, 900))
    )
    space = torch_space(placement, replace(PROBES, bandwidth=bandwidth, sync=sync), 160)
    assert (space.choices["threads"], space.seeds[0]["threads"]) == ((8, 16), 16)
    monkeypatch.setenv("OMP_NUM_THREADS", "8")
    assert torch_space(placement, replace(PROBES, bandwidth=bandwidth, sync=sync), 160).choices["threads"] == (8,)


def winner(true_speeds, noise, seed, drift=0.0):
    """Return the index of the config that the confirmation picks from noisy timings. Config 0 is the incumbent."""
    rng, calls = random.Random(seed), []

    def run(config):
        calls.append(config)
        speed = true_speeds[config["n"]]
        return speed and speed * rng.gauss(1 + drift * len(calls), noise)

    finalists = confirm.time_interleaved([{"n": n} for n in range(len(true_speeds))], run)
    return confirm.pick_winner(finalists, {"n": 0}, run).config["n"]


def test_only_a_gain_beyond_the_noise_is_promoted():
    for noise in (0.002, 0.01, 0.05):
        assert sum(winner([100] * 5, noise, seed) > 0 for seed in range(1000)) <= 10
    assert all(winner([100, 100, 105, 100], 0.01, seed) == 2 for seed in range(1000))
    assert sum(winner([100, 105], 0.02, seed) for seed in range(1000)) >= 980
    assert winner([100, 100], 0.0, 0, drift=0.001) == 0
    assert winner([100, 103, 106], 0.001, 0) == 2


def test_a_large_gain_is_promoted_on_a_host_whose_speed_swings_severalfold():
    rng = random.Random(0)

    def run(config):
        return (1, 30)[config["n"]] * rng.lognormvariate(0, 0.8)

    configs = [{"n": 0}, {"n": 1}]
    assert all(
        confirm.pick_winner(confirm.time_interleaved(configs, run), configs[0], run).config["n"] for _ in range(1000)
    )


def test_a_finalist_or_an_incumbent_that_fails_cannot_win():
    assert winner([100, None], 0.0, 0) == 0
    assert winner([None, 50], 0.0, 0) == 1
