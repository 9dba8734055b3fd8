"""Chooses each token's experts in plain torch, and records or forces those choices for the accuracy rule."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from kogtune.kernels.dimensions import Dimensions, Experts


class Routes(NamedTuple):
    """Each token's experts, and the fp32 weights of their outputs. Both are `[tokens, top_k]`."""

    choices: Tensor
    weights: Tensor


@dataclass(frozen=True)
class Routing:
    """The routing of a sequence, on the CPU. A run fills the rows of its sparse layers and of its positions."""

    choices: Tensor  # int64 [layers, positions, top_k]
    is_forced: bool = False  # the run reads `choices`, and doesn't fill it
    scores: Tensor | None = None  # fp32 [layers, positions, experts]

    def span(self, start: int, tokens: int) -> Self:
        """Return a view of some positions."""
        positions = slice(start, start + tokens)
        scores = None if self.scores is None else self.scores[:, positions]
        return replace(self, choices=self.choices[:, positions], scores=scores)

    def apply(self, layer: int, scores: Tensor, routes: Routes, experts: Experts) -> Routes:
        """Record a layer's routing, and return the routes that its tokens take."""
        if self.scores is not None:
            self.scores[layer] = scores
        if self.is_forced:
            return _weighted(scores, self.choices[layer].to(scores.device), experts)
        self.choices[layer] = routes.choices
        return routes


def empty_choices(dims: Dimensions, tokens: int) -> Tensor | None:
    """Return a tensor for `Backend.logits` to fill, which names no expert yet. A dense model gets None."""
    return torch.full((dims.layers, tokens, dims.experts.top_k), -1) if dims.experts else None


def route(scores: Tensor, experts: Experts) -> Routes:
    """Choose from `[tokens, experts]` scores. The lower id wins a tie, which `topk` doesn't promise."""
    return _weighted(scores, scores.argsort(descending=True, stable=True)[:, : experts.top_k], experts)


def _weighted(scores: Tensor, choices: Tensor, experts: Experts) -> Routes:
    weights = scores.gather(1, choices).softmax(1) if experts.renormalised else scores.softmax(1).gather(1, choices)
    return Routes(choices, weights)
