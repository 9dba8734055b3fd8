"""Separates a reply's thoughts from its answer as it streams."""

from kogtune.engine.text.fragments import Fragment, visible_text
from kogtune.engine.text.harmony import ChannelParser, Channels
from kogtune.engine.text.thoughts import Thoughts


def thought_parser(thoughts: Thoughts | Channels, splits: bool) -> "ThoughtParser | ChannelParser":
    """Return a parser for one reply. `splits` says whether the caller keeps the thoughts apart from the answer."""
    if isinstance(thoughts, Channels):
        return ChannelParser(thoughts, splits)
    return ThoughtParser(thoughts, keeps_tags=not splits)


class ThoughtParser:
    """Finds the thoughts at the start of a reply. The result doesn't depend on how the reply was cut into tokens.

    With `keeps_tags`, the thoughts come as they were written. Without it, the tags and the whitespace on both sides
    of them are dropped, because a chat template puts those back when the thoughts are sent to it.
    """

    def __init__(self, thoughts: Thoughts, keeps_tags: bool) -> None:
        self.is_thinking = thoughts.are_open
        self.has_closed = False
        self.is_done = False  # every later fragment is part of the answer
        self._opening, self._closing, self._keeps_tags = thoughts.opening, thoughts.closing, keeps_tags
        self._has_text = thoughts.have_text
        self._before: list[Fragment] = []  # whitespace, and then what may be the opening tag
        self._tag = ""  # what may be the start of the next tag
        self._space: list[str] = []  # whitespace that is dropped if the thoughts end after it

    def push(self, fragment: Fragment) -> tuple[str, list[Fragment]]:
        """Add a fragment, and return more of the thoughts and more of the answer."""
        if self.is_thinking:
            return self._push_inside(fragment)
        if self.has_closed or self.is_done:
            return "", self._push_after(fragment)
        return self._push_before(fragment)

    def finish(self) -> tuple[str, list[Fragment]]:
        """End the reply, and return what was held back."""
        return (self._trimmed(self._tag), []) if self.is_thinking else ("", self._before)

    def _push_before(self, fragment: Fragment) -> tuple[str, list[Fragment]]:
        self._tag = (self._tag + fragment.text).lstrip()
        if not self._tag.startswith(self._opening):
            self._before.append(fragment)
            if self._opening.startswith(self._tag):
                return "", []
            answer, self._before, self.is_done = self._before, [], True
            return "", answer
        rest = self._tag.removeprefix(self._opening)
        opening = visible_text([*self._before, fragment]).removesuffix(rest) if self._keeps_tags else ""
        if not opening.endswith(self._opening):  # a tag that begins with a special token is hidden whole
            opening = opening.removesuffix(opening.lstrip())
        self._before, self._tag, self.is_thinking = [], "", True
        thought, answer = self._push_inside(Fragment(rest, fragment.is_special))
        return opening + thought, answer

    def _push_inside(self, fragment: Fragment) -> tuple[str, list[Fragment]]:
        if fragment.is_special and fragment.text != self._closing:
            return "", []
        text, self._tag = self._tag + fragment.text, ""
        if self._closing[0] not in text:
            return self._trimmed(text), []
        text, closing, rest = text.partition(self._closing)
        if closing:
            self.is_thinking, self.has_closed = False, True
            shown = closing if self._keeps_tags and not fragment.is_special else ""
            return self._trimmed(text) + shown, self._push_after(Fragment(rest))
        starts = range(max(len(text) - len(self._closing), 0), len(text) + 1)
        cut = next(at for at in starts if self._closing.startswith(text[at:]))
        self._tag = text[cut:]
        return self._trimmed(text[:cut]), []

    def _push_after(self, fragment: Fragment) -> list[Fragment]:
        if not (self.is_done or self._keeps_tags):
            fragment = Fragment(fragment.text.lstrip(), fragment.is_special)
        self.is_done |= self._keeps_tags or bool(fragment.text and not fragment.is_special)
        return [fragment]

    def _trimmed(self, text: str) -> str:
        """Return more of the thoughts, without the whitespace at their start or what may be at their end."""
        if self._keeps_tags:
            return text
        if not self._has_text:
            text = text.lstrip()
        if not (words := text.rstrip()):
            self._space.append(text)
            return ""
        space, self._space, self._has_text = "".join(self._space), [text[len(words) :]], True
        return space + words
