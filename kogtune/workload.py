"""The request that is timed, by the tuner and the bench alike."""

import random
from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int
    new_tokens: int

    @property
    def context(self) -> int:
        return self.prompt_tokens + self.new_tokens

    def token_ids(self, vocab: int) -> list[int]:
        """A prompt and a continuation, the same every time."""
        return random.Random(0).choices(range(vocab), k=self.context)

    def prompt(self, vocab: int) -> list[int]:
        return self.token_ids(vocab)[: self.prompt_tokens]
