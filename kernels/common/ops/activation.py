"""Applies an `Activation` in fp32, for the monokernels and for prefill."""

import triton
import triton.language as tl


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, activation: tl.constexpr) -> tl.tensor:
    if activation.limit is not None:  # unlike `minimum`, these keep a NaN
        gate = tl.where(gate > activation.limit, activation.limit, gate)
        up = tl.where(up > activation.limit, activation.limit, tl.where(up < -activation.limit, -activation.limit, up))
    if activation.shift != 0:
        up += activation.shift
    slope = activation.slope + activation.cubic * gate * gate if activation.cubic != 0 else activation.slope
    return gate / (1.0 + tl.exp(-gate * slope)) * up


getattr(activate, "cache_key", None)  # prefill shares this function; kernels/unpack.py says why it is hashed here
