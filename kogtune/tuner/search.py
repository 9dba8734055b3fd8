"""Proposes the configs to try.

The seeds come first. Each later batch starts with the best config combined with changes that helped in other trials.
For the rest, it alternates between Optuna's TPE sampler and the untried neighbours of the best configs.
"""

import random
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution

from kogtune.db.records import Parameters, Trial
from kogtune.tuner.comparisons import promising_changes
from kogtune.tuner.space import Space, neighbours

_SAMPLER_ATTEMPTS = 30  # many of TPE's proposals are illegal or repeats
_RANDOM_ATTEMPTS = 2000
_STARTUP_TRIALS = 4
_LOCAL_SEARCH_STARTS = 3


def config_key(config: Parameters) -> frozenset[tuple[str, object]]:
    """Return a hashable key that is equal for equal configs."""
    return frozenset(config.items())


class Search:
    """An ask-and-tell search over a `Space`.

    Optuna can't use DuckDB as its storage, so the study lives in memory and `history` is replayed into it.
    """

    def __init__(self, space: Space, history: Iterable[Trial] = (), seed: int = 0) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        history = list(history)
        seed += len(history)  # a resumed search must not draw the same numbers again
        self._space, self._random = space, random.Random(seed)
        # Optuna is given indices, not values, so it sees the order of 8, 16 and 32 but not their spacing.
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
        """Return up to `count` legal configs that haven't been proposed. An empty list means that none are left."""
        batch: list[Parameters] = []
        seeds = list(filter(self._is_new, self._space.seeds))
        combined = list(self._combined_changes())
        while len(batch) < count:
            # A batch of seeds holds nothing else, because the other proposals depend on the seeds' results.
            candidates = seeds or chain(combined, self._explorations())
            if (config := next(filter(self._is_new, candidates), None)) is None:
                break
            self._proposed.add(config_key(config))
            batch.append({name: config[name] for name in self._space.choices})
        return batch

    def tell(self, trial: Trial) -> None:
        """Record a trial's result. Optuna is told only if the config lies inside the current space."""
        self._latest[config_key(trial.config)] = trial
        self._proposed.add(config_key(trial.config))
        choices = self._space.choices
        if all(trial.config.get(name) in values for name, values in choices.items()):
            indices = {name: values.index(trial.config[name]) for name, values in choices.items()}
            # A failure scores zero: TPE learns nothing from a trial marked as failed.
            value = trial.tokens_per_s or 0.0
            self._study.add_trial(
                optuna.trial.create_trial(params=indices, distributions=self._distributions, value=value)
            )

    def best_trials(self, count: int, among: Iterable[Trial] | None = None) -> list[Trial]:
        """Return the `count` fastest successful trials of legal configs, using each config's latest trial."""
        latest = self._latest if among is None else {config_key(trial.config): trial for trial in among}
        passed = (trial for trial in latest.values() if trial.outcome == "ok" and self._space.is_legal(trial.config))
        return sorted(passed, key=lambda trial: -(trial.tokens_per_s or 0.0))[:count]

    def _explorations(self) -> Iterator[Parameters]:
        """Yield candidates, legal or not: on every other call the best configs' neighbours, then TPE's, then random."""
        choices = self._space.choices
        # TPE finds the right region, but seldom proposes the last untried neighbours of the best config.
        if len(self._proposed) % 2:
            for best in self.best_trials(_LOCAL_SEARCH_STARTS):
                yield from neighbours(best.config, choices)
        for _ in range(_SAMPLER_ATTEMPTS):
            asked = self._study.ask(self._distributions)
            self._study.tell(asked, state=optuna.trial.TrialState.FAIL)  # `self.tell` adds the real result
            yield {name: choices[name][index] for name, index in asked.params.items()}
        for _ in range(_RANDOM_ATTEMPTS):
            yield {name: self._random.choice(values) for name, values in choices.items()}

    def _combined_changes(self) -> Iterator[Parameters]:
        """Yield the best config with more and more of the changes that helped elsewhere, as small gains tend to add."""
        for best in self.best_trials(1):
            combined = best.config
            for name, value in promising_changes(best.config, self._latest.values()):
                if self._space.is_legal(changed := {**combined, name: value}):
                    yield (combined := changed)

    def _is_new(self, config: Parameters) -> bool:
        return config_key(config) not in self._proposed and self._space.is_legal(config)


def _distribution(values: tuple[Any, ...]) -> BaseDistribution:
    if type(values[0]) is int and len(values) > 2:  # TPE tells two values apart better as categories
        return IntDistribution(0, len(values) - 1)
    return CategoricalDistribution(range(len(values)))
