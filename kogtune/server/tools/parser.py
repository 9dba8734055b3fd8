"""Finds tool calls in a reply as it streams. Anything that doesn't parse as a call stays text."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from kogtune.engine.text.fragments import Fragment
from kogtune.server.parts import Arguments, CallEnd, CallStart, Part, Text
from kogtune.server.tools.choice import Tool, ToolChoice
from kogtune.server.tools.reader import SPACE, MismatchError, Parsing, Reader

if TYPE_CHECKING:
    from kogtune.server.tools.format import ToolFormat


class CallParser:
    """Parses one reply. Wherever a call could begin, the format reads `text` and reports what it finds.

    The parser writes the braces around a call's arguments itself. The closing one waits for `end_call`, so the
    arguments of a call that breaks are never valid JSON.
    """

    def __init__(self, tool_format: "ToolFormat", tools: Sequence[Tool], choice: ToolChoice) -> None:
        self.text = Reader(tool_format.markers)
        self.tools = {tool["function"]["name"]: tool for tool in tools}
        self.has_spoken = False  # the reply has text that isn't a call
        self.has_stopped = False  # the reply has made the one call that it may
        self._format, self._allows_several = tool_format, choice.allows_several
        self._boundaries = frozenset(SPACE).union(marker[0] for marker in tool_format.markers)
        self._needs_parsing = re.compile("|".join([r"\s$", *(re.escape(marker[0]) for marker in tool_format.markers)]))
        self._parts: list[Part] = []
        self._written: list[str] = []
        self._held_from = 0  # the text before this index has been passed on, or was part of a call
        self._is_in_call = self._follows_call = False
        self._parsing = self._parse()

    def push(self, fragment: Fragment) -> list[Part]:
        """Add a fragment, and return the parts that later fragments can't change."""
        if not fragment.text or self.has_stopped:
            return []
        is_in_prose = self.has_spoken and not self._follows_call and self._held_from == len(self.text)
        if is_in_prose and not fragment.is_special and not self._needs_parsing.search(fragment.text):
            return [Text(fragment.text)]
        self.text.append(fragment)
        return self._resume()

    def finish(self) -> list[Part]:
        """End the reply, and return the parts that were held back."""
        self.text.has_ended = True
        return self._resume()

    def start_call(self, name: str) -> None:
        """Open a call. If one is open already, that one is incomplete."""
        self._break_call()
        self._emit(CallStart(self._format.new_call_id(), name))
        self._is_in_call = True
        self.write("{")

    def write(self, text: str) -> None:
        """Add to the JSON between the braces of the open call's arguments."""
        self._written.append(text)

    def end_call(self) -> None:
        """Complete the open call. The text before the cursor belongs to it."""
        if self._is_in_call:
            self.write("}")
            self._emit(CallEnd(is_complete=True))
            self.has_stopped = not self._allows_several
        self._is_in_call, self._follows_call, self._held_from = False, True, self.text.at

    def _parse(self) -> Parsing[None]:
        text = self.text
        while (yield from text.skip_space()):  # whitespace before a call, or after the last one, is dropped
            start = text.at
            try:
                yield from self._format.read_calls(self)
                self.end_call()
            except MismatchError:
                yield from self._pass_on_as_text(start)
        if not self._follows_call:
            self._release()

    def _pass_on_as_text(self, start: int) -> Parsing[None]:
        """Pass on what failed to parse from this index, as far as the next place where a call could begin."""
        text = self.text
        if self._format.rereads_broken_calls or not self._is_in_call:
            text.at = max(start, self._held_from)
        self._break_call()
        if text.at > start or (yield from text.peek()) not in SPACE:  # or else a run of whitespace is too long to hold
            text.at = max(text.at, start + 1)
            text.advance_to(self._boundaries)
            self.has_spoken, self._follows_call = True, False
        self._release()

    def _break_call(self) -> None:
        if self._is_in_call:
            self._emit(CallEnd(is_complete=False))
        self._is_in_call = self.text.is_in_value = False

    def _release(self) -> None:
        self._emit(Text(self.text.visible_since(self._held_from)))
        self._held_from = self.text.at

    def _emit(self, part: Part) -> None:
        self._flush_arguments()
        if not self.has_stopped:
            self._parts.append(part)

    def _flush_arguments(self) -> None:
        if self._written and not self.has_stopped:
            self._parts.append(Arguments("".join(self._written)))
        self._written.clear()

    def _resume(self) -> list[Part]:
        next(self._parsing, None)
        self._flush_arguments()
        parts, self._parts = self._parts, []
        return parts
