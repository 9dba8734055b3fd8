"""Picks the winner by timing the best configs again, as the search's best timing is partly luck and speeds drift."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import log, sqrt
from statistics import mean, median, stdev

from kogtune.db.records import Parameters
from kogtune.tuner.search import config_key

ROUNDS, RETEST_ROUNDS = 5, 15
_MIN_GAIN = 0.002
# The critical value of Student's t for each number of rounds. Noise alone exceeds it about once in 1,000 tries.
_T_THRESHOLDS = {ROUNDS: 7.2, RETEST_ROUNDS: 3.8}

Run = Callable[[Parameters], float | None]  # times a config once, and returns its tokens/s or None if it failed


@dataclass
class Finalist:
    """A config and its timings in the confirmation."""

    config: Parameters
    speeds: list[float] = field(default_factory=list)  # one for each round

    @property
    def tokens_per_s(self) -> float:
        return median(self.speeds)

    def gains(self, other: "Finalist") -> list[float]:
        """Return the log of the speed ratio to `other` in each round.

        Pairing the rounds cancels drift. Without the log, one outlier could hide even a large gain.
        """
        return [log(ours / theirs) for ours, theirs in zip(self.speeds, other.speeds, strict=True)]

    def beats(self, other: "Finalist") -> bool:
        """Return whether this config is faster than `other` by over `_MIN_GAIN`, and passes a paired t-test."""
        gains = self.gains(other)
        return mean(gains) > max(_MIN_GAIN, _T_THRESHOLDS[len(gains)] * stdev(gains) / sqrt(len(gains)))


def time_interleaved(configs: Sequence[Parameters], run: Run, rounds: int = ROUNDS) -> list[Finalist]:
    """Time each distinct config once a round, reversing the order every round. Drop any config that fails."""
    finalists = list({config_key(config): Finalist(config) for config in configs}.values())
    for number in range(rounds):
        for finalist in finalists[:: -1 if number % 2 else 1]:
            if speed := run(finalist.config):
                finalist.speeds.append(speed)
            else:
                finalists.remove(finalist)
    return finalists


def pick_winner(finalists: Sequence[Finalist], incumbent: Parameters, run: Run) -> Finalist:
    """Return the fastest finalist if it beats `incumbent` (the config in use) beyond the noise, else the incumbent.

    If noise could explain the gain, both are timed again for more rounds. Only the new timings count, because the first
    ones favour whichever config was picked as the fastest.
    """
    best = max(finalists, key=lambda finalist: finalist.tokens_per_s)
    current = next((finalist for finalist in finalists if finalist.config == incumbent), None)
    if current is None or best.beats(current):
        return best
    if mean(best.gains(current)) <= _MIN_GAIN:
        return current
    match time_interleaved([current.config, best.config], run, RETEST_ROUNDS):
        case [retimed, challenger]:
            return best if challenger.beats(retimed) else current
        case [survivor] if survivor.config == best.config:
            return best
    return current
