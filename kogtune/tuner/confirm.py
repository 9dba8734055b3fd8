"""Times the finalists again. The search's best figure is partly luck, and a machine's speed drifts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import log, sqrt
from statistics import mean, median, stdev

from kogtune.db.records import Parameters, Trial
from kogtune.tuner.search import identity

ROUNDS, REMATCH_ROUNDS = 5, 15
_LEAST_GAIN = 0.002
# Student's t for so many rounds: chance gives each about one time in 1,000.
_STANDARD_ERRORS = {ROUNDS: 7.2, REMATCH_ROUNDS: 3.8}

Run = Callable[[Parameters], Trial]


@dataclass
class Contender:
    config: Parameters
    speeds: list[float] = field(default_factory=list)  # one for each round

    @property
    def tokens_per_s(self) -> float:
        return median(self.speeds)

    def gains(self, other: "Contender") -> list[float]:
        """Round by round, so that drift cancels. As logarithms, or one freak round would hide even a large gain."""
        return [log(ours / theirs) for ours, theirs in zip(self.speeds, other.speeds, strict=True)]

    def beats(self, other: "Contender") -> bool:
        gains = self.gains(other)
        return mean(gains) > max(_LEAST_GAIN, _STANDARD_ERRORS[len(gains)] * stdev(gains) / sqrt(len(gains)))


def race(configs: Sequence[Parameters], run: Run, rounds: int = ROUNDS) -> list[Contender]:
    """Time the configs in turn, there and back again. One that fails even once drops out."""
    contenders = list({identity(config): Contender(config) for config in configs}.values())
    for number in range(rounds):
        for contender in contenders[:: -1 if number % 2 else 1]:
            if speed := run(contender.config).tokens_per_s:
                contender.speeds.append(speed)
            else:
                contenders.remove(contender)
    return contenders


def pick(contenders: Sequence[Contender], incumbent: Parameters, run: Run) -> Contender:
    """The fastest if it beats the incumbent beyond the noise, or else the incumbent.

    A lead that the noise could explain earns a rematch, whose fresh timings owe nothing to the luck of being picked.
    """
    best = max(contenders, key=lambda contender: contender.tokens_per_s)
    holder = next((contender for contender in contenders if contender.config == incumbent), None)
    if holder is None or best.beats(holder):
        return best
    if mean(best.gains(holder)) <= _LEAST_GAIN:
        return holder
    match race([holder.config, best.config], run, REMATCH_ROUNDS):
        case [again, challenger]:
            return best if challenger.beats(again) else holder
        case [survivor] if survivor.config == best.config:
            return best
    return holder
