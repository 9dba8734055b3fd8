"""A compiled grammar, and the matcher that follows one reply through it."""

from collections.abc import Collection
from copy import copy
from dataclasses import dataclass
from time import thread_time

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from numpy.typing import NDArray

from kogtune.engine.structured.native import explained

# llguidance's limits on a mask count steps, and an ambiguous grammar makes each step slow. The whole batch waits for a
# mask, so a reply also has a budget of CPU time, which refills with each token.
_BUDGET_S, _REFILL_S = 0.25, 0.01
_FORCING_S = 0.005  # a grammar that takes longer to give its forced text isn't asked again
_FORCED_BYTES = 128  # more than a draft has room for


@dataclass(frozen=True)
class CompiledGrammar:
    start: LLMatcher  # at the start of a reply; it is only ever copied
    index: LLTokenizer
    stop_tokens: Collection[int] = ()  # the request's own, which are allowed where the model's end tokens are

    def matcher(self) -> "GrammarMatcher":
        return GrammarMatcher(self.start.deep_copy(), self.index, self.stop_tokens)


class GrammarMatcher:
    """Once the reply is complete, the mask allows only end tokens."""

    def __init__(self, matcher: LLMatcher, index: LLTokenizer, stop_tokens: Collection[int]) -> None:
        self._matcher, self._index, self._stop_tokens = matcher, index, stop_tokens
        self._budget_s, self._is_quick_to_force = _BUDGET_S, True
        self.error: str | None = None

    def consume(self, token: int) -> None:
        if not self._matcher.consume_token(token):
            self._fail(explained(self._matcher.get_error()))

    def fill_mask(self, words: NDArray[np.int32]) -> None:
        matcher, start = self._matcher, thread_time()
        matcher.unsafe_compute_mask_ptr(words.ctypes.data, words.nbytes)  # it checks the size
        self._budget_s = min(self._budget_s + _REFILL_S, _BUDGET_S) - (thread_time() - start)
        if matcher.is_error():
            self._fail(explained(matcher.get_error()))
        elif self._budget_s < 0:
            self._fail(f"it takes more than {_REFILL_S * 1e3:.0f} ms a token to match; make it less ambiguous")
        elif self._stop_tokens and matcher.is_accepting():
            for token in self._stop_tokens:
                words.view(np.uint32)[token // 32] |= 1 << token % 32

    def fork(self) -> "GrammarMatcher":
        forked = copy(self)
        forked._matcher = self._matcher.deep_copy()
        return forked

    def forced_tokens(self) -> list[int]:
        if not self._is_quick_to_force:
            return []
        start = thread_time()
        forced = self._matcher.deep_copy().compute_ff_bytes()  # this changes its matcher, and can fail it
        self._is_quick_to_force = thread_time() - start < _FORCING_S
        # A special token starts with a byte that UTF-8 never has, and the text may end inside a character.
        text = forced[:_FORCED_BYTES].decode(errors="replace").partition("\N{REPLACEMENT CHARACTER}")[0]
        return self._index.greedy_tokenize(text) if text else []

    def _fail(self, cause: str) -> None:
        self.error = self.error or f"the reply can't go on under its constraint: {cause}"
