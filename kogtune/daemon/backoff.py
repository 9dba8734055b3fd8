"""Spaces out the attempts at whatever keeps failing."""

from collections.abc import Container
from dataclasses import dataclass

_FIRST_S, _LONGEST_S = 60, 6 * 3600


@dataclass(frozen=True)
class Failure:
    cause: str
    delay_s: float
    until: float


class Backoff:
    def __init__(self) -> None:
        self._failures: dict[str, Failure] = {}

    def add(self, subject: str, cause: str, now: float) -> Failure:
        earlier = self._failures.get(subject)
        delay_s = min(2 * earlier.delay_s, _LONGEST_S) if earlier else _FIRST_S
        self._failures[subject] = Failure(cause, delay_s, now + delay_s)
        return self._failures[subject]

    def holding(self, subject: str, now: float) -> Failure | None:
        failure = self._failures.get(subject)
        return failure if failure and now < failure.until else None

    def keep_only(self, subjects: Container[str]) -> None:
        self._failures = {subject: failure for subject, failure in self._failures.items() if subject in subjects}
