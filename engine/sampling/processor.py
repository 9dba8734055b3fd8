"""Bias, penalties, `min_tokens` and a grammar's mask in torch. It mirrors kernels/common/ops/processors.py."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kogtune.engine.sampling.constraint import Grammar
from kogtune.engine.sampling.sampler import Sampler
from kogtune.kernels.sampling import DISCOURAGED, IN_PROMPT, mask_words


class LogitsProcessor:
    """Holds what one reply's logits depend on besides the model. The backend calls `advance` with each token."""

    def __init__(self, sampler: Sampler, prompt: Sequence[int], vocab: int, grammar: Grammar | None = None) -> None:
        self._sampler, self._prompt, self._vocab = sampler, prompt, vocab
        self.matcher = grammar.matcher() if grammar else None
        self.min_steps = sampler.min_tokens  # how many more steps must not choose an end token

    @classmethod
    def if_needed(
        cls, sampler: Sampler, prompt: Sequence[int], vocab: int, grammar: Grammar | None = None
    ) -> Self | None:
        is_needed = grammar or sampler.is_penalised or sampler.logit_bias or sampler.min_tokens
        return cls(sampler, prompt, vocab, grammar) if is_needed else None

    @property
    def error(self) -> str | None:
        return self.matcher.error if self.matcher else None

    @cached_property
    def counts(self) -> NDArray[np.int32]:
        """How often the reply has each token, plus `IN_PROMPT` if the prompt has it. Kept only for penalties."""
        counts = np.zeros(self._vocab, np.int32)
        counts[list(self._prompt)] = IN_PROMPT.value
        return counts

    @cached_property
    def bias(self) -> NDArray[np.float32]:
        bias = np.zeros(self._vocab, np.float32)
        for token, value in self._sampler.logit_bias:
            bias[token] = value
        return bias

    def advance(self, token: int) -> None:
        self.min_steps = max(self.min_steps - 1, 0)
        if self._sampler.is_penalised:
            self.counts[token] += 1
        if self.matcher and token not in self._sampler.end_tokens:
            self.matcher.consume(token)

    def __call__(self, logits: Tensor) -> Tensor:
        """Return the logits to sample from. The order is vLLM's."""
        sampler, logits = self._sampler, logits.to("cpu", copy=True)
        if sampler.logit_bias:
            logits += torch.from_numpy(self.bias)
        if sampler.is_penalised:
            counts, factor = torch.from_numpy(self.counts), sampler.repetition_penalty
            repeats = counts % IN_PROMPT.value
            logits = torch.where(counts != 0, torch.where(logits > 0, logits / factor, logits * factor), logits)
            logits -= sampler.frequency_penalty * repeats + sampler.presence_penalty * (repeats > 0)
        if self.min_steps:
            logits[list(sampler.end_tokens)] = DISCOURAGED.value
        if self.matcher:
            self.matcher.fill_mask(words := np.empty(mask_words(self._vocab), np.int32))
            allowed = np.unpackbits(words.view(np.uint8), count=self._vocab, bitorder="little")
            logits.masked_fill_(torch.from_numpy(allowed == 0), -math.inf)
        return logits
