"""Estimates the speed of untried configs with a Gaussian process, from a search's own trials and similar studies.

Speeds of different tasks can't be compared, so the process models a *score*: 0 for a study's best config, and
falling with the log of the shortfall from it. The log keeps a few very slow configs from hiding a gain of 1%.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from math import erf, log1p, log2, pi, sqrt
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kogtune.db.records import Parameters
from kogtune.tuner.experience import Experience

Array = NDArray[np.float64]

_SHORTFALL_UNIT = 0.02  # the score is about linear in shortfalls below this
_NOISE = 0.02  # the variance of one timing's score
_PARAMETER_WEIGHT = 0.25  # how much of a config's score one parameter can explain
_NEIGHBOUR_CORRELATION = 0.7  # of two different values of a number, however close: 128 CTAs behave unlike 132
_OFFSET = 3.0  # the variance of the search's own level, as its best so far may be well short of the true best
_RELATED_SPREAD = 0.6  # the standard deviation that a related study's scores are scaled to
_WINNER_RESIDUAL = 1.5  # a lone winner is taken to stand out a little more than the best of a study does
_UCB_BETA = 1.5  # a config is ranked by its estimate plus this many standard deviations


def score(speed_ratio: float) -> float:
    """Return the score of a config whose speed is this fraction of the best."""
    return -log1p((1 - speed_ratio) / _SHORTFALL_UNIT)


class Surrogate:
    """The posterior after `own`, the search's configs with their scores. `prior` gives the score to expect of any."""

    def __init__(
        self,
        names: Sequence[str],
        prior: Callable[[Parameters], float],
        experience: Experience | None,
        own: Sequence[tuple[Parameters, float]],
    ) -> None:
        self._names, self._prior = names, prior
        known = [*((0, config, it - prior(config)) for config, it in own), *_related(experience)]
        self._configs = [config for _, config, _ in known]
        studies = np.array([study for study, _, _ in known], dtype=int)
        tasks = [experience.task, *(it.task for it in experience.studies)] if experience else []
        similarity = np.array([[one.similarity(other) for other in tasks] for one in tasks] or [[1.0]])
        self._similarity, self._offsets = similarity[0, studies], _OFFSET * (studies == 0)

        covariance = similarity[np.ix_(studies, studies)] * self._correlation(self._configs, self._configs)
        covariance += np.outer(studies == 0, self._offsets) + _NOISE * np.eye(len(known))
        self._inverse = np.linalg.inv(covariance)
        self._weights = self._inverse @ np.array([residual for _, _, residual in known])

    def estimates(self, configs: Sequence[Parameters]) -> Array:
        estimates: Array = np.array(list(map(self._prior, configs))) + self._with_known(configs) @ self._weights
        return estimates

    def choose(self, candidates: Sequence[Parameters], pending: Sequence[Parameters]) -> Iterator[Parameters]:
        """Yield the candidates, the most worth trying first.

        Each that is yielded or `pending` will be timed, which lowers the variance of its neighbours too. So a batch
        spreads over several ideas.
        """
        configs = [*pending, *candidates]
        estimates, covariance = self.estimates(configs), self._covariance(configs)
        variances, explained = covariance.diagonal().copy(), np.zeros((0, len(configs)))
        for turn in range(len(configs)):
            at = turn if turn < len(pending) else int(np.argmax(estimates + _UCB_BETA * np.sqrt(variances.clip(0))))
            if turn >= len(pending):
                yield configs[at]
            row = (covariance[at] - explained[:, at] @ explained) / sqrt(variances[at] + _NOISE)
            explained, variances, estimates[at] = np.vstack([explained, row]), variances - row**2, -np.inf

    def expected_gain(self, candidates: Sequence[Parameters], best: Parameters) -> float:
        """Return the most that timing one of the candidates is expected to gain over `best`, as a fraction."""
        estimates, covariance = self.estimates([best, *candidates]), self._covariance([best, *candidates])
        gaps = estimates[1:] - estimates[0]
        deviations = np.sqrt(covariance.diagonal()[1:] + covariance[0, 0] - 2 * covariance[0, 1:])
        return _SHORTFALL_UNIT * max(map(_mean_positive_part, gaps, deviations), default=0.0)

    def _covariance(self, configs: Sequence[Parameters]) -> Array:
        with_known = self._with_known(configs)
        return self._correlation(configs, configs) + _OFFSET - with_known @ self._inverse @ with_known.T

    def _with_known(self, configs: Sequence[Parameters]) -> Array:
        covariance: Array = self._correlation(configs, self._configs) * self._similarity + self._offsets
        return covariance

    def _correlation(self, rows: Sequence[Parameters], columns: Sequence[Parameters]) -> Array:
        """Return a product over the parameters, so that single effects count most and their interactions less."""
        product = np.ones((len(rows), len(columns)))
        for name in self._names:
            ours, theirs = ([config.get(name) for config in configs] for configs in (rows, columns))
            places = {value: place for place, value in enumerate({*ours, *theirs})}
            if len(places) > 1:
                table = np.array([[1 + _PARAMETER_WEIGHT * (_nearness(a, b) - 1) for b in places] for a in places])
                product *= table[:, _places(theirs, places)][_places(ours, places)]
        return product


def _related(experience: Experience | None) -> Iterator[tuple[int, Parameters, float]]:
    """Yield each related trial's study, numbered from 1, with its config and how far it stands out in that study.

    Configs differ by 2% for a large model and by 30% for a small one, so each study's scores are standardised.
    """
    for number, study in enumerate(experience.studies if experience else (), 1):
        speeds = [trial.tokens_per_s or 0.0 for trial in study.trials]
        scores = np.array([score(speed / speeds[0]) for speed in speeds])
        residuals = (
            _RELATED_SPREAD * (scores - scores.mean()) / scores.std() if scores.std() else scores + _WINNER_RESIDUAL
        )
        for trial, residual in zip(study.trials, residuals, strict=True):
            yield number, trial.config, residual


def _places(values: Sequence[Any], places: Mapping[Any, int]) -> NDArray[np.intp]:
    return np.array([places[value] for value in values], dtype=np.intp)


def _nearness(one: Any, other: Any) -> float:
    if one == other:
        return 1.0
    if type(one) is type(other) is int and min(one, other) > 0:
        return float(_NEIGHBOUR_CORRELATION * 2 ** -abs(log2(one) - log2(other)))
    return 0.0


def _mean_positive_part(mean: float, deviation: float) -> float:
    """Return the expected value of max(x, 0) for a normal x."""
    z = mean / deviation
    return float(mean * (1 + erf(z / sqrt(2))) / 2 + deviation * np.exp(-z * z / 2) / sqrt(2 * pi))
