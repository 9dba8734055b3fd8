"""Checks `linear` on packed weights against the plain form that they were packed from."""

import torch

from kogtune.engine.model.packed import PackedWeight
from kogtune.engine.reference.accuracy import relative_error
from kogtune.engine.reference.linear import linear
from kogtune.kernels.layer import Matrix
from tests.support.quantized import random_quantized


def random_weight(held, outputs, width, lanes=1, device="cpu"):
    """Return the second layer of a packed matrix of two parts, and the `[lanes, rows, width]` weights that it holds."""
    matrix = Matrix(outputs, width + held.spare_columns, 2, layers=(0, 1), format=held)
    weight = PackedWeight.allocate(matrix, held, lanes, torch.device(device))[1]
    whole, rows = random_quantized(held, lanes * matrix.rows, width), torch.arange(matrix.rows)
    for lane in range(lanes):
        weight.fill(lane, rows, whole.part(lane * matrix.rows + rows))
    return weight, whole.dequantize().view(lanes, -1, width).to(device)


def check_dequantize(dequantize, held, dtype, device="cpu", arranged=lambda x, weight: weight.reordered(x)):
    """Every weight must be the exact one, rounded once, in the column where `arranged` puts its input."""
    weight, exact = random_weight(held, 48, 300, 2, device)
    expected = arranged(exact, weight)[:, 16:64].to(dtype)
    assert torch.equal(dequantize(weight, slice(1, 4), dtype)[..., : expected.shape[-1]], expected), (held, dtype)


def check_linear(held, dtype, token_counts, outputs=75, width=300, lanes=1, device="cpu"):
    """One lane has a bias. Several lanes get an input each, and then one that they share."""
    weight, exact = random_weight(held, outputs, width, lanes, device)
    generator = torch.Generator().manual_seed(0)
    bias = torch.randn(2 * outputs, generator=generator).to(device, dtype) if lanes == 1 else None
    for tokens in token_counts:
        for inputs in {lanes, 1}:
            x = torch.randn(inputs, tokens, width, generator=generator).to(device, dtype)
            expected = x.double() @ exact.double().mT + (0 if bias is None else bias)
            result = linear(x, weight, bias)
            assert (result.shape, result.dtype) == (expected.shape, dtype)
            error = relative_error(result.double(), expected)
            assert error < max(torch.finfo(dtype).eps / 2, 2e-6), (held, dtype, tokens, error)
            assert not x.is_cuda or torch.equal(result, linear(x, weight, bias))
