"""The confirmation's budget, its resumption and the winner's last check, with a stand-in for the executor."""

import os
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from kogtune.db.confirmations import Confirmation, ConfirmationFile, confirmations_folder
from kogtune.db.records import Key, Trial
from kogtune.db.store import Store
from kogtune.engine.errors import KogtuneError
from kogtune.tuner.budget import Budget
from kogtune.tuner.pool import Site
from kogtune.tuner.race import Race

KEY = Key("sm_90", "card", "model", "bfloat16", "1k", "hopper", "version")


class Card:
    """Runs config `n` at about `speeds[n]`. It is interrupted at run number `stops_at`."""

    def __init__(self, speeds, noise=0.0, seed=0, wrong=(), uuid="first"):
        self.speeds, self.noise, self.rng, self.wrong = speeds, noise, random.Random(seed), wrong
        self.site, self.runs, self.stops_at, self.failures = Site(uuid, (SimpleNamespace(uuid=uuid),), None), 0, -1, []

    def run(self, config):
        if self.runs == self.stops_at:
            self.stops_at = -1
            raise KeyboardInterrupt
        self.runs += 1
        return Trial(config, 8, "ok", self.speeds[config["n"]] * self.rng.gauss(1, self.noise))

    def check(self, config):
        return Trial(config, 8, "wrong", detail="off") if config["n"] in self.wrong else Trial(config, 8, "ok", 1.0)

    def race(self, has_time=lambda: True):
        file = ConfirmationFile(Store(), KEY)
        state = file.read() or Confirmation(finalists=[{"n": n} for n in range(len(self.speeds))], context=8)
        return Race(state, file, has_time, self.failures.append, lambda *_: None)(self, self.site)


@pytest.mark.parametrize("seed", range(20))
def test_an_interrupted_confirmation_repeats_no_run_and_ends_as_a_whole_one_does(seed):
    rng = random.Random(seed)
    speeds = [rng.uniform(100, 104) for _ in range(rng.randint(1, 5))]
    whole, interrupted = (Card(speeds, 0.01, seed) for _ in range(2))
    expected = whole.race()
    ConfirmationFile(Store(), KEY).remove()
    for interrupted.stops_at in sorted(rng.sample(range(whole.runs), 3)):
        with pytest.raises(KeyboardInterrupt):
            interrupted.race()
    assert (replace(interrupted.race(), site=whole.site), interrupted.runs) == (expected, whole.runs)


def test_with_no_time_each_run_makes_one_round_and_keeps_the_config_in_use_until_the_last():
    card = Card([100, 110, 90])
    results = [card.race(lambda: False) for _ in range(5)]
    assert [(it.winner.config["n"], it.is_finished) for it in results] == [(0, False)] * 4 + [(1, True)]
    assert card.runs == 15


def test_a_confirmation_that_no_challenger_leads_after_three_rounds_is_not_worth_resuming():
    card = Card([100, 90])
    assert [card.race(lambda: False).is_finished for _ in range(3)] == [False, False, True]


def test_with_no_time_the_fastest_stands_in_for_a_config_in_use_that_fails_its_check():
    assert Card([100, 80, 130], wrong=[0]).race(lambda: False).winner.config == {"n": 2}


def test_a_finalist_that_failed_its_check_cannot_pass_it_after_a_resume():
    card = Card([100, 120, 110], wrong=[1])
    card.race()
    card.wrong = ()
    assert card.race().winner.config == {"n": 2}


@pytest.mark.parametrize(("outcomes", "winner"), [(["hung", "ok"], 1), (["crashed", "hung", "ok"], 0)])
def test_a_check_that_crashes_or_hangs_runs_once_more(outcomes, winner):
    card, outcomes = Card([100, 120]), iter(outcomes)
    card.check = lambda config: Trial(config, 8, next(outcomes))
    assert card.race().winner.config == {"n": winner}


def test_timings_from_another_card_are_not_mixed_in():
    Card([100, 110]).race(lambda: False)
    other = Card([10, 11], uuid="second")
    assert (other.race().winner.speeds, other.runs) == ([11] * 5, 10)


@pytest.mark.parametrize(
    "harm",
    [
        lambda path: path.write_text("{"),
        lambda path: path.write_text(path.read_text().replace('"n":1', '"n":0')),
        lambda path: os.utime(path, (0, 0)),
    ],
)
def test_a_damaged_or_old_file_starts_the_confirmation_again(harm):
    Card([100, 110]).race(lambda: False)
    [path] = confirmations_folder(Store()).iterdir()
    harm(path)
    assert ConfirmationFile(Store(), KEY).read() is None


def test_a_winner_that_fails_its_check_is_recorded_and_the_next_best_wins(warnings):
    card = Card([100, 120, 110], wrong=[1])
    assert card.race().winner.config == {"n": 2}
    assert [(trial.config, trial.outcome) for trial in card.failures] == [({"n": 1}, "wrong")]
    assert warnings() == ["A finalist failed the winner's check as wrong: off."]


def test_it_is_an_error_if_every_finalist_fails_and_nothing_is_left_to_resume():
    with pytest.raises(KogtuneError, match="no config works; the last trial ended as wrong: off"):
        Card([100, 120], wrong=[0, 1]).race()
    assert ConfirmationFile(Store(), KEY).read() is None


def test_the_search_leaves_the_confirmation_its_time_but_keeps_half_of_the_budget(monkeypatch):
    monkeypatch.setattr("kogtune.tuner.budget.time", SimpleNamespace(monotonic=lambda: 0))
    budget = Budget(100)
    assert [budget.search_left_s(run_s) for run_s in (0, 1, 10)] == [100, 65, 50]
    assert [budget.finalists(6, run_s) for run_s in (0, 1, 5, 50)] == [6, 6, 4, 3]
