"""Describes the gated activation between an FFN's two matrices. This module doesn't import Triton."""

from dataclasses import dataclass
from math import pi, sqrt


@dataclass(frozen=True)
class Activation:
    """`gate * sigmoid(slope * gate + cubic * gate**3) * (up + shift)`. The defaults make it SwiGLU."""

    slope: float = 1.0
    cubic: float = 0.0
    shift: float = 0.0
    limit: float | None = None  # first, `gate` is clamped from above and `up` from both sides


SWIGLU = Activation()
GEGLU = Activation(slope=sqrt(8 / pi), cubic=0.044715 * sqrt(8 / pi))  # GELU in its tanh form
