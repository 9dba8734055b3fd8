"""Stop strings. Where the text ends doesn't depend on how it was cut into pieces."""

from collections.abc import Iterable


class StopScanner:
    def __init__(self, stops: Iterable[str]) -> None:
        self._stops, self._held = [stop for stop in stops if stop], ""
        self.has_stopped = False

    def push(self, piece: str) -> str:
        """The text that can't be part of a stop string. The first to be completed wins, and then the longest."""
        text = self._held + piece
        found = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        self.has_stopped = bool(found)
        cut = min(found)[1] if found else unfinished_from(text, self._stops)
        self._held = "" if found else text[cut:]
        return text[:cut]

    def flush(self) -> str:
        return self._held


def unfinished_from(text: str, marks: Iterable[str]) -> int:
    """Where the longest end of `text` begins that could grow into one of the marks."""
    starts = (
        start
        for mark in marks
        for start in range(max(len(text) - len(mark) + 1, 0), len(text))
        if mark.startswith(text[start:])
    )
    return min(starts, default=len(text))
