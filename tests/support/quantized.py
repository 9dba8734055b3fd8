"""Random quantised matrices, and models made of them, with no checkpoint in between."""

import torch

from kogtune.engine.model.packed import SCALE_DTYPES
from kogtune.engine.model.quantized import Quantized
from kogtune.kernels.formats import MXFP4, WeightFormat

FORMATS = [
    WeightFormat("fp8", 0, "fp32"),
    WeightFormat("fp8", 128, "bf16"),
    WeightFormat("int4", 0, "fp16"),
    WeightFormat("int4", 128, "bf16"),
    WeightFormat("int4", 64, "fp32", zero_points=True),
    WeightFormat("int4", 32, "fp16", zero_points=True, reordered=True),
    MXFP4,
]
FP8_ROWS, FP8_128, INT4_ROWS, INT4_128, INT4_64, REORDERED, _ = FORMATS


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
    if held.kind == "mxfp4":
        scales = scales.log2().round() + 127
    zeros = torch.randint(5, 11, shape, generator=generator, dtype=torch.uint8) if held.zero_points else None
    return Quantized(held.kind, codes, scales.to(SCALE_DTYPES[held.scale_dtype]), zeros, groups)


def packed_as(spec, held):
    """Return the spec with every layer's matrices in one format."""
    return packed_in_turn(spec, *[held] * len(spec.dims.layer.matrices))


def packed_in_turn(spec, *formats):
    """Return the spec with a format, or None, for each of a layer's matrices."""
    matrices = zip(spec.dims.layer.matrices, formats, strict=True)
    return spec.with_formats({matrix.name: [held] * spec.dims.layers for matrix, held in matrices})


def as_multiplied(weight, lane=0):
    """Return the float32 matrix that a lane's packed weight applies to inputs in their own order."""
    held, width = weight.format, weight.matrix.width
    block, row = weight._locate(torch.arange(weight.matrix.rows))
    words, entries = weight.words[lane][block, :, row], weight.scales[lane][block, :, :, row]
    runs = words.contiguous().view(torch.uint8).view(len(words), -1, 4, held.panel_columns // 32, held.bits)
    if held.bits == 4:
        runs = torch.cat([runs & 15, runs >> 4], -1)[..., [0, 2, 4, 6, 1, 3, 5, 7]]
    codes = runs.transpose(2, 3).reshape(len(words), -1)[:, :width]
    zeros = entries[:, :, 1].to(torch.uint8) if held.zero_points else None
    groups = torch.arange(width, device=codes.device) // (held.group or width)
    stored = Quantized(held.kind, codes, entries[:, :, 0], zeros, groups).dequantize()
    return stored @ weight.reordered(torch.eye(weight.matrix.input_width)).T
