"""A compiled grammar, and the matcher that follows one reply through it."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from kogtune.engine.structured.isolated import explained


@dataclass(frozen=True)
class CompiledGrammar:
    start: LLMatcher  # at the start of a reply; it is only ever copied
    stop_tokens: Collection[int] = ()  # the request's own, which are allowed where the model's end tokens are

    def matcher(self) -> "GrammarMatcher":
        return GrammarMatcher(self.start.deep_copy(), self.stop_tokens)


class GrammarMatcher:
    """Once the reply is complete, or the matcher has failed, the mask allows only end tokens."""

    def __init__(self, matcher: LLMatcher, stop_tokens: Collection[int]) -> None:
        self._matcher, self._stop_tokens = matcher, stop_tokens
        self.error: str | None = None

    def consume(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            self._fail()

    def fill_mask(self, words: NDArray[np.int32]) -> None:
        matcher = self._matcher
        matcher.unsafe_compute_mask_ptr(words.ctypes.data, words.nbytes)  # it checks the size
        if matcher.is_error():
            self._fail()
        elif self._stop_tokens and matcher.is_accepting():
            for token in self._stop_tokens:
                words.view(np.uint32)[token // 32] |= 1 << token % 32

    def _fail(self) -> None:
        self.error = f"the reply can't go on under its constraint: {explained(self._matcher.get_error())}"
