"""Fragments: the pieces of a reply's text that the stop scanner and the tool-call parsers read.

The parsers need to see special tokens, so each is spelled out as a fragment, with a flag that hides it from the user.
"""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple


class Fragment(NamedTuple):
    text: str
    is_special: bool = False  # the text is a special token or an end token


class Buffer:
    """A queue of the fragments that a parser holds back. `text` is their concatenation."""

    def __init__(self) -> None:
        self.text = ""
        self._fragments: deque[Fragment] = deque()

    def append(self, fragment: Fragment) -> None:
        self.text += fragment.text
        self._fragments.append(fragment)

    def take(self, length: int) -> list[Fragment]:
        """Remove and return the first `length` characters."""
        self.text, taken = self.text[length:], []
        while length > 0 and self._fragments:
            text, is_special = self._fragments.popleft()
            taken.append(Fragment(text[:length], is_special))
            if rest := text[length:]:
                self._fragments.appendleft(Fragment(rest, is_special))
            length -= len(text)
        return taken


def visible_text(fragments: Iterable[Fragment]) -> str:
    """Join the fragments' text, leaving out special tokens."""
    return "".join(fragment.text for fragment in fragments if not fragment.is_special)
