"""Dequantises packed weights in plain torch, for devices that can't run the kernels of packed_ops.py.

It looks up 16 bits of codes at a time, and leaves each row's values in the order of their bits. Permuting the inputs to
match is much cheaper than permuting the weights.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from kogtune.engine.model.packed import PackedWeight
from kogtune.engine.model.quantized import code_values, scale_values
from kogtune.kernels.formats import SYMMETRIC_ZERO, Kind


def dequantize(weight: PackedWeight, blocks: slice, dtype: torch.dtype) -> Tensor:
    """Return some row blocks as `[lanes, rows, packed width]` weights, which take `arranged` inputs."""
    held, words, entries = weight.format, weight.words[:, blocks], scale_values(weight.scales[:, blocks])
    common = dtype if entries.dtype == dtype else torch.float32  # so that the product is rounded once
    narrow = torch.float16 if common == torch.float16 else torch.bfloat16  # either holds every code's value
    codes = words.transpose(2, 3).flatten().view(torch.uint16).int()
    values = _value_table(held.kind, narrow, words.device).index_select(0, codes).view(narrow).to(common)
    # A panel's row has a share for each of four threads, and each share has a piece of each of the panel's groups.
    panel_groups = max(held.panel_columns // held.group, 1) if held.group else 1
    entries = entries.permute(3, 0, 1, 4, 2).reshape(held.scale_entries, -1, 1, panel_groups, 1).to(common)
    values = values.view(entries.shape[1], 4, panel_groups, -1)
    if held.zero_points:
        values -= entries[1] - SYMMETRIC_ZERO
    return values.mul_(entries[0]).to(dtype).view(len(words), -1, weight.matrix.packed_width)


def arranged(x: Tensor, weight: PackedWeight) -> Tensor:
    """Return inputs in the order of `dequantize`'s columns, with zeros for the padding."""
    held, matrix = weight.format, weight.matrix
    x = functional.pad(weight.reordered(x), (0, matrix.packed_width - matrix.width))
    runs = x.reshape(-1, held.panel_columns // 32, 4, 4, 2).transpose(1, 2)
    return (runs.mT if held.bits == 4 else runs).reshape(x.shape)


@cache
def _value_table(kind: Kind, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the values of any 16 bits of codes, as one wide integer, because torch copies rows more slowly."""
    bits = 8 if kind == "fp8" else 4
    codes = torch.arange(1 << 16)[:, None] >> torch.arange(0, 16, bits) & (1 << bits) - 1
    values = code_values(codes.to(torch.uint8), kind)
    return values.to(dtype).view(torch.int32 if kind == "fp8" else torch.int64).flatten().to(device)
