"""A search over several sites, with stand-ins for their executors."""

import math
import random
from contextlib import nullcontext
from itertools import count, islice
from types import SimpleNamespace

import pytest

from kogtune.db.records import Trial
from kogtune.engine.errors import KogtuneError
from kogtune.tuner.pool import Pool, Site

REFERENCE = {"n": 1000}


class Card:
    """Runs a config at `pace` times its `n` tokens/s, and is lost at trial number `lost_at`."""

    def __init__(self, pace=1.0, batch_size=1, lost_at=math.inf):
        self.pace, self.batch_size, self.lost_at, self.ran = pace, batch_size, lost_at, []

    def try_batch(self, batch):
        assert len(batch) <= self.batch_size
        return map(self.run, batch)

    def run(self, config):
        if len(self.ran) >= self.lost_at:
            raise KogtuneError("the worker was lost")
        self.ran.append(config)
        return Trial(config, 8, "ok", self.pace * config["n"])


def pool_of(cards):
    return Pool([Site(f"card {number}", (), nullcontext(card)) for number, card in enumerate(cards)], REFERENCE)


def asker(size=None):
    configs = islice(({"n": n} for n in count(1)), size)
    return lambda wanted: list(islice(configs, wanted))


@pytest.mark.parametrize("seed", range(40))
def test_each_config_is_tried_once_at_one_cards_speeds_whichever_cards_are_lost(seed, warnings):
    rng = random.Random(seed)
    cards = [
        Card(rng.uniform(0.5, 2), rng.randint(1, 5), rng.choice([0, 1, 3, math.inf])) for _ in range(rng.randint(1, 6))
    ]
    rng.choice(cards).lost_at = math.inf
    wanted, size = rng.randint(1, 30), rng.randint(1, 30)
    with pool_of(cards) as pool:
        trials = list(pool.search(asker(size), wanted, lambda: math.inf))
    assert sorted(trial.config["n"] for trial in trials) == list(range(1, min(wanted, size) + 1))
    paces = [trial.tokens_per_s / trial.config["n"] for trial in trials]
    assert any(paces == pytest.approx([card.pace] * len(paces)) for card in cards)
    assert len(warnings()) <= sum(len(card.ran) == card.lost_at for card in cards)


def test_only_the_first_trial_starts_when_no_time_is_left():
    with pool_of([card := Card(batch_size=4)]) as pool:
        assert len(list(pool.search(asker(), 10, lambda: 0))) == len(card.ran) == 1


@pytest.mark.parametrize(("seconds", "trials"), [(12.5, 2), (24, 4), (26, 5), (100, 12)])
def test_no_trial_or_batch_starts_that_would_end_too_late(monkeypatch, seconds, trials):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr("kogtune.tuner.pool.time", clock)

    class Slow(Card):
        def try_batch(self, batch):
            clock.now += 10
            for config in batch:
                clock.now += 1
                yield self.run(config)

    with pool_of([Slow(batch_size=4)]) as pool:
        assert len(list(pool.search(asker(), 12, lambda: seconds - clock.now))) == trials
    assert clock.now <= seconds


def test_a_race_starts_again_on_another_card_and_the_last_loss_is_an_error(warnings):
    def race(card, site):
        return [card.run({"n": 1}).tokens_per_s for _ in range(3)], site

    with pool_of([Card(1, lost_at=2), Card(2, lost_at=4)]) as pool:
        speeds, site = pool.on_one_site(race)
        assert (speeds, site.name, warnings()) == (
            [2, 2, 2],
            "card 1",
            ["Going on without card 0: the worker was lost."],
        )
        with pytest.raises(KogtuneError, match="lost"):
            pool.on_one_site(race)
