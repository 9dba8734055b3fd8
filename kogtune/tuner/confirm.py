"""Times the finalists again. The search's best figure is partly luck, and a machine's speed drifts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import sqrt
from statistics import mean, median, stdev

from kogtune.db.records import Parameters, Trial
from kogtune.tuner.search import identity

ROUNDS = 5
_LEAST_GAIN = 0.002
_STANDARD_ERRORS = 3.0  # Student's t for 5 rounds: chance gives this about one time in 50


@dataclass
class Contender:
    config: Parameters
    speeds: list[float] = field(default_factory=list)  # one for each round

    @property
    def tokens_per_s(self) -> float:
        return median(self.speeds)

    def beats(self, other: "Contender") -> bool:
        """Compared round by round, so that drift cancels."""
        gains = [ours / theirs - 1 for ours, theirs in zip(self.speeds, other.speeds, strict=True)]
        return mean(gains) > max(_LEAST_GAIN, _STANDARD_ERRORS * stdev(gains) / sqrt(len(gains)))


def race(configs: Sequence[Parameters], run: Callable[[Parameters], Trial]) -> list[Contender]:
    """Time the configs in turn, round after round. One that fails even once drops out."""
    contenders = list({identity(config): Contender(config) for config in configs}.values())
    for _ in range(ROUNDS):
        for contender in list(contenders):
            if speed := run(contender.config).tokens_per_s:
                contender.speeds.append(speed)
            else:
                contenders.remove(contender)
    return contenders


def pick(contenders: Sequence[Contender], incumbent: Parameters) -> Contender:
    """The fastest that beats the incumbent beyond the noise, or else the incumbent."""
    holder = next((contender for contender in contenders if contender.config == incumbent), None)
    if holder is not None:
        contenders = [contender for contender in contenders if contender.beats(holder)] or [holder]
    return max(contenders, key=lambda contender: contender.tokens_per_s)
