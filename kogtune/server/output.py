"""Turns a reply's fragments into what the client receives: tool calls, and text that ends at a stop string."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from kogtune.engine.text.fragments import Fragment, visible_text
from kogtune.engine.text.stops import StopScanner
from kogtune.server.calls import ToolCall, ToolParser


class OutputParser:
    """Passes fragments through a stop scanner, the tool-call parser, and then a second stop scanner."""

    def __init__(self, stops: Sequence[str], tools: ToolParser) -> None:
        # The second scanner finds a stop string that forms only once a special token has been left out.
        self._stops, self._tools, self._visible_stops = StopScanner(stops), tools, StopScanner(stops)

    @property
    def has_stopped(self) -> bool:
        return self._stops.has_stopped or self._visible_stops.has_stopped

    def push(self, fragments: Iterable[Fragment]) -> list[str | ToolCall]:
        passed = (each for fragment in fragments for each in self._stops.push(fragment))
        return _joined(self._until_stop(result for fragment in passed for result in self._tools.push(fragment)))

    def finish(self) -> list[str | ToolCall]:
        """End the reply, and return the text and calls that were held back."""
        results = [result for fragment in self._stops.flush() for result in self._tools.push(fragment)]
        return _joined([*self._until_stop(results + self._tools.finish()), visible_text(self._visible_stops.flush())])

    def _until_stop(self, results: Iterable[str | ToolCall]) -> Iterator[str | ToolCall]:
        for result in results:
            if isinstance(result, str):
                yield visible_text(self._visible_stops.push(Fragment(result)))
            elif not self._visible_stops.has_stopped:
                yield from (visible_text(self._visible_stops.flush()), result)


def _joined(results: Iterable[str | ToolCall]) -> list[str | ToolCall]:
    """Join adjacent strings, and drop empty ones."""
    runs = groupby(filter(None, results), key=lambda result: isinstance(result, str))
    return [result for is_text, run in runs for result in (["".join(map(str, run))] if is_text else run)]
