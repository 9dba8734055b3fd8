"""Measures the effect of each parameter from trials that differ only in that parameter."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import mean
from typing import Any

from kogtune.db.records import Parameters, Trial


def comparisons(trials: Iterable[Trial]) -> Iterator[tuple[str, dict[Any, float]]]:
    """For each group of trials that differ in only one parameter, yield its name and the tokens/s at each value."""
    # Each (name, value) pair gets one bit, so a config is a bit mask, and `mask - bit` identifies its other settings.
    bits: dict[tuple[str, Any], int] = defaultdict(lambda: 1 << len(bits))
    groups: dict[tuple[str, int], dict[Any, float]] = defaultdict(dict)
    for trial in trials:
        if speed := trial.tokens_per_s:
            own = [bits[setting] for setting in trial.config.items()]
            mask = sum(own)
            for (name, value), bit in zip(trial.config.items(), own, strict=True):
                groups[name, mask - bit][value] = speed
    return ((name, speeds) for (name, _), speeds in groups.items() if len(speeds) > 1)


def promising_changes(config: Parameters, trials: Iterable[Trial]) -> list[tuple[str, Any]]:
    """Return the (parameter, value) changes to `config` that were faster in past trials, largest gain first.

    Each parameter appears at most once, with its best value.
    """
    ratios = defaultdict(list)
    for name, speeds in comparisons(trials):
        if current := speeds.get(config.get(name)):
            for value, speed in speeds.items():
                ratios[name, value].append(speed / current)
    best: dict[str, Any] = {}
    for name, value in sorted(ratios, key=lambda change: -mean(ratios[change])):
        if mean(ratios[name, value]) > 1:
            best.setdefault(name, value)
    return list(best.items())
