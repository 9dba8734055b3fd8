"""Stop strings. Where the text ends doesn't depend on how it was cut into fragments."""

from collections.abc import Iterable

from kogtune.engine.text.fragments import Buffer, Fragment


class StopScanner:
    """A stop string may include a special token, but can't begin inside one: "end" doesn't match `<|end_of_turn|>`."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._stops, self._held = [stop for stop in stops if stop], Buffer()
        self._starts: list[int] = []  # where in the held text a stop string may have begun
        self.has_stopped = False

    def push(self, fragment: Fragment) -> list[Fragment]:
        """Return what can't be part of a stop string. The first to be completed wins, and then the longest."""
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
            return self._held.take(min(found)[1])
        starts = [at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)]
        cut = starts[0] if starts else len(text)
        self._starts = [at - cut for at in starts]
        return self._held.take(cut)

    def flush(self) -> list[Fragment]:
        """Return what is held back, since nothing will complete it."""
        self._starts = []
        return [] if self.has_stopped else self._held.take(len(self._held.text))
