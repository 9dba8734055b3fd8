"""Finds tool calls in a reply as it streams. Anything that doesn't parse as a call stays text.

A parser is a generator that pauses wherever it needs a character that hasn't arrived. So it reads each character
about once, and its result doesn't depend on how the reply was cut into tokens.
"""

import json
import re
import secrets
import string
from collections.abc import Collection, Generator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

from kogtune.engine.text.fragments import Buffer, Fragment, visible_text
from kogtune.server.nesting import MAX_DEPTH

SPACE = string.whitespace
_LONGEST_RUN = 128  # the most spaces or name characters skipped in a row, which bounds the text held outside JSON
_BETWEEN_STRINGS = frozenset(SPACE + string.digits + "{}[]:,+-.E" + "true" + "false" + "null")
_MAY_OPEN_A_CALL = re.compile(r"[\s<\[]")
_DECODER = json.JSONDecoder(strict=False)  # models put raw newlines in strings

Message = dict[str, Any]
Result = TypeVar("Result")
Parsing = Generator[None, None, Result]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object


class Found(NamedTuple):
    """Parsed calls, and the index in the held text just past them."""

    calls: list[ToolCall]
    end: int


class ToolParser:
    """The base class of each format's parser. It finds no calls itself, so it also serves requests with no tools."""

    markers: ClassVar[tuple[str, ...]] = ()  # the special tokens that mean something in the format

    def __init__(self, names: Collection[str] = ()) -> None:
        self._names, self._held = names, Buffer()
        self._results: list[str | ToolCall] = []
        self._has_ended = self._is_in_string = self._has_spoken = self._has_called = False
        self._parsing = self._parse()

    @staticmethod
    def new_call_id() -> str:
        return f"call_{secrets.token_hex(12)}"

    def arranged(self, messages: list[Message]) -> list[Message]:
        """Return the messages in the form that this format's chat templates require."""
        return messages

    def follow(self, prompt_ending: str) -> None:
        """Tell the parser how the prompt ends, in case the reply starts inside a block such as `<think>`."""

    def push(self, fragment: Fragment) -> list[str | ToolCall]:
        """Add a fragment, and return the text and calls that later fragments can't change."""
        if not self.markers:
            return [visible_text([fragment])]
        if not fragment.is_special or fragment.text in self.markers or self._is_in_string:
            self._held.append(fragment)
        return self._resume()

    def finish(self) -> list[str | ToolCall]:
        """End the reply, and return the text and calls that were held back."""
        self._has_ended = True
        return self._resume()

    def _calls_at(self, at: int) -> Parsing[Found | None]:
        """Parse the calls that begin at this index of the held text, or return None. Each format overrides this."""
        yield from ()
        return None

    def _resume(self) -> list[str | ToolCall]:
        next(self._parsing, None)
        results, self._results = self._results, []
        return results

    def _parse(self) -> Parsing[None]:
        follows_call = False
        while True:
            start = yield from self._skip(0, SPACE)  # whitespace before a call, or after the last one, is dropped
            if not (yield from self._peek(start)):
                return self._release(0 if follows_call else start)
            if found := (yield from self._calls_at(start)):
                self._held.take(found.end)
                self._results += found.calls
                self._has_called = follows_call = True
            elif self._held.text[start] in SPACE:  # the run of whitespace is too long to hold back
                self._release(start)
            else:
                opening = _MAY_OPEN_A_CALL.search(self._held.text, start + 1)
                self._release(opening.start() if opening else len(self._held.text))
                self._has_spoken, follows_call = True, False

    def _release(self, length: int) -> None:
        self._results.append(visible_text(self._held.take(length)))

    def _peek(self, at: int) -> Parsing[str]:
        """Return the character at this index, or "" if the reply ended before it."""
        while at >= len(self._held.text) and not self._has_ended:
            yield
        return self._held.text[at : at + 1]

    def _skip(self, at: int, characters: str) -> Parsing[int]:
        """Return the index just past a run of these characters. The run may be empty."""
        last = at + _LONGEST_RUN
        while at < last and (character := (yield from self._peek(at))) and character in characters:
            at += 1
        return at

    def _past(self, at: int, marker: str) -> Parsing[int | None]:
        """Skip whitespace, then return the index just past the marker, or None if the marker isn't there."""
        at = yield from self._skip(at, SPACE)
        for index, character in enumerate(marker, at):
            if (yield from self._peek(index)) != character:
                return None
        return at + len(marker)

    def _json(self, at: int) -> Parsing[tuple[Any, int]]:
        """Return the JSON object or list at this index and the index just past it, or `(None, at)` if there is none.

        It gives up at the first character that can't be JSON, so that plain text isn't held back.
        """
        start = yield from self._skip(at, SPACE)
        if (yield from self._peek(start)) not in ("{", "["):
            return None, at
        depth, end = 1, start + 1
        while 0 < depth <= MAX_DEPTH and (character := (yield from self._peek(end))):
            end += 1
            if character == '"':
                end = yield from self._past_string(end)
            elif character not in _BETWEEN_STRINGS:
                break
            depth += (character in "{[") - (character in "}]")
        try:
            return (None, at) if depth else (_DECODER.decode(self._held.text[start:end]), end)
        except ValueError:
            return None, at

    def _past_string(self, at: int) -> Parsing[int]:
        self._is_in_string = True
        while (character := (yield from self._peek(at))) not in ('"', ""):
            at += 2 if character == "\\" else 1
        self._is_in_string = False
        return at + 1

    def _json_calls(self, at: int) -> Parsing[Found | None]:
        """Parse one `{"name": ..., "arguments": {...}}` or a list of them. Return None unless all are valid calls."""
        value, end = yield from self._json(at)
        listed = value if isinstance(value, list) else [value]
        calls = [
            call
            for fields in listed
            if isinstance(fields, dict)
            and (call := tool_call(fields.get("name"), fields.get("arguments") or fields.get("parameters") or {}))
        ]
        return Found(calls, end) if calls and len(calls) == len(listed) else None


def tool_call(name: object, arguments: object) -> ToolCall | None:
    """Return the call, or None unless `name` is a string and `arguments` is an object or the JSON text of one."""
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(name, str) and isinstance(arguments, dict):
            return ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False))
    except (ValueError, RecursionError):
        pass
    return None
