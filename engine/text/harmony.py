"""Reads a reply in gpt-oss's harmony format, as it streams.

Such a reply is a run of messages, and the prompt has begun the first one's header:

    <|start|>assistant<|channel|>CHANNEL[ to=RECIPIENT]<|message|>TEXT<|end|>

The makers' library isn't used, because it downloads a vocabulary of its own and so fails on a host with no network.
"""

import re
from dataclasses import dataclass
from typing import ClassVar

from kogtune.engine.text.fragments import Fragment

START, CHANNEL, CONSTRAIN, MESSAGE, END = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"
ROLE, TO_FUNCTION = "assistant", "to=functions."
ANALYSIS, COMMENTARY, FINAL = "analysis", "commentary", "final"

_LONGEST_HEADER = 256  # in characters; it bounds the text held back from a model that ignores the format
_FUNCTION_NAME = re.compile(rf"{re.escape(TO_FUNCTION)}([^\s<]+)")


@dataclass(frozen=True)
class Channels:
    """Says that a reply is in harmony, where the thoughts are the messages on the `analysis` channel."""

    splits_by_default: ClassVar[bool] = True
    is_in_answer: bool = False  # the reply continues a message's text, so it doesn't start with a header


class ChannelParser:
    """Does `ThoughtParser`'s job for harmony. Headers are dropped, and a blank line separates two messages' texts.

    A message to a function goes to the answer with its header in one fixed form, for the parser of tool calls.
    """

    is_done = has_closed = False  # thoughts may begin again at any message

    def __init__(self, channels: Channels, splits: bool) -> None:
        self.is_thinking = False
        self._splits = splits
        self._header: list[Fragment] | None = None if channels.is_in_answer else []  # None inside a message's text
        self._is_call = self._has_called = False
        self._written_to: set[str] = set()  # the destinations that have text
        self._separator = ""

    def push(self, fragment: Fragment) -> tuple[str, list[Fragment]]:
        """Add a fragment, and return more of the thoughts and more of the answer."""
        marker = fragment.text if fragment.is_special else None
        if marker in (START, END) or (marker == CHANNEL and self._header is None):
            _, unframed = self.finish()
            self._header, self.is_thinking = [] if marker == END else [fragment], False
            return "", unframed
        if self._header is None:
            return self._push_text(fragment)
        if marker == MESSAGE:
            return "", self._open_message(_spelled(self._header))
        self._header.append(fragment)
        if len(_spelled(self._header)) <= _LONGEST_HEADER:
            return "", []
        text, self._header, self._separator = self._header, None, ""
        self._written_to.add(self._destination)
        return "", text

    def finish(self) -> tuple[str, list[Fragment]]:
        """End the reply. Return what was held back as a header, if nothing in it shows that it is one."""
        held = self._header or []
        return "", [] if any(sign in _spelled(held) for sign in (START, CHANNEL, TO_FUNCTION)) else held

    def _open_message(self, header: str) -> list[Fragment]:
        function = _FUNCTION_NAME.search(header)  # the recipient may come before the channel or after it
        self._header, self._is_call = None, function is not None
        self._has_called |= self._is_call  # no thoughts follow a call, because they could land inside an unfinished one
        self.is_thinking = not self._has_called and CHANNEL + ANALYSIS in header
        self._separator = "\n\n" if not function and self._destination in self._written_to else ""
        if not function:
            return []
        return [Fragment(CHANNEL, True), Fragment(f"{COMMENTARY} {function[0]}"), Fragment(MESSAGE, True)]

    def _push_text(self, fragment: Fragment) -> tuple[str, list[Fragment]]:
        if fragment.is_special or not fragment.text or self._is_call:
            return "", [] if self.is_thinking else [fragment]
        text, self._separator = self._separator + fragment.text, ""
        self._written_to.add(self._destination)
        return (text, []) if self.is_thinking else ("", [Fragment(text)])

    @property
    def _destination(self) -> str:
        return "thoughts" if self.is_thinking and self._splits else "answer"


def _spelled(fragments: list[Fragment]) -> str:
    return "".join(fragment.text for fragment in fragments)
