"""How a reply's tokens are chosen, and the torch twin of kernels/sampling.py."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kogtune.kernels.sampling import ID_BITS


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0
    seed: int = 0  # 64 bits, unsigned
    end_tokens: frozenset[int] = frozenset()

    def choose(self, logits: Tensor, position: int) -> int:
        """The token that follows `position`."""
        if self.temperature > 0:
            logits = logits.cpu() + self.temperature * gumbel_noise(self.seed, position, len(logits))
        return int(logits.argmax())


def gumbel_noise(seed: int, position: int, vocab: int) -> Tensor:
    counters = np.arange(vocab, dtype=np.uint64) | np.uint64(position << ID_BITS.value)
    bits = _splitmix64(_splitmix64(np.array([seed], np.uint64)) ^ counters) >> np.uint64(41)
    uniform = (torch.from_numpy(bits.astype(np.float32)) + 0.5) / 2**23
    return -torch.log(-torch.log(uniform))


def _splitmix64(state: NDArray[np.uint64]) -> NDArray[np.uint64]:
    state = state + np.uint64(0x9E3779B97F4A7C15)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return state ^ (state >> np.uint64(31))
