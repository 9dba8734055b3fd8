"""A reply's text as its parsers see it: with special tokens spelled out, and marked so that no user gets them."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple


class Fragment(NamedTuple):
    text: str
    is_special: bool = False  # it is a whole special token, or an end token


class Buffer:
    """Fragments that a parser holds back, as one string."""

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
    return "".join(fragment.text for fragment in fragments if not fragment.is_special)
