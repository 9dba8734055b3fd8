"""Random quantised matrices, and models made of them, with no checkpoint in between."""

from dataclasses import replace

import torch

from kogtune.engine.model.packed import SCALE_DTYPES
from kogtune.engine.model.quantized import Quantized
from kogtune.kernels.formats import Packed, WeightFormat

FORMATS = [
    WeightFormat("fp8", 0, "fp32"),
    WeightFormat("fp8", 128, "bf16"),
    WeightFormat("int4", 0, "fp16"),
    WeightFormat("int4", 128, "bf16"),
    WeightFormat("int4", 64, "fp32", zero_points=True),
    WeightFormat("int4", 32, "fp16", zero_points=True, reordered=True),
]
FP8_ROWS, FP8_128, INT4_ROWS, INT4_128, INT4_64, REORDERED = FORMATS


def random_quantized(held, rows, columns, seed=0):
    """Return a matrix that keeps its input's scale, and whose scales differ enough to show a wrong one."""
    generator = torch.Generator().manual_seed(seed)
    groups = torch.arange(columns) // (held.group or columns)
    if held.reordered:
        groups = groups[torch.randperm(columns, generator=generator)]
    shape = rows, int(groups.max()) + 1
    if held.kind == "fp8":
        values = torch.randn(rows, columns, generator=generator) * 50
        codes, spread = values.to(torch.float8_e4m3fn).view(torch.uint8), 50
    else:
        codes, spread = torch.randint(16, (rows, columns), generator=generator, dtype=torch.uint8), 5
    scales = (0.5 + torch.rand(shape, generator=generator)) / spread / columns**0.5
    zeros = torch.randint(5, 11, shape, generator=generator, dtype=torch.uint8) if held.zero_points else None
    return Quantized(held.kind, codes, scales.to(SCALE_DTYPES[held.scale_dtype]), zeros, groups)


def packed_as(spec, held):
    """Return the spec with every layer's matrices in one format."""
    layers = tuple(range(spec.dims.layers))
    packed = tuple(Packed(matrix.name, layers, held) for matrix in spec.dims.layer.matrices)
    return replace(spec, dims=replace(spec.dims, packed=packed))


def packed_in_turn(spec, *formats):
    """Return the spec with a format, or None, for each of a layer's matrices."""
    matrices = zip(spec.dims.layer.matrices, formats, strict=True)
    return spec.with_formats({matrix.name: [held] * spec.dims.layers for matrix, held in matrices})
