"""Chooses how long a draft is, from how often a request's drafts were right and from what a drafted token costs."""

from collections import deque
from collections.abc import Callable
from statistics import median

from kogtune.engine.backends.batch import Draft
from kogtune.kernels.dimensions import Dimensions
from kogtune.kernels.drafts import MAX_MATCH

_MOST_EVIDENCE = int(MAX_MATCH.value)
NEVER = _MOST_EVIDENCE + 1  # no match is this long

_PRIOR_WEIGHT = 4  # the drafter's prior counts as this many observations
_MEMORY = 0.99  # of an observation, after each step. Forgetting lets a request that gave up on drafts try again.

# A drafted token's cost until it has been timed, in plain steps. With experts, each row has more weights to read.
_DENSE_COST, _SPARSE_COST = 0.03, 0.25
_LEAST_TIMINGS, _KEPT_TIMINGS = 5, 101
_LEAST_COST = 0.002  # noise can make a row look free
_STALE_STEPS = 4096  # after this many without drafts, the cost is timed afresh, or one that was too high would stay


class Acceptance:
    """How often one request's drafted tokens were right, by their *evidence*.

    That is the length of the draft's n-gram match, if it has one, plus the drafted tokens before this one.
    """

    def __init__(self, prior: Callable[[int], float]) -> None:
        self._prior = [prior(evidence) for evidence in range(_MOST_EVIDENCE + 1)]
        self._right, self._tried = [0.0] * len(self._prior), [0.0] * len(self._prior)

    def record(self, draft: Draft, accepted: int) -> None:
        """Learn from a draft. Its tokens after the first wrong one say nothing."""
        for index in range(min(accepted + 1, len(draft.tokens))):
            evidence = min(draft.match + index, _MOST_EVIDENCE)
            self._tried[evidence] += 1
            self._right[evidence] += index < accepted

    def age(self, steps: int) -> None:
        kept = _MEMORY**steps
        self._right, self._tried = [it * kept for it in self._right], [it * kept for it in self._tried]

    def expected_tokens(self, match: int, most: int) -> list[float]:
        """Return the tokens that a step should give with a draft of each length from 0 to `most`."""
        chance, tokens = 1.0, [1.0]
        for index in range(most):
            evidence = min(match + index, _MOST_EVIDENCE)
            right = self._right[evidence] + _PRIOR_WEIGHT * self._prior[evidence]
            chance *= right / (self._tried[evidence] + _PRIOR_WEIGHT)
            tokens.append(tokens[-1] + chance)
        return tokens

    def best_length(self, match: int, most: int, cost: float) -> int:
        """Return the length, up to `most`, that gives the most tokens for its time. A drafted token takes `cost`."""
        speeds = [tokens / (1 + cost * length) for length, tokens in enumerate(self.expected_tokens(match, most))]
        return speeds.index(max(speeds))

    def least_matches(self, most: int, cost: float) -> list[int]:
        """Return, for each of `most` rows, the shortest match that is worth a draft in it, or `NEVER`."""
        lengths = [self.best_length(match, most, cost) for match in range(1, NEVER)]
        return [next((match for match, it in enumerate(lengths, 1) if it > row), NEVER) for row in range(most)]


class DraftCost:
    """The time that a drafted token adds to a step, as a share of a plain step. It includes the drafter's time."""

    def __init__(self, dims: Dimensions) -> None:
        self._assumed = _SPARSE_COST if dims.experts else _DENSE_COST
        self._timings: deque[float] = deque(maxlen=_KEPT_TIMINGS)
        self._plain: tuple[int, float] | None = None  # the last plain step's sequences and seconds
        self._plain_steps = 0  # since the last with drafts

    @property
    def needs_plain_step(self) -> bool:
        return self._plain is None

    @property
    def value(self) -> float:
        if len(self._timings) < _LEAST_TIMINGS:
            return self._assumed
        return max(median(self._timings), _LEAST_COST)

    def start_batch(self) -> None:
        """Forget the last plain step, as other sequences take other times."""
        self._plain = None

    def record(self, sequences: int, drafted: int, seconds: float) -> None:
        self._plain_steps = 0 if drafted else self._plain_steps + 1
        if self._plain_steps == _STALE_STEPS:
            self._timings.clear()
        if not drafted:
            self._plain = (sequences, seconds) if seconds > 0 else self._plain  # a coarse timer may not have moved
        elif self._plain and self._plain[0] == sequences:
            self._timings.append((seconds / self._plain[1] - 1) / drafted)
