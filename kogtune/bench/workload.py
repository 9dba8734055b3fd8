"""The synthetic request that both the tuner and the bench time."""

import random
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import Any

from kogtune.engine.backends.base import Backend
from kogtune.engine.backends.batch import BatchEntry
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.sampling.sampler import Sampler
from kogtune.engine.tuning.reporter import decode_speed
from kogtune.kernels.dimensions import Dimensions


@dataclass(frozen=True)
class Workload:
    """The lengths of a timed request's prompt and reply."""

    prompt_tokens: int
    new_tokens: int

    @property
    def context(self) -> int:
        return self.prompt_tokens + self.new_tokens

    def token_ids(self, vocab: int, seed: int = 0) -> list[int]:
        """Return `context` random token ids, the same on every call. The prompt is the first of them."""
        return random.Random(seed).choices(range(vocab), k=self.context)

    def prompt(self, vocab: int, seed: int = 0) -> list[int]:
        return self.token_ids(vocab, seed)[: self.prompt_tokens]

    def prompts(self, dims: Dimensions, sequences: int) -> list[list[int]]:
        """Return a batch's prompts. With experts they differ, because copies would all read the same few experts."""
        return [self.prompt(dims.vocab, seed if dims.experts else 0) for seed in range(sequences)]

    def decode_batch(self, backend: Backend[Any], prompts: Sequence[list[int]]) -> tuple[list[list[int]], float]:
        """Decode the prompts together, greedily. Return each reply, and the tokens/s of all of them.

        A copy of the first prompt gets copies of its pages and state, so each sequence still reads its own.
        """
        batch: list[BatchEntry] = []
        for sequence, prompt in enumerate(prompts):
            pages = backend.own_pages(len(prompt) - 1 + self.new_tokens, sequence)
            if batch and prompt == prompts[0]:
                for source, target in zip(chain(*batch[0].pages), chain(*pages), strict=True):
                    backend.copy_page(source, target)
                backend.copy_state(0, sequence)
            else:
                backend.prefill(TokenRun(prompt[:-1], 0, pages, sequence, prompt[-1]))
            batch.append(BatchEntry(pages, len(prompt) - 1, prompt[-1], Sampler(self.new_tokens), state=sequence))
        replies: list[list[int]] = [[] for _ in batch]
        times = []
        with closing(backend.run(batch)) as steps:
            for outputs in steps:
                times.append(time.perf_counter())
                for entry, token, *_ in outputs:
                    replies[entry].append(token)
        return replies, len(prompts) * decode_speed(times)
