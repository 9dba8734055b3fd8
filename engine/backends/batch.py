"""The records that pass between the scheduler and a backend, and the rows that a monokernel makes of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kogtune.engine.kvcache.cache import PageTables
from kogtune.engine.sampling.constraint import Matcher
from kogtune.engine.sampling.logprobs import TokenLogprobs
from kogtune.engine.sampling.processor import LogitsProcessor
from kogtune.engine.sampling.sampler import Sampler
from kogtune.kernels.paging import pages_for


@dataclass(frozen=True)
class BatchEntry:
    """One sequence of a batch. Its pages hold every earlier position, and have room for `sampler.max_tokens` more."""

    pages: PageTables
    position: int
    token: int  # the input of the first step, at `position`
    sampler: Sampler  # its `max_tokens` limits this call, which may be only a part of the reply
    processor: LogitsProcessor | None = None


class StepOutput(NamedTuple):
    """A token that one sequence chose."""

    entry: int  # an index into the batch
    token: int
    logprobs: TokenLogprobs | None = None


@dataclass(frozen=True)
class Row:
    """One batch row of a launch. It takes `sampler.max_tokens` steps, unless it chooses an end token first."""

    pages: PageTables
    start: int
    given: Sequence[int]  # the inputs of its first steps; each later step takes the token just chosen
    sampler: Sampler
    stride: int = 1  # the number of adjacent rows that its sequence has
    behind: int = 0  # how many of them come before this one
    processor: LogitsProcessor | None = None

    @property
    def matcher(self) -> Matcher | None:
        return self.processor.matcher if self.processor else None

    @property
    def pages_used(self) -> int:
        return pages_for(self.start + (self.sampler.max_tokens - 1) * self.stride + 1)


def spread_over_rows(token_ids: Sequence[int], start: int, pages: PageTables, rows: int) -> list[Row]:
    """Return up to `rows` rows that take turns with one sequence's known tokens."""
    turns = (token_ids[row::rows] for row in range(min(rows, len(token_ids))))
    return [Row(pages, start + row, given, Sampler(len(given)), rows, row) for row, given in enumerate(turns)]
