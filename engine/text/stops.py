"""Finds stop strings in streamed text. The result doesn't depend on how the text is cut into fragments."""

from collections.abc import Iterable

from kogtune.engine.text.fragments import Buffer, Fragment


class StopScanner:
    """Passes text through up to the first stop string, holding back whatever could be the start of one.

    A stop string may include a special token, but can't begin inside one: "end" doesn't match `<|end_of_turn|>`.
    """

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops, self._held = [stop for stop in stops if stop], Buffer()
        self._starts: list[int] = []  # offsets in the held text at which a stop string may have begun
        self.has_stopped = False
        self.matched: str | None = None  # the stop string that ended the text

    def push(self, fragment: Fragment) -> list[Fragment]:
        """Add a fragment, and return the text that can no longer be part of a stop string.

        If several stop strings match, the one that ends first wins, and the longest breaks a tie.
        """
        if self.has_stopped or not fragment.text:
            return []
        if not self._stops:
            return [fragment]
        new = len(self._held.text)
        self._held.append(fragment)
        text = self._held.text
        starts = [*self._starts, *range(new, new + 1 if fragment.is_special else len(text))]
        if found := [(at + len(stop), at) for at in starts for stop in self._stops if text.startswith(stop, at)]:
            self.has_stopped = True
            end, start = min(found)
            self.matched = text[start:end]
            return self._held.take(start)
        starts = [at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)]
        cut = starts[0] if starts else len(text)
        self._starts = [at - cut for at in starts]
        return self._held.take(cut)

    def flush(self) -> list[Fragment]:
        """Return the held text, once no more text can arrive to complete a stop string."""
        self._starts = []
        return [] if self.has_stopped else self._held.take(len(self._held.text))
