"""Applies the accuracy rule, which compares a backend's logits with the torch reference's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.model.spec import ModelSpec
from kogtune.engine.model.weights import Weights
from kogtune.engine.reference.routing import Routing
from kogtune.engine.reference.transformer import Transformer

ALLOWED_RATIO = 1.1


def relative_error(logits: Tensor, exact: Tensor) -> float:
    """Return the relative L2 error of `logits`."""
    return float((logits - exact).square().sum().sqrt() / exact.square().sum().sqrt())


def routing_problem(choices: Tensor, exact: Tensor, rough: Tensor) -> str | None:
    """Return a message unless each of a layer's `[tokens, top_k]` choices is the reference's or a near tie.

    `exact` and `rough` are the reference's `[tokens, experts]` scores in fp32 and in bf16. A near tie is a gap of at
    most 1.1 times the widest that bf16's errors could overturn, for any two experts and any of these tokens.
    """
    errors = rough - exact
    allowed = ALLOWED_RATIO * float((errors.amax(1) - errors.amin(1)).max())
    gaps = exact.scatter(1, choices, -torch.inf).amax(1) - exact.gather(1, choices).amin(1)
    if (choices.sort().values.diff() == 0).any():
        return "a token has the same expert twice"
    if (gap := float(gaps.max())) <= allowed:
        return None
    return f"token {int(gaps.argmax())} passed over an expert that scores {gap:.2e} higher; {allowed:.2e} is a near tie"


@dataclass(frozen=True)
class Yardstick:
    """The reference's fp32 logits, and the error allowed: 1.1 times that of a plain bf16 run.

    With experts, near ties flip the routing. So both runs are forced to a backend's choices, which are checked too, and
    the yardstick serves only for logits that came with the same choices.
    """

    exact: Tensor
    allowed_error: float
    wrong_choice: str | None = None

    @classmethod
    def measure(
        cls,
        spec: ModelSpec,
        weights: Sequence[Weights],
        token_ids: Sequence[int],
        prefilled: int,
        choices: Tensor | None = None,
    ) -> Self:
        """Run the reference. A model with experts needs the `choices` that `Backend.logits` filled."""

        def logits(dtype: torch.dtype, routing: Routing | None = None) -> Tensor:
            model = Transformer.with_cache(spec, weights, len(token_ids), dtype, residual_dtype=dtype)
            model.prefill(TokenRun(token_ids[:prefilled]), routing)
            return model.logits(model.forward(TokenRun(token_ids[prefilled:], prefilled), routing)).cpu()

        if (experts := spec.dims.experts) is None:
            exact = logits(torch.float32)
            return cls(exact, ALLOWED_RATIO * relative_error(logits(torch.bfloat16), exact))
        if choices is None:
            raise ValueError("the accuracy rule for experts needs the backend's choices")
        valid, scores = choices.clamp(0, experts.count - 1), torch.zeros(2, *choices.shape[:2], experts.count)
        exact = logits(torch.float32, Routing(valid, True, scores[0]))
        allowed_error = ALLOWED_RATIO * relative_error(logits(torch.bfloat16, Routing(valid, True, scores[1])), exact)
        for layer in spec.dims.model_sparse_layers:
            if not torch.equal(choices[layer], valid[layer]):
                return cls(exact, allowed_error, f"in layer {layer}, a token has an expert that doesn't exist")
            if problem := routing_problem(choices[layer], *scores[:, layer]):
                return cls(exact, allowed_error, f"in layer {layer}, {problem}")
        return cls(exact, allowed_error)

    def problem(self, logits: Tensor) -> str | None:
        """Return a message if the logits or the choices break the accuracy rule, or None if they keep it."""
        if (error := relative_error(logits, self.exact)) <= self.allowed_error:
            return self.wrong_choice
        return self.wrong_choice or f"logits are off by {error:.2e}; {self.allowed_error:.2e} is allowed"
