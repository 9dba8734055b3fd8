"""`TokenRun`: what prefill and replay take."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from kogtune.engine.kvcache.cache import PageTables


class TokenRun(NamedTuple):
    """Adjacent tokens of one sequence, and where its cache is. That cache must hold every position before `start`."""

    token_ids: Sequence[int]
    start: int = 0
    pages: PageTables | None = None  # None for the pool's first pages
    state: int = 0  # its slot in the state pool, if the model has one
    next_token: int = 0  # the one after the run, which only an MTP head reads

    @property
    def next_ids(self) -> list[int]:
        return [*self.token_ids[1:], self.next_token]

    def split(self, length: int) -> tuple["TokenRun", "TokenRun"]:
        """Return the first `length` tokens, and the rest."""
        first, rest = self.token_ids[:length], self.token_ids[length:]
        before = self._replace(token_ids=first, next_token=rest[0] if rest else self.next_token)
        return before, self._replace(token_ids=rest, start=self.start + length)

    def chunks(self, size: int) -> Iterator["TokenRun"]:
        for first in range(0, len(self.token_ids), size):
            *token_ids, next_token = [*self.token_ids[first : first + size + 1], self.next_token][: size + 1]
            yield self._replace(token_ids=token_ids, start=self.start + first, next_token=next_token)
