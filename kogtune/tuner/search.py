"""Proposes configs: the seeds, then blends of what paid, then Optuna's TPE and the leaders' neighbours in turn."""

import random
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from kogtune.db.records import Parameters, Trial
from kogtune.tuner.comparisons import promising_changes
from kogtune.tuner.space import Space, neighbours

_SAMPLER_ATTEMPTS = 30  # many of its proposals are illegal or repeats
_RANDOM_ATTEMPTS = 2000
_STARTUP_TRIALS = 4
_CLIMBED_LEADERS = 3


def identity(config: Parameters) -> frozenset[tuple[str, object]]:
    return frozenset(config.items())


class Search:
    """DuckDB can't be Optuna's storage, so the study lives in memory and earlier trials are replayed into it."""

    def __init__(self, space: Space, history: Iterable[Trial] = (), seed: int = 0) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        history = list(history)
        seed += len(history)  # a resumed search must not draw the same numbers again
        self._space, self._random = space, random.Random(seed)
        # Optuna sees indices, so that it knows 16 lies between 8 and 32 but not how far.
        self._distributions = {name: _distribution(values) for name, values in space.choices.items()}
        sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=_STARTUP_TRIALS, constant_liar=False)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        self._latest: dict[object, Trial] = {}
        self._proposed: set[object] = set()
        for trial in history:
            self.tell(trial)

    @property
    def tried(self) -> int:
        return len(self._latest)

    def ask(self, count: int) -> list[Parameters]:
        """Up to `count` legal configs that are new. None at all means that the space is exhausted."""
        batch: list[Parameters] = []
        seeds = list(filter(self._is_new, self._space.seeds))
        blends = list(self._blends())
        while len(batch) < count:
            # What follows the seeds builds on their results, so it waits for the next batch.
            candidates = seeds or chain(blends, self._explorations())
            if (config := next(filter(self._is_new, candidates), None)) is None:
                break
            self._proposed.add(identity(config))
            batch.append({name: config[name] for name in self._space.choices})
        return batch

    def tell(self, trial: Trial) -> None:
        self._latest[identity(trial.config)] = trial
        self._proposed.add(identity(trial.config))
        choices = self._space.choices
        if all(trial.config.get(name) in values for name, values in choices.items()):
            indices = {name: values.index(trial.config[name]) for name, values in choices.items()}
            # A failure scores zero: TPE learns nothing from a trial marked as failed.
            value = trial.tokens_per_s or 0.0
            self._study.add_trial(
                optuna.trial.create_trial(params=indices, distributions=self._distributions, value=value)
            )

    def leaders(self, count: int, among: Iterable[Trial] | None = None) -> list[Trial]:
        latest = self._latest if among is None else {identity(trial.config): trial for trial in among}
        passed = (trial for trial in latest.values() if trial.outcome == "ok" and self._space.is_legal(trial.config))
        return sorted(passed, key=lambda trial: -(trial.tokens_per_s or 0.0))[:count]

    def _explorations(self) -> Iterator[Parameters]:
        choices = self._space.choices
        # TPE finds the right region, but seldom the one untried step that is left beside the best config.
        if len(self._proposed) % 2:
            for leader in self.leaders(_CLIMBED_LEADERS):
                yield from neighbours(leader.config, choices)
        for _ in range(_SAMPLER_ATTEMPTS):
            asked = self._study.ask(self._distributions)
            self._study.tell(asked, state=optuna.trial.TrialState.FAIL)  # its result comes through `tell`
            yield {name: choices[name][index] for name, index in asked.params.items()}
        for _ in range(_RANDOM_ATTEMPTS):
            yield {name: self._random.choice(values) for name, values in choices.items()}

    def _blends(self) -> Iterator[Parameters]:
        """The leader with more and more of the steps that paid elsewhere. Small gains mostly add up."""
        for leader in self.leaders(1):
            blend = leader.config
            for name, value in promising_changes(leader.config, self._latest.values()):
                if self._space.is_legal(changed := {**blend, name: value}):
                    yield (blend := changed)

    def _is_new(self, config: Parameters) -> bool:
        return identity(config) not in self._proposed and self._space.is_legal(config)


def _distribution(values: tuple[Any, ...]) -> BaseDistribution:
    if type(values[0]) is int and len(values) > 2:  # between two values, an order only blurs the difference
        return IntDistribution(0, len(values) - 1)
    return CategoricalDistribution(range(len(values)))
