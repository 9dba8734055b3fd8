"""Divides a run's time between the search and the confirmation."""

import time

from kogtune.tuner.confirm import ROUNDS

_USUAL_FINALISTS = 5
_LEAST_FINALISTS = 3  # the config in use, the default and the fastest
_CHECK_RUNS = 10  # the winner's check takes about as long as this many timed runs
_MAX_CONFIRMATION_SHARE = 0.5


class Budget:
    """The time that is left. `run_s` is how long one timed reply takes, or 0 if that isn't known yet."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._end = seconds, time.monotonic() + seconds

    @property
    def left_s(self) -> float:
        return self._end - time.monotonic()

    def search_left_s(self, run_s: float) -> float:
        """Return the time that the search may still take, if the confirmation is to fit in the rest."""
        return self.left_s - min(
            (_USUAL_FINALISTS * ROUNDS + _CHECK_RUNS) * run_s, _MAX_CONFIRMATION_SHARE * self._seconds
        )

    def finalists(self, most: int, run_s: float) -> int:
        """Return how many of `most` finalists there is time to confirm."""
        return min(most, max(int(self.left_s / run_s / ROUNDS), _LEAST_FINALISTS)) if run_s else most
