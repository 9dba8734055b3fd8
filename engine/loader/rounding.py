"""`--quantize`: rounds 16-bit weights to the nearest FP8 or INT4 code as they load."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from kogtune.engine.errors import KogtuneError
from kogtune.engine.model.packed import SCALE_DTYPES
from kogtune.engine.model.quantized import Quantized, scale_values
from kogtune.engine.model.spec import ModelSpec
from kogtune.kernels.formats import E2M1_VALUES, ROUNDED_FORMATS, SYMMETRIC_ZERO, WeightFormat

# These are small, and an error in them changes which experts run, or how long a state remembers.
_NEVER_ROUNDED = "router", "delta_gates"
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
_INT4_MAX = 15


def rounded_spec(spec: ModelSpec, kind: str) -> ModelSpec:
    """Return the spec with every layer's matrices, except routers and gates, in the format of `--quantize kind`.

    A model that is quantised already is returned as it is if it has that kind, and refused if not.
    """
    if not isinstance(kind, str) or kind not in ROUNDED_FORMATS:
        raise KogtuneError(f"quantize must be {' or '.join(map(repr, ROUNDED_FORMATS))}, not {kind!r:.80}")
    if kinds := {it.format.kind for it in spec.dims.packed}:
        if kinds != {kind}:
            raise KogtuneError(
                f"the checkpoint is already quantised to {' and '.join(sorted(kinds))}, and kogtune never requantises; "
                f"leave out --quantize {kind}, or name a 16-bit checkpoint"
            )
        return spec
    rounded = (matrix for matrix in spec.dims.layer.matrices if matrix.name not in _NEVER_ROUNDED)
    return spec.with_formats({matrix.name: [ROUNDED_FORMATS[kind]] * spec.dims.layers for matrix in rounded})


def round_to_nearest(weights: Tensor, held: WeightFormat) -> Quantized:
    """Round whole rows of weights, in groups of adjacent columns. Every axis but the last becomes the rows."""
    width = weights.shape[-1]
    size = held.group or width
    grouped = pad(weights.reshape(-1, width), (0, -width % size)).view(weights.numel() // width, -1, size)
    low, high = (it.float() for it in grouped.aminmax(dim=2))
    groups = torch.arange(width, device=weights.device) // size
    if held.kind == "mxfp4":
        codes, exponents = _to_mxfp4(grouped, torch.maximum(-low, high))
        return Quantized(held.kind, codes.flatten(1)[:, :width], exponents, None, groups)
    if held.kind == "fp8":
        scales = torch.maximum(-low, high) / _FP8_MAX
    elif held.zero_points:
        scales = (high.clamp(min=0) - low.clamp(max=0)) / _INT4_MAX
    else:  # the codes run from -8 to 7, so the scale takes the sign that gives the largest weight -8
        scales = torch.where(-low > high, low, high) / -SYMMETRIC_ZERO
    scales = scales.to(SCALE_DTYPES[held.scale_dtype])
    divisors = torch.where(scales == 0, 1, scales.float())  # a group of zeros has a scale of zero
    steps, zeros = grouped.to(torch.float32, copy=True).div_(divisors[..., None]), None
    if held.kind == "fp8":
        codes = steps.clamp_(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
    else:
        zeros = (-low / divisors).round().clamp(0, _INT4_MAX).to(torch.uint8) if held.zero_points else None
        steps.round_().add_(SYMMETRIC_ZERO if zeros is None else zeros[..., None])
        codes = steps.clamp_(0, _INT4_MAX).to(torch.uint8)
    return Quantized(held.kind, codes.flatten(1)[:, :width], scales, zeros, groups)


def _to_mxfp4(grouped: Tensor, largest: Tensor) -> tuple[Tensor, Tensor]:
    """Return the codes and the scales. A scale puts its group's `largest` magnitude between 4 and 8."""
    exponents = ((largest.view(torch.int32) >> 23) - 2).clamp_(min=1).to(torch.uint8)
    steps = grouped.abs().div_(scale_values(exponents)[..., None].float())
    midpoints = steps.new_tensor([(low + high) / 2 for low, high in pairwise(E2M1_VALUES)])
    codes = torch.bucketize(steps, midpoints, out_int32=True).to(torch.uint8)
    return codes.add_(grouped < 0, alpha=len(E2M1_VALUES)), exponents
