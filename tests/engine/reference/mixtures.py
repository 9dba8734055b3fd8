"""Checks the routing and the experts' products against plain maths in float64."""

import torch
from torch.nn import functional

from kogtune.engine.model.weights import Projection
from kogtune.engine.reference import experts, routing, routing_ops
from kogtune.engine.reference.accuracy import relative_error
from kogtune.kernels.activation import Activation
from kogtune.kernels.dimensions import Experts
from kogtune.kernels.formats import MXFP4
from kogtune.kernels.layer import Matrix
from tests.support.quantized import random_quantized


def random_experts(held, count, outputs, width, parts, dtype, device="cpu", **more):
    """Return the second layer of a routed matrix, and the `[experts, rows, width]` weights that it holds."""
    options = {"routed": True, "experts": count, "layers": (0, 1), "format": held, "multiplier": 1.5 ** (2 - parts)}
    matrix = Matrix(outputs, width + (held.spare_columns if held else 0), parts, **options | more)
    routed = Projection.allocate(matrix, 1, torch.empty(0, dtype=dtype, device=device))[1]
    if matrix.biased:
        routed.bias.copy_(torch.randn(count, matrix.rows, generator=torch.Generator().manual_seed(0)))
    if held is None:
        exact = torch.randn(count, matrix.rows, width, generator=torch.Generator().manual_seed(parts)) / width**0.5
        return routed, routed.weight[0].copy_(exact).double()
    each = [random_quantized(held, matrix.rows, width, seed) for seed in range(count)]
    for expert, quantized in enumerate(each):
        routed.weight.expert(expert).fill(0, torch.arange(matrix.rows), quantized)
    return routed, torch.stack([it.dequantize() for it in each]).to(device, torch.float64)


def check_mix(held, dtype, token_counts, count=5, top_k=3, hidden=141, ffn=75, device="cpu"):
    """Every token chooses expert 1 and none expert 2. A token of NaN must then change no other's bits.

    MXFP4 experts also have biases, and an activation with every term.
    """
    more = {"biased": True, "activation": Activation(1.7, 0.1, shift=1.0, limit=1.5)} if held == MXFP4 else {}
    gate_up, first = random_experts(held, count, ffn, hidden, 2, dtype, device, **more)
    down, second = random_experts(held, count, hidden, ffn, 1, dtype, device, **more)
    first_bias, second_bias = (0 if it.bias is None else it.bias[:, None] for it in (gate_up, down))
    generator = torch.Generator().manual_seed(0)
    for tokens in token_counts:
        x, scores = (torch.randn(tokens, width, generator=generator).to(device) for width in (hidden, count))
        scores[:, 1], scores[:, 2] = scores.amax(1), -100
        x, mixture = x.to(dtype), Experts(count, top_k, ffn, (0,))
        routes = experts.route(x, scores, mixture)
        gate, up = (x.double() @ first.mT + first_bias).chunk(2, -1)
        activations = functional.silu(gate) * up
        if more:
            gate = gate.clamp(max=1.5)
            activations = gate * (1.7 * gate + 0.1 * gate**3).sigmoid() * (up.clamp(-1.5, 1.5) + 1)
        weights = torch.zeros_like(scores).scatter(1, routes.choices, routes.weights)
        expected = 1.5 * ((activations @ second.mT + second_bias) * weights.T[..., None]).sum(0)
        result = experts.mix(x, routes, gate_up, down)
        assert (result.shape, result.dtype) == (x.shape, dtype)
        error = relative_error(result.double(), expected)
        assert error < max(torch.finfo(dtype).eps, 2e-6), (held, dtype, tokens, error)
        if tokens > 1 and (x.is_cuda or held is None) and dtype != torch.float32:
            x[0], scores[0] = torch.nan, torch.nan
            again = experts.mix(x, experts.route(x, scores, mixture), gate_up, down)
            assert again[0].isnan().all() and torch.equal(again[1:], result[1:])


def check_routing(count, top_k, tokens, device="cpu"):
    """The kernels must agree with torch on scores that have many ties, and on some that aren't finite."""
    scores = torch.randint(-3, 4, (tokens, count), generator=torch.Generator().manual_seed(0)).float()
    scores[0], scores[1], scores[2, -1], scores[3, 1:] = torch.nan, -torch.inf, torch.nan, -torch.inf
    for renormalised in (True, False):
        mixture = Experts(count, top_k, 8, (0,), renormalised)
        routes, expected = routing_ops.route(scores.to(device), mixture), routing.route(scores, mixture)
        assert torch.equal(routes.choices.cpu(), expected.choices)
        torch.testing.assert_close(routes.weights.cpu(), expected.weights, equal_nan=True)
    groups = routing_ops.group(routes, count)
    for expert, (members, size) in enumerate(zip(groups.members.tolist(), groups.counts.tolist(), strict=True)):
        token, place = torch.nonzero(expected.choices == expert, as_tuple=True)
        assert members[:size] == (place * tokens + token).tolist()
