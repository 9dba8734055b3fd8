"""Turns a reply's fragments into its parts: thoughts, tool calls, and text that ends at a stop string."""

from collections.abc import Iterable, Sequence

from kogtune.engine.text.fragments import Fragment, visible_text
from kogtune.engine.text.harmony import Channels
from kogtune.engine.text.stops import StopScanner
from kogtune.engine.text.thought_parser import thought_parser
from kogtune.engine.text.thoughts import Thoughts
from kogtune.server.parts import CallEnd, Part, Text, Thought, joined
from kogtune.server.tools.parser import CallParser


class OutputParser:
    """Parses one reply.

    Thoughts that are split off aren't part of the text, so stop strings don't apply to them:

        split:      thoughts -> stop strings -> calls -> stop strings
        not split:  stop strings -> thoughts -> calls -> stop strings

    Harmony always takes the first order, so that no stop string matches a header. The last step finds a stop
    string that forms only once a special token has been left out.
    """

    def __init__(
        self,
        stops: Sequence[str],
        calls: CallParser | None = None,
        thoughts: Thoughts | Channels | None = None,
        splits_thoughts: bool = False,
    ) -> None:
        self.has_called = False  # a call is complete
        self._stops, self._visible_stops, self._has_stops = StopScanner(stops), StopScanner(stops), any(stops)
        self._calls, self._splits_thoughts = calls, splits_thoughts and thoughts is not None
        if calls and not thoughts:  # a model may think although its template doesn't, and that is still no call
            thoughts = Thoughts()
        self._thoughts = thought_parser(thoughts, self._splits_thoughts) if thoughts else None
        self._scans_first = not self._splits_thoughts and not isinstance(thoughts, Channels)
        self._closing_stop = None
        if isinstance(thoughts, Thoughts) and self._splits_thoughts:
            self._closing_stop = next((stop for stop in stops if stop.strip() == thoughts.closing), None)
        self._parts: list[Part] = []

    @property
    def is_plain(self) -> bool:
        """Whether all further text would pass through as it is, so that the caller may skip `push`."""
        return not (self._has_stops or self._calls) and (not self._thoughts or self._thoughts.is_done)

    @property
    def is_thinking(self) -> bool:
        return self._thoughts is not None and self._thoughts.is_thinking

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the reply."""
        if self._closing_stop and self._thoughts and self._thoughts.has_closed:
            return self._closing_stop
        return self._visible_stops.matched or self._stops.matched

    @property
    def has_stopped(self) -> bool:
        """Whether the reply is over: a stop string has matched, or it has made the one call that it may."""
        return self.stop_string is not None or (self._calls is not None and self._calls.has_stopped)

    def push(self, fragments: Iterable[Fragment]) -> list[Part]:
        """Add fragments, and return the parts that later ones can't change."""
        for fragment in fragments:
            if fragment.text:
                for passed in self._stops.push(fragment) if self._scans_first else (fragment,):
                    self._find_thoughts(passed)
        return self._take_parts()

    def finish(self) -> list[Part]:
        """End the reply, and return the parts that were held back."""
        for fragment in self._stops.flush() if self._scans_first else ():
            self._find_thoughts(fragment)
        if self._thoughts:
            self._add(*self._thoughts.finish())
        for fragment in self._stops.flush():
            self._find_calls(fragment)
        for part in self._calls.finish() if self._calls else ():
            self._emit(part)
        self._parts.append(Text(visible_text(self._visible_stops.flush())))
        return self._take_parts()

    def _find_thoughts(self, fragment: Fragment) -> None:
        if self._thoughts and not self._thoughts.is_done:
            self._add(*self._thoughts.push(fragment))
        else:
            self._add("", [fragment])

    def _add(self, thought: str, answer: list[Fragment]) -> None:
        if thought:
            self._emit(Thought(thought) if self._splits_thoughts else Text(thought))
        if self._closing_stop and self.stop_string == self._closing_stop:
            return
        for fragment in answer:
            for passed in (fragment,) if self._scans_first else self._stops.push(fragment):
                self._find_calls(passed)

    def _find_calls(self, fragment: Fragment) -> None:
        if self._calls:
            for part in self._calls.push(fragment):
                self._emit(part)
        elif not fragment.is_special:
            self._emit(Text(fragment.text))

    def _emit(self, part: Part) -> None:
        if self._has_stops:
            if self._visible_stops.has_stopped:
                return
            if isinstance(part, Text):
                part = Text(visible_text(self._visible_stops.push(Fragment(part.text))))
            else:
                self._parts.append(Text(visible_text(self._visible_stops.flush())))
        self.has_called |= isinstance(part, CallEnd) and part.is_complete
        self._parts.append(part)

    def _take_parts(self) -> list[Part]:
        parts, self._parts = self._parts, []
        return parts if len(parts) == 1 and getattr(parts[0], "text", True) else joined(parts)
