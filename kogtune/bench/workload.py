"""The synthetic request that both the tuner and the bench time."""

import random
import time
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from typing import Any

from kogtune.engine.backends.base import Backend
from kogtune.engine.backends.batch import BatchEntry
from kogtune.engine.sampling.sampler import Sampler
from kogtune.engine.tuning.reporter import decode_speed


@dataclass(frozen=True)
class Workload:
    """The lengths of a timed request's prompt and reply."""

    prompt_tokens: int
    new_tokens: int

    @property
    def context(self) -> int:
        return self.prompt_tokens + self.new_tokens

    def token_ids(self, vocab: int) -> list[int]:
        """Return `context` random token ids, the same on every call. The prompt is the first of them."""
        return random.Random(0).choices(range(vocab), k=self.context)

    def prompt(self, vocab: int) -> list[int]:
        return self.token_ids(vocab)[: self.prompt_tokens]

    def decode(self, backend: Backend[Any], prompt: list[int]) -> tuple[list[int], float]:
        """Decode `prompt` greedily. Return the reply's tokens and its tokens/s."""
        [reply], tokens_per_s = self.decode_batch(backend, prompt, sequences=1)
        return reply, tokens_per_s

    def decode_batch(self, backend: Backend[Any], prompt: list[int], sequences: int) -> tuple[list[list[int]], float]:
        """Decode copies of `prompt` together, greedily. Return each reply, and the tokens/s of all of them.

        The prompt is prefilled once and its pages are copied, so each sequence still reads a KV cache of its own.
        """
        position = len(prompt) - 1
        first, *others = (backend.own_pages(position + self.new_tokens, sequence) for sequence in range(sequences))
        backend.prefill(prompt[:-1], 0, first)
        for pages in others:
            for source, target in zip(chain(*first), chain(*pages), strict=True):
                backend.copy_page(source, target)
        batch = [BatchEntry(pages, position, prompt[-1], Sampler(self.new_tokens)) for pages in (first, *others)]
        replies: list[list[int]] = [[] for _ in batch]
        times = []
        with closing(backend.run(batch)) as steps:
            for outputs in steps:
                times.append(time.perf_counter())
                for entry, token, _ in outputs:
                    replies[entry].append(token)
        return replies, sequences * decode_speed(times)
