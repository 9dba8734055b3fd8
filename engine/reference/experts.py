"""Runs tokens through their experts, and adds up each token's outputs."""

import torch
from torch import Tensor
from torch.nn import functional

from kogtune.engine.model.packed import PackedWeight
from kogtune.engine.model.weights import Linear
from kogtune.engine.reference.linear import linear
from kogtune.engine.reference.routing import Routes


def mix(x: Tensor, routes: Routes, gate_up: Linear, down: Linear) -> Tensor:
    """Return the weighted sum of each token's experts' outputs. It is `[tokens, hidden]`, like `x`, which is normed."""
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in torch.unique(routes.choices).tolist():
        tokens, places = torch.nonzero(routes.choices == expert, as_tuple=True)
        gate, up = linear(x[None, tokens], _one(gate_up, expert), None).chunk(2, -1)
        [outputs] = linear(functional.silu(gate) * up, _one(down, expert), None)
        total[tokens] += outputs * routes.weights[tokens, places, None]
    return (total * down.matrix.multiplier).to(x.dtype)


def _one(routed: Linear, expert: int) -> Tensor | PackedWeight:
    return routed.weight[:, expert] if isinstance(routed.weight, Tensor) else routed.weight.expert(expert)
