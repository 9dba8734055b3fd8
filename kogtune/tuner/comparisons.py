"""What one parameter does, as told by trials that differ in nothing else."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from statistics import mean
from typing import Any

from kogtune.db.records import Parameters, Trial


def comparisons(trials: Iterable[Trial]) -> Iterator[tuple[str, dict[Any, float]]]:
    """For each set of trials that differ in one parameter alone, yield its name and the speed at each value."""
    # A config is a mask with one bit for each of its settings, so the rest of it is one subtraction away.
    bits: dict[tuple[str, Any], int] = defaultdict(lambda: 1 << len(bits))
    alike: dict[tuple[str, int], dict[Any, float]] = defaultdict(dict)
    for trial in trials:
        if speed := trial.tokens_per_s:
            own = [bits[setting] for setting in trial.config.items()]
            mask = sum(own)
            for (name, value), bit in zip(trial.config.items(), own, strict=True):
                alike[name, mask - bit][value] = speed
    return ((name, speeds) for (name, _), speeds in alike.items() if len(speeds) > 1)


def promising_changes(config: Parameters, trials: Iterable[Trial]) -> list[tuple[str, Any]]:
    """For each parameter, the value that has done best against this config's, if one has beaten it. Largest first."""
    ratios = defaultdict(list)
    for name, speeds in comparisons(trials):
        if ours := speeds.get(config.get(name)):
            for value, speed in speeds.items():
                ratios[name, value].append(speed / ours)
    best: dict[str, Any] = {}
    for name, value in sorted(ratios, key=lambda change: -mean(ratios[change])):
        if mean(ratios[name, value]) > 1:
            best.setdefault(name, value)
    return list(best.items())
