"""Exponential backoff for jobs and surveys that keep failing."""

from collections.abc import Container
from dataclasses import dataclass

from kogtune.durations import roughly


@dataclass(frozen=True)
class Failure:
    """A subject's latest failure. It may be tried again at the time `until`."""

    cause: str
    delay_s: float
    until: float

    def describe(self) -> str:
        return f"{self.cause}; the next try is {roughly(self.delay_s)} later"


class Backoff:
    """Tracks a delay for each subject, which doubles from `first_s` to `longest_s` with each failure."""

    def __init__(self, first_s: float, longest_s: float) -> None:
        self._first_s, self._longest_s = first_s, longest_s
        self._failures: dict[str, Failure] = {}

    def add(self, subject: str, cause: str, now: float) -> Failure:
        earlier = self._failures.get(subject)
        delay_s = min(2 * earlier.delay_s if earlier else self._first_s, self._longest_s)
        self._failures[subject] = Failure(cause, delay_s, now + delay_s)
        return self._failures[subject]

    def pending(self, subject: str, now: float) -> Failure | None:
        """Return the subject's latest failure if its delay hasn't passed yet, else None."""
        failure = self._failures.get(subject)
        return failure if failure and now < failure.until else None

    def forget(self, subject: str) -> None:
        self._failures.pop(subject, None)

    def keep_only(self, subjects: Container[str]) -> None:
        self._failures = {subject: failure for subject, failure in self._failures.items() if subject in subjects}
