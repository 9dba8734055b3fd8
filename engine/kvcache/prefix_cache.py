"""Remembers which tokens the KV cache holds, so that a prompt is prefilled only from where it differs."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import compress, count
from operator import ne


class PrefixCache:
    def __init__(self) -> None:
        self._tokens: list[int] = []  # those whose keys and values are in every layer
        self._key: Hashable = None

    def match(self, prompt: Sequence[int], key: Hashable) -> int:
        """Count the prompt's cached tokens, and forget the cached tokens after them.

        The prompt's last token never counts, as it is run again for its logits. A new cache key matches nothing.
        """
        most = min(len(self._tokens), len(prompt) - 1) if key == self._key else 0
        first_difference = next(compress(count(), map(ne, self._tokens, prompt)), most)
        del self._tokens[min(first_difference, most) :]
        self._key = key
        return len(self._tokens)

    def extend(self, token_ids: Iterable[int]) -> None:
        """Record that the KV cache now holds these tokens too."""
        self._tokens += token_ids

    def clear(self) -> None:
        self._tokens = []
