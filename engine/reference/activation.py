"""Applies an `Activation` in plain torch."""

from torch import Tensor
from torch.nn import functional

from kogtune.kernels.activation import GEGLU, SWIGLU, Activation


def activate(gate_up: Tensor, activation: Activation) -> Tensor:
    """`gate` and `up` are the halves of the last axis."""
    gate, up = gate_up.chunk(2, -1)
    if activation == SWIGLU:
        return functional.silu(gate) * up
    if activation == GEGLU:
        return functional.gelu(gate, approximate="tanh") * up
    if activation.limit is not None:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    wide = gate.float()
    return (wide * (wide * (activation.slope + activation.cubic * wide**2)).sigmoid()).to(up.dtype) * (
        up + activation.shift
    )
