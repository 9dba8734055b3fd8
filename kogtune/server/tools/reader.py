"""A cursor over a reply that is still being written.

Its methods are generators that pause wherever they need a character that hasn't arrived. So a parser that is built
from them reads like one for a whole text, and its result doesn't depend on how the reply was cut into tokens.
"""

import string
from collections.abc import Callable, Collection, Generator
from typing import TypeVar

from kogtune.engine.text.fragments import Fragment

SPACE = string.whitespace
LONGEST_RUN = 128  # the most spaces or name characters read in a row, which bounds the text held back outside a call

Result = TypeVar("Result")
Parsing = Generator[None, None, Result]


class MismatchError(Exception):
    """The text isn't what the format expects here."""


class Reader:
    def __init__(self, markers: Collection[str]) -> None:
        """`markers` are the special tokens that mean something in the format. Others count only inside a value."""
        self.at = 0
        self.has_ended = self.is_in_value = False
        self._markers = markers
        # Lists, because appending to a long string would copy it. `_visible` has "" for a special token's characters.
        self._characters: list[str] = []
        self._visible: list[str] = []
        self._last_special = ""

    def __len__(self) -> int:
        return len(self._characters)

    def append(self, fragment: Fragment) -> None:
        text, is_special = fragment
        if self._last_special:
            self._append_hidden(self._last_special)
            self._last_special = ""
        if not is_special:
            self._characters += text
            self._visible += text
        elif text in self._markers:
            self._append_hidden(text)
        elif self.is_in_value:
            self._last_special = text  # it is part of the value only if the reply goes on

    def since(self, start: int) -> str:
        """Return the text from this index to the cursor."""
        return "".join(self._characters[start : self.at])

    def visible_since(self, start: int) -> str:
        return "".join(self._visible[start : self.at])

    def advance_to(self, characters: Collection[str]) -> None:
        """Move to the next of these characters, or else past all the text that has arrived."""
        while self.at < len(self._characters) and self._characters[self.at] not in characters:
            self.at += 1

    def peek(self) -> Parsing[str]:
        """Return the character at the cursor, or "" if the reply ended before it."""
        while self.at >= len(self._characters):
            if self.has_ended:
                return ""
            yield
        return self._characters[self.at]

    def take(self) -> Parsing[str]:
        """Read one character, which must be there."""
        if not (character := (yield from self.peek())):
            raise MismatchError
        self.at += 1
        return character

    def take_while(self, matches: Callable[[str], bool], limit: float = LONGEST_RUN) -> Parsing[str]:
        """Read a run of characters, which may be empty."""
        start = self.at
        while self.at - start < limit and (character := (yield from self.peek())) and matches(character):
            self.at += 1
        return self.since(start)

    def skip_space(self, limit: float = LONGEST_RUN) -> Parsing[str]:
        """Skip whitespace, and peek at the character after it."""
        yield from self.take_while(SPACE.__contains__, limit)
        return (yield from self.peek())

    def accept(self, marker: str, skips_space: bool = True) -> Parsing[bool]:
        """Read the marker if it comes next, and otherwise leave the cursor where it is."""
        start = self.at
        if skips_space:
            yield from self.skip_space()
        for character in marker:
            if (yield from self.peek()) != character:
                self.at = start
                return False
            self.at += 1
        return True

    def expect(self, marker: str) -> Parsing[None]:
        if not (yield from self.accept(marker)):
            raise MismatchError

    def expect_or_end(self, marker: str) -> Parsing[None]:
        """Read a closing tag, unless the reply ends in its place."""
        if (yield from self.skip_space()):
            yield from self.expect(marker)

    def _append_hidden(self, text: str) -> None:
        self._characters += text
        self._visible += [""] * len(text)
