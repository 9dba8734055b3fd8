"""Proposes the configs to try, and says when none is likely to gain more.

A surrogate ranks the seeds, the winners of similar searches, and the configs a few changes away from them. Once the
search has results of its own, Optuna's TPE sampler fills every fourth place, in case the surrogate was misled.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from math import log
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from kogtune.db.records import Parameters, Trial
from kogtune.tuner.experience import Experience
from kogtune.tuner.space import Space
from kogtune.tuner.surrogate import Surrogate, score

_SAMPLER_ATTEMPTS = 30  # many of TPE's proposals are illegal or repeats
_RANDOM_ATTEMPTS = 2000
_STARTUP_TRIALS = 12  # TPE knows only this search's trials, so it waits for this many
_SAMPLER_PERIOD = 4
_MAX_FAILURES = 3  # a crash or a timeout may come from the host, so later runs try the config again
_MAX_OWN_TRIALS = 200  # the surrogate gets the fastest
_CLIMBS = 2  # rounds of hill climbing that find the candidates; each changes one parameter
_CLIMBERS = 6  # the configs that each round starts from
_STEP_COST = 0.1  # the probes' guess is a good one, so each step from it is expected to lose this much score
_NEAREST_WINNERS = 3
_PREDICTION_WEIGHT = 5.0  # the prediction is rough, so a predicted gain of 4% only pays for one change
_FAILURE_SCORE = score(0.8)
_WORTHWHILE_GAIN = 0.0005

ConfigKey = frozenset[tuple[str, object]]


def config_key(config: Parameters) -> ConfigKey:
    """Return a hashable key that is equal for equal configs."""
    return frozenset(config.items())


class Search:
    """An ask-and-tell search over a `Space`. `predict` gives a config's tokens/s from the probes, if it can.

    Optuna can't use DuckDB as its storage, so the study lives in memory and `history` is replayed into it.
    """

    def __init__(
        self,
        space: Space,
        history: Iterable[Trial] = (),
        experience: Experience | None = None,
        predict: Callable[[Parameters], float | None] = lambda _: None,
        seed: int = 0,
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        history = list(history)
        seed += len(history)  # a resumed search must not draw the same numbers again
        self._space, self._experience, self._predict, self._random = space, experience, predict, random.Random(seed)
        # Optuna is given indices, not values, so it sees the order of 8, 16 and 32 but not their spacing.
        self._distributions = {name: _distribution(values) for name, values in space.choices.items()}
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=0, constant_liar=False)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        self._latest: dict[ConfigKey, Trial] = {}
        self._proposed: dict[ConfigKey, Parameters] = {}
        self._legal: dict[ConfigKey, bool] = {}
        self._priors: dict[ConfigKey, float] = {}
        winners = (study.trials[0].config for study in (experience.studies if experience else ()))
        self._winners = self._distinct(map(self._fitted, winners))
        self._predicted_guess = predict(space.seeds[0]) if space.seeds else None
        failures = Counter(config_key(trial.config) for trial in history if trial.outcome != "ok")
        wrong_last = sorted(history, key=lambda trial: trial.outcome == "wrong")  # no later outcome clears a wrong one
        for key, trial in {config_key(trial.config): trial for trial in wrong_last}.items():
            if trial.outcome in ("ok", "wrong") or failures[key] >= _MAX_FAILURES:
                self.tell(trial)
        self._retried = failures.keys() - self._latest.keys()

    @property
    def tried(self) -> int:
        return len(self._latest.keys() | self._retried)

    def ask(self, count: int) -> list[Parameters]:
        """Return up to `count` legal configs that haven't been proposed. An empty list means that none are left."""
        if not count:
            return []
        surrogate, batch = self._surrogate(), list[Parameters]()
        pending = [config for key, config in self._proposed.items() if key not in self._latest]
        ranked = surrogate.choose(self._candidates(surrogate), pending)
        while len(batch) < count:
            is_samplers_turn = len(self._latest) >= _STARTUP_TRIALS and not (len(self._proposed) + 1) % _SAMPLER_PERIOD
            candidates = chain(self._sampled() if is_samplers_turn else (), ranked, self._at_random())
            if (config := next(filter(self._is_new, candidates), None)) is None:
                break
            self._proposed[config_key(config)] = config
            batch.append({name: config[name] for name in self._space.choices})
        return batch

    def tell(self, trial: Trial) -> None:
        """Record a trial's result. Optuna is told only if the config lies inside the current space."""
        self._latest[config_key(trial.config)] = trial
        self._proposed[config_key(trial.config)] = trial.config
        choices = self._space.choices
        if all(trial.config.get(name) in values for name, values in choices.items()):
            indices = {name: values.index(trial.config[name]) for name, values in choices.items()}
            # A failure scores zero: TPE learns nothing from a trial marked as failed.
            value = trial.tokens_per_s or 0.0
            self._study.add_trial(
                optuna.trial.create_trial(params=indices, distributions=self._distributions, value=value)
            )

    def may_gain(self) -> bool:
        """Return whether an untried config is expected to beat the best one by enough to be worth its trial."""
        if not (best := self.best_trials(1)):
            return True
        surrogate = self._surrogate()
        return surrogate.expected_gain(self._candidates(surrogate), best[0].config) > _WORTHWHILE_GAIN

    def best_trials(self, count: int, among: Iterable[Trial] | None = None) -> list[Trial]:
        """Return the `count` fastest successful trials of legal configs, using each config's latest trial."""
        latest = self._latest if among is None else {config_key(trial.config): trial for trial in among}
        passed = (trial for trial in latest.values() if trial.outcome == "ok" and self._is_legal(trial.config))
        return sorted(passed, key=lambda trial: -(trial.tokens_per_s or 0.0))[:count]

    def _surrogate(self) -> Surrogate:
        speeds = [(trial.config, trial.tokens_per_s or 0.0) for trial in self.best_trials(_MAX_OWN_TRIALS)]
        scores = [(config, score(speed / speeds[0][1])) for config, speed in speeds]
        scores += [(trial.config, _FAILURE_SCORE) for trial in self._latest.values() if trial.outcome != "ok"]
        return Surrogate(list(self._space.choices), self._prior, self._experience, scores)

    def _prior(self, config: Parameters) -> float:
        """Return the score to expect of a config from the probes alone."""
        if (key := config_key(config)) not in self._priors:
            expected = -_STEP_COST * self._steps(config)
            if self._predicted_guess and (speed := self._predict(self._fitted(config))):
                expected += _PREDICTION_WEIGHT * log(speed / self._predicted_guess)
            self._priors[key] = expected
        return self._priors[key]

    def _steps(self, config: Parameters) -> int:
        """Return how far a config is from the probes' guess: its changed values, and 1 more if it isn't a seed.

        A near search's winner, or a seed that changes several values on purpose, is as good a start as the guess.
        """
        if not (seeds := self._space.seeds) or config in self._winners[:_NEAREST_WINNERS]:
            return 0
        changes = sum(config.get(name, value) != value for name, value in seeds[0].items())
        if config in seeds:
            return changes if changes == 1 else 0
        return changes + 1

    def _candidates(self, surrogate: Surrogate) -> list[Parameters]:
        """Return the new configs that a climb finds from the seeds, the best trials and similar searches' winners."""
        starts = chain(self._space.seeds, self._winners, (it.config for it in self.best_trials(_CLIMBERS)))
        found, climbed = self._distinct(starts), set()
        for _ in range(_CLIMBS):
            rest = [config for config in found if config_key(config) not in climbed]
            best = [rest[at] for at in (-surrogate.estimates(rest)).argsort(kind="stable")[:_CLIMBERS]]
            climbed |= set(map(config_key, best))
            found = self._distinct(chain(found, *map(self._changed, best)))
        return list(filter(self._is_new, found))

    def _fitted(self, config: Parameters) -> Parameters:
        """Return another task's config, with the guess's value wherever its own isn't in this space."""
        guess = self._space.seeds[0] if self._space.seeds else {}
        return {
            name: next((it for it in values if it == config.get(name)), guess.get(name, values[0]))
            for name, values in self._space.choices.items()
        }

    def _changed(self, config: Parameters) -> Iterator[Parameters]:
        config = self._fitted(config)
        return ({**config, name: value} for name, values in self._space.choices.items() for value in values)

    def _sampled(self) -> Iterator[Parameters]:
        for _ in range(_SAMPLER_ATTEMPTS):
            asked = self._study.ask(self._distributions)
            self._study.tell(asked, state=optuna.trial.TrialState.FAIL)  # `self.tell` adds the real result
            yield {name: self._space.choices[name][index] for name, index in asked.params.items()}

    def _at_random(self) -> Iterator[Parameters]:
        for _ in range(_RANDOM_ATTEMPTS):
            yield {name: self._random.choice(values) for name, values in self._space.choices.items()}

    def _distinct(self, configs: Iterable[Parameters]) -> list[Parameters]:
        return list(filter(self._is_legal, {config_key(config): config for config in configs}.values()))

    def _is_legal(self, config: Parameters) -> bool:
        if (key := config_key(config)) not in self._legal:
            self._legal[key] = self._space.is_legal(config)
        return self._legal[key]

    def _is_new(self, config: Parameters) -> bool:
        return config_key(config) not in self._proposed and self._is_legal(config)


def _distribution(values: tuple[Any, ...]) -> BaseDistribution:
    if type(values[0]) is int and len(values) > 2:  # TPE tells two values apart better as categories
        return IntDistribution(0, len(values) - 1)
    return CategoricalDistribution(range(len(values)))
