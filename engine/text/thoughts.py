"""Works out from a prompt whether the reply to it has thoughts, and which tags enclose them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from kogtune.engine.text.harmony import CHANNEL, MESSAGE, ROLE, START, Channels
from kogtune.engine.text.tokenizer import Tokenizer

_GEMMA_TAGS = "<|channel>thought", "<channel|>"
TAGS = ("<think>", "</think>"), ("[THINK]", "[/THINK]"), _GEMMA_TAGS
_ENDING_TOKENS = 24  # enough for a tag and the whitespace after it, even at one byte a token


@dataclass(frozen=True)
class Thoughts:
    """The tags around a reply's thoughts. Each may be a special token, an added token or plain text."""

    opening: str = "<think>"
    closing: str = "</think>"
    are_open: bool = False  # the reply starts inside them; otherwise it may open them, before any other text
    have_text: bool = False  # the prompt has written some of them, which the reply continues

    @property
    def splits_by_default(self) -> bool:
        """Whether to split them off by default, because their tags are special tokens and wouldn't show."""
        return (self.opening, self.closing) == _GEMMA_TAGS


def find_thoughts(
    tokenizer: Tokenizer, prompt: Sequence[int], continue_final_message: bool = False
) -> Thoughts | Channels | None:
    """Return how the reply's thoughts are marked, or None if the model has none or the prompt has closed them."""
    ending = tokenizer.spell(prompt[-_ENDING_TOKENS:]).rstrip()
    if all(tokenizer.markers.get(marker) in tokenizer.special_tokens for marker in (START, CHANNEL, MESSAGE)):
        if (is_at_header := ending.endswith(START + ROLE)) or continue_final_message:
            return Channels(is_in_answer=not is_at_header)
        return None
    for opening, closing in TAGS:
        if ending.endswith(opening):
            return Thoughts(opening, closing, are_open=True)
        if ending.endswith(closing):  # Gemma may still write its tags, around empty thoughts
            return Thoughts(opening, closing) if (opening, closing) == _GEMMA_TAGS else None
        if closing in tokenizer.tool_template or closing in tokenizer.markers:
            if not continue_final_message:
                return Thoughts(opening, closing)
            said = _last_turn(tokenizer, prompt, (opening, closing))
            are_open = said.rfind(opening) > said.rfind(closing)
            return Thoughts(opening, closing, are_open, have_text=True) if are_open else None
    return None


def _last_turn(tokenizer: Tokenizer, prompt: Sequence[int], tags: Sequence[str]) -> str:
    """Return the prompt's text after its last special token, not counting the tags as special."""

    def is_in_turn(token: int) -> bool:
        return token not in tokenizer.special_tokens or tokenizer.spell([token]) in tags

    return tokenizer.spell(list(takewhile(is_in_turn, reversed(prompt)))[::-1])
