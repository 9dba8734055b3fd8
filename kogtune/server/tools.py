"""Tool calls in a reply's text, however it was cut into pieces. What doesn't parse as a call stays text."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from kogtune.server.stops import unfinished_from

_OPEN, _CLOSE, _THINK, _END_THINK = "<tool_call>", "</tool_call>", "<think>", "</think>"
_TAGS = _OPEN, _THINK, _END_THINK
_TAG = re.compile("|".join(_TAGS))
_ENDING = re.compile(rf"\s*(?:({_CLOSE})|\Z)")
_SEPARATOR = re.compile(r"[\s;,]*")
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder(strict=False)  # models put raw newlines in strings


Message = dict[str, Any]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object


class CallReader:
    """This one finds none, for a request with no tools."""

    def __init__(self, names: Collection[str] = ()) -> None:
        self._names, self._held = names, ""

    def follow(self, prompt_ending: str) -> None:
        """Take note of what the reply continues."""

    def arranged(self, messages: list[Message]) -> list[Message]:
        """As this format's templates take them."""
        return messages

    def push(self, piece: str, is_last: bool = False) -> Iterator[str | ToolCall]:
        """Some of the texts may be empty."""
        yield piece


class QwenReader(CallReader):
    """Any number of `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, amid text but not amid thoughts."""

    _is_thinking = _follows_call = _has_spoken = False

    def follow(self, prompt_ending: str) -> None:
        self._is_thinking = prompt_ending.rstrip().endswith(_THINK)

    def push(self, piece: str, is_last: bool = False) -> Iterator[str | ToolCall]:
        self._held += piece
        while tag := _TAG.search(self._held):
            text = self._held[: tag.start()].rstrip()
            body = _skip(_SPACE, self._held, tag.end())
            if tag[0] == _OPEN and not self._is_thinking and self._held[body : body + 1] in ("", "{"):
                call, end = _read_call(self._held, body) if is_last or _CLOSE in self._held else (None, 0)
                if call and (ending := _ENDING.match(self._held, end)) and (ending[1] or is_last):
                    yield from (text, call)
                    self._held, self._follows_call, self._has_spoken = self._held[ending.end() :], True, True
                    continue
                if not is_last:  # it may yet become one, even past a closing tag in one of its strings
                    yield self._release(len(text))
                    return
            opens_thoughts = tag[0] == _THINK and not text and not self._has_spoken
            self._is_thinking = opens_thoughts or (self._is_thinking and tag[0] != _END_THINK)
            yield self._release(tag.end())
        if not is_last:  # space before a call is dropped, so it waits too
            yield self._release(len(self._held[: unfinished_from(self._held, _TAGS)].rstrip()))
        elif self._held.strip() or not self._follows_call:
            yield self._held

    def _release(self, length: int) -> str:
        text, self._held = self._held[:length], self._held[length:]
        if text:
            self._follows_call, self._has_spoken = False, True
        return text


class Llama3Reader(CallReader):
    """A reply that is nothing but `{"name": ..., "parameters": {...}}`, once or more, for tools that were offered."""

    _is_text = False

    def arranged(self, messages: list[Message]) -> list[Message]:
        """One call to a message, each followed by its result."""
        arranged: list[Message] = []
        unanswered: list[Message] = []
        for message in messages:
            if message["role"] == "tool" and unanswered:
                ids = [asking["tool_calls"][0]["id"] for asking in unanswered]
                answered = message.get("tool_call_id")
                arranged += unanswered.pop(ids.index(answered) if answered in ids else 0), message
                continue
            arranged += unanswered
            unanswered = [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())]
            arranged += [] if unanswered else [message]
        return arranged + unanswered

    def push(self, piece: str, is_last: bool = False) -> Iterator[str | ToolCall]:
        self._held += piece
        start = _skip(_SPACE, self._held, 0)
        self._is_text |= self._held[start : start + 1] not in ("", "{")
        if self._is_text:
            yield self._held
            self._held = ""
        elif is_last:
            calls = self._calls(start)
            yield from calls
            yield "" if calls else self._held

    def _calls(self, start: int) -> list[ToolCall]:
        calls = []
        while start < len(self._held):
            call, end = _read_call(self._held, start)
            if not call or call.name not in self._names:
                return []
            calls.append(call)
            start = _skip(_SEPARATOR, self._held, end)
        return calls


def reader_for(template: str) -> type[CallReader] | None:
    """By what a chat template asks the model to write."""
    if "tools" not in template or "<function=" in template:
        return None
    return QwenReader if _OPEN in template else Llama3Reader if "ipython" in template else None


def _read_call(text: str, start: int) -> tuple[ToolCall | None, int]:
    """And where it ends."""
    try:
        fields, end = _DECODER.raw_decode(text, start)
        name, arguments = fields["name"], fields.get("arguments") or fields.get("parameters") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(name, str) and isinstance(arguments, dict):
            return ToolCall(name, json.dumps(arguments, ensure_ascii=False, allow_nan=False)), end
    except (ValueError, KeyError, TypeError, RecursionError):
        pass
    return None, start


def _skip(optional: re.Pattern[str], text: str, start: int) -> int:
    return match.end() if (match := optional.match(text, start)) else start
