"""Finds the places in a prompt at which later prompts are likely to branch off."""

from collections.abc import Collection, Sequence

from kogtune.engine.text.thoughts import TAGS
from kogtune.engine.text.tokenizer import Tokenizer


def find_forks(tokenizer: Tokenizer, prompt: Sequence[int], end_tokens: Collection[int]) -> tuple[int, ...]:
    """Return up to three lengths, ascending, none of which includes the prompt's last token.

    They are the ends of the first turn, which other chats share if it is a system prompt; of the turn before the first
    thoughts, which templates drop once the user speaks again; and of the last turn, before the reply's header. A prompt
    with no turns forks only at its end.
    """
    turn_ends = [position for position, token in enumerate(prompt, 1) if token in end_tokens] or [len(prompt)]
    openings = {tokenizer.markers.get(opening) for opening, _ in TAGS}
    thoughts = next((position for position, token in enumerate(prompt) if token in openings), 0)
    forks = turn_ends[0], max((end for end in turn_ends if end <= thoughts), default=0), turn_ends[-1]
    return tuple(sorted({min(fork, len(prompt) - 1) for fork in forks} - {0}))
