"""The records that pass between the scheduler and a backend, and the rows that a monokernel makes of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kogtune.engine.kvcache.cache import PageTables
from kogtune.engine.kvcache.token_run import TokenRun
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
    known: Sequence[int] = ()  # in `Backend.run`, the inputs of the next steps, in place of the tokens just chosen
    state: int = 0  # its slot in the state pool, if the model has one


class StepOutput(NamedTuple):
    """A token that one sequence chose."""

    entry: int  # an index into the batch
    token: int
    logprobs: TokenLogprobs | None = None
    drafted: int = 0  # how many drafts the sequence had in this step


class Draft(NamedTuple):
    """A guess at a sequence's next tokens."""

    tokens: Sequence[int] = ()
    match: int = 0  # the length of the n-gram match that it came from, or 0 if it came from none


@dataclass(frozen=True)
class Lookup:
    """What a monokernel needs to draft for a sequence."""

    history: NDArray[np.int32]  # the sequence's tokens, up to its entry's `token`
    least_matches: Sequence[int]  # for each row that its drafts may take, the shortest match that is worth that row
    mtp_depth: int = 0  # the drafts that the MTP head makes where n-grams give fewer; the same for a whole launch


class VerifiedStep(NamedTuple):
    outputs: list[StepOutput]  # each sequence's are adjacent and in order: one, and one more for each accepted draft
    drafts: Mapping[int, Draft]  # by entry, for every sequence in the step
    seconds: float | None = None  # by the device's clock, if the step was timed


@dataclass(frozen=True)
class Row:
    """One batch row of a launch. It takes up to `sampler.max_tokens` positions, until it chooses an end token."""

    pages: PageTables
    start: int
    given: Sequence[int]  # the inputs of its first steps; each later step takes the token just chosen
    sampler: Sampler
    stride: int = 1  # the number of adjacent rows over which its sequence's given tokens are spread
    behind: int = 0  # how many of its sequence's rows come before this one
    processor: LogitsProcessor | None = None
    draft: Draft = field(default_factory=Draft)  # what the rows after this one check in the first step
    lookup: Lookup | None = None  # for the sequence's later drafts
    is_draft: bool = False  # if so, it is idle in a step that has no draft for it
    state: int = 0
    next_token: int | None = None  # the one after its last input, if that is the last of a `TokenRun`

    @property
    def matcher(self) -> Matcher | None:
        return self.processor.matcher if self.processor else None

    @property
    def last_position(self) -> int:
        return self.start + (self.sampler.max_tokens - 1) * self.stride

    @property
    def pages_used(self) -> int:
        return pages_for(self.last_position + 1)


def spread_over_rows(run: TokenRun, pages: PageTables, rows: int) -> list[Row]:
    """Return up to `rows` rows that take turns with one sequence's known tokens. `pages` are the run's."""
    turns = (run.token_ids[row::rows] for row in range(min(rows, len(run.token_ids))))
    spread = [
        Row(pages, run.start + at, it, Sampler(len(it)), rows, at, state=run.state) for at, it in enumerate(turns)
    ]
    last = (len(run.token_ids) - 1) % rows
    spread[last] = replace(spread[last], next_token=run.next_token)
    return spread


def rows_with_drafts(entry: BatchEntry, draft: Draft, lookup: Lookup | None) -> list[Row]:
    """Return a sequence's own row, and then those that check its drafts."""
    lookup = lookup if lookup and lookup.least_matches else None
    first = Row(entry.pages, entry.position, [entry.token], entry.sampler, 1, 0, entry.processor, draft, lookup)
    rows = [first]
    for behind in range(1, len(lookup.least_matches if lookup else draft.tokens) + 1):
        sampler = replace(entry.sampler, max_tokens=entry.sampler.max_tokens - behind)
        given, start = draft.tokens[behind - 1 : behind], entry.position + behind
        rows.append(Row(entry.pages, start, given, sampler, 1, behind, entry.processor, lookup=lookup, is_draft=True))
    return [replace(row, state=entry.state) for row in rows] if entry.state else rows
