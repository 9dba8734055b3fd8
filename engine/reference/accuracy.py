"""Applies the accuracy rule, which compares a backend's logits with the torch reference's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from kogtune.engine.model.spec import ModelSpec
from kogtune.engine.model.weights import Weights
from kogtune.engine.reference.transformer import Transformer

ALLOWED_RATIO = 1.1


def relative_error(logits: Tensor, exact: Tensor) -> float:
    """Return the relative L2 error of `logits`."""
    return float((logits - exact).square().sum().sqrt() / exact.square().sum().sqrt())


@dataclass(frozen=True)
class Yardstick:
    """The reference's fp32 logits, and the error allowed: 1.1 times that of a plain bf16 run."""

    exact: Tensor
    allowed_error: float

    @classmethod
    def measure(cls, spec: ModelSpec, weights: Sequence[Weights], token_ids: Sequence[int], prefilled: int) -> Self:
        def logits(dtype: torch.dtype) -> Tensor:
            model = Transformer.with_cache(spec, weights, len(token_ids), dtype, residual_dtype=dtype)
            model.prefill(token_ids[:prefilled])
            return model.logits(model.forward(token_ids[prefilled:], prefilled)).cpu()

        exact = logits(torch.float32)
        return cls(exact, ALLOWED_RATIO * relative_error(logits(torch.bfloat16), exact))

    def problem(self, logits: Tensor) -> str | None:
        """Return a message if the logits break the accuracy rule, or None if they keep it."""
        error = relative_error(logits, self.exact)
        return (
            None
            if error <= self.allowed_error
            else f"logits are off by {error:.2e}; {self.allowed_error:.2e} is allowed"
        )
