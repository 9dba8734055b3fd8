"""The synthetic request that both the tuner and the bench time."""

import random
import time
from dataclasses import dataclass
from typing import Any

from kogtune.engine.backends.base import Backend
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
        reply, times = [], []
        for token in backend.decode(prompt, Sampler(self.new_tokens)):
            times.append(time.perf_counter())
            reply.append(token)
        return reply, decode_speed(times)
