"""The interface through which a grammar limits a reply's tokens. engine/structured/ implements it."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray


class Matcher(Protocol):
    """Follows one reply through a grammar. The GPU waits for its methods at every token, and none raises."""

    @property
    def error(self) -> str | None:
        """Why it can't go on, if so. The scheduler then fails the request, and until then any token will do."""

    def consume(self, token: int) -> None:
        """Take a token that the last mask allowed. It is never an end token."""

    def fill_mask(self, words: NDArray[np.int32]) -> None:
        """Write which tokens may come next, at least one: bit `id % 32` of word `id // 32`."""

    def fork(self) -> "Matcher":
        """Return a copy that can follow a draft. Whatever happens to it, this matcher is unchanged."""

    def forced_tokens(self) -> list[int]:
        """Return a likely spelling of the text that must come next. The masks allow other spellings too."""


class Grammar(Protocol):
    def matcher(self) -> Matcher:
        """Return a matcher at the start of a reply."""
