"""The records that pass between the scheduler and a backend."""

from dataclasses import dataclass
from typing import NamedTuple

from kogtune.engine.kvcache.cache import PageTables
from kogtune.engine.sampling.logprobs import TokenLogprobs
from kogtune.engine.sampling.processor import LogitsProcessor
from kogtune.engine.sampling.sampler import Sampler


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
