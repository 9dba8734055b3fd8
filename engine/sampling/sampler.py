"""Token sampling in torch. It mirrors the device code in kernels/sampling.py and kernels/common/ops/filters.py."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kogtune.kernels.sampling import ID_BITS


@dataclass(frozen=True)
class Sampler:
    """The final sampling and stop settings of one request, as a backend receives them."""

    max_tokens: int
    temperature: float = 0.0
    seed: int = 0  # 64 bits, unsigned
    end_tokens: frozenset[int] = frozenset()
    top_k: int = 0  # 0 for no limit
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0
    logprobs: int | None = None  # how many alternatives each token comes with; None for no log-probabilities
    prompt_logprobs: int | None = None  # the same, for the prompt's tokens

    @property
    def is_penalised(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)

    @property
    def is_filtered(self) -> bool:
        return self.temperature > 0 and (self.top_k > 0 or self.top_p < 1 or self.min_p > 0)

    @property
    def min_p_gap(self) -> float:
        """Return how far a logit may lie below the highest and still pass min-p."""
        return -self.temperature * math.log(self.min_p) if self.min_p else math.inf

    def goes_on(self, steps: int, token: int) -> bool:
        """Return whether a sequence takes another step, after `steps` of them and this last token."""
        return steps < self.max_tokens and token not in self.end_tokens

    def choose(self, logits: Tensor, position: int) -> int:
        """Return the token that follows `position`. Above temperature 0, it is drawn by the Gumbel-max trick."""
        if self.temperature == 0:
            return int(logits.argmax())
        if self.is_filtered:
            logits = logits.masked_fill(logits < self._floor(logits), -math.inf)
        return int((logits.cpu() + self.temperature * gumbel_noise(self.seed, position, len(logits))).argmax())

    def _floor(self, logits: Tensor) -> Tensor:
        """Return the lowest logit that passes top-k, top-p and min-p.

        As in transformers, top-p applies to the tokens that top-k leaves. Tied logits are kept or dropped together.
        """
        ranked = logits.sort(descending=True).values
        if 0 < self.top_k < len(ranked):
            ranked = ranked[~(ranked < ranked[self.top_k - 1])]
        if self.top_p < 1:
            cumulative = torch.softmax(ranked.double() / self.temperature, 0).cumsum(0)
            ranked = ranked[: 1 + int((cumulative < self.top_p).sum())]
        return torch.maximum(ranked[-1], ranked[0] - self.min_p_gap)


def gumbel_noise(seed: int, position: int, vocab: int) -> Tensor:
    """Return Gumbel noise for each token id, hashed from the seed, the position and the id as in the kernels."""
    counters = np.arange(vocab, dtype=np.uint64) | np.uint64(position << ID_BITS.value)
    bits = _splitmix64(_splitmix64(np.array([seed], np.uint64)) ^ counters) >> np.uint64(41)
    uniform = (torch.from_numpy(bits.astype(np.float32)) + 0.5) / 2**23
    return -torch.log(-torch.log(uniform))


def _splitmix64(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
