"""Measures the effect of each parameter from trials that differ only in that parameter."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from kogtune.db.records import Trial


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
