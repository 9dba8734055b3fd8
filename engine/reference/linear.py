"""Multiplies activations by a rank's matrix, whether it is packed or not. No dequantised copy outlives a call.

On a GPU, few tokens go through a GEMM that unpacks in registers. For many tokens, for fp32 and on a CPU, slabs of rows
are dequantised in turn, and torch multiplies by each.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional

from kogtune.engine.model.packed import PackedWeight
from kogtune.engine.reference import packed_ops
from kogtune.engine.reference.tiling import Tiling, choose_tiling
from kogtune.kernels.dimensions import Dimensions, ceil_div, round_up
from kogtune.kernels.formats import PANEL_ROWS, SYMMETRIC_ZERO, Kind
from kogtune.kernels.layer import Matrix

_SLAB_BYTES = 192 << 20  # slabs that fit in L2 were slower, because their GEMMs are small
_TWIN_SLAB_BYTES = 2 << 20  # torch takes several passes over a slab, so it should stay in a CPU's cache
_SLAB_ALIGNMENT = 128  # rows, so that cuBLAS has whole tiles

Dequantize = Callable[[PackedWeight, slice, torch.dtype], Tensor]


def linear(x: Tensor, weight: Tensor | PackedWeight, bias: Tensor | None) -> Tensor:
    """Return `[lanes, tokens, rows]` products in the dtype of `x`, which has an input for each lane or one for all."""
    if isinstance(weight, Tensor):
        return _dense(x, weight, bias)
    matrix = weight.matrix
    if bias is not None and (padding := matrix.part_rows - matrix.outputs):
        bias = functional.pad(bias.view(matrix.parts, -1), (0, padding)).flatten()
    with torch.cuda.device_of(x):  # Triton launches on the current device
        if not _runs_triton(x.device):
            stored = _by_slabs(x, weight, bias, dequantize, _TWIN_SLAB_BYTES)
        elif tiling := _tiling(x, weight):
            stored = packed_ops.gemm(x.expand(len(weight.words), -1, -1), weight, bias, tiling)
        else:
            stored = _by_slabs(x, weight, bias, packed_ops.dequantize, _SLAB_BYTES)
    return torch.unflatten(stored, -1, (matrix.parts, -1))[..., : matrix.outputs].flatten(-2)


def scratch_bytes(dims: Dimensions, lanes: int) -> int:
    """Return the size of the largest slab that `linear` dequantises for a rank with `lanes` lanes of `dims`."""
    slabs = (
        lanes * _slab_rows(matrix, lanes * size, _SLAB_BYTES) * matrix.packed_width * size
        for matrix in dims.matrices
        if matrix.format
        for size in (2, 4)
    )
    return max(slabs, default=0)


def dequantize(weight: PackedWeight, blocks: slice, dtype: torch.dtype) -> Tensor:
    """The torch twin of `packed_ops.dequantize`. It looks up 16 bits of codes at a time, which is quickest on a CPU."""
    held, words, entries = weight.format, weight.words[:, blocks], weight.scales[:, blocks]
    runs = words.view(torch.int64) if held.kind == "fp8" else words  # each element has eight columns
    runs = torch.unflatten(runs, -1, (4, -1)).permute(0, 1, 3, 2, 5, 4).flatten()
    if held.kind == "int4":  # swap the middle bytes, so that each half of a word has four adjacent columns
        runs = (runs & ~0x00FFFF00) | (runs >> 8 & 0xFF00) | (runs & 0xFF00) << 8
    common = dtype if entries.dtype == dtype else torch.float32  # so that the product is rounded once
    narrow = torch.float16 if common == torch.float16 else torch.bfloat16  # either holds every code's value
    values = _value_table(held.kind, narrow, runs.device).index_select(0, runs.view(torch.uint16).int()).view(narrow)
    entries = entries.permute(3, 0, 1, 4, 2).flatten(1).to(common)[..., None]  # [scale or zero point, groups, 1]
    values = values.to(common).view(entries.shape[1], -1)
    if held.zero_points:
        values -= entries[1] - SYMMETRIC_ZERO
    return values.mul_(entries[0]).to(dtype).view(len(words), -1, weight.matrix.packed_width)


@cache
def _value_table(kind: Kind, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the values of any 16 bits of codes, as one wide element, because torch copies rows more slowly."""
    bits = torch.arange(1 << 16)[:, None]
    if kind == "fp8":
        values = (bits >> torch.tensor([0, 8])).to(torch.uint8).view(torch.float8_e4m3fn).to(dtype)
    else:
        values = ((bits >> torch.tensor([0, 8, 4, 12]) & 15) - SYMMETRIC_ZERO).to(dtype)
    return values.view(torch.int32 if kind == "fp8" else torch.int64).flatten().to(device)


def _dense(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if len(weight) > 1:
        return x @ weight.to(x.dtype).mT
    return functional.linear(x, weight[0].to(x.dtype), None if bias is None else bias.to(x.dtype))


def _by_slabs(x: Tensor, weight: PackedWeight, bias: Tensor | None, dequantize: Dequantize, slab_bytes: int) -> Tensor:
    """Return the products of the stored rows, with one slab of them dequantised at a time."""
    x, matrix, products = weight.reordered(x), weight.matrix, []
    rows = _slab_rows(matrix, len(weight.words) * x.itemsize, slab_bytes)
    for first in range(0, matrix.packed_rows, rows):
        blocks = slice(first // PANEL_ROWS, (first + rows) // PANEL_ROWS)
        slab_bias = None if bias is None else bias[first : first + rows]
        products.append(_dense(x, dequantize(weight, blocks, x.dtype)[..., : matrix.width], slab_bias))
    return products[0] if len(products) == 1 else torch.cat(products, -1)


def _slab_rows(matrix: Matrix, value_bytes: int, slab_bytes: int) -> int:
    """Return the rows of equal slabs of about `slab_bytes` at most. `value_bytes` counts every lane's value."""
    slabs = ceil_div(matrix.packed_rows * matrix.packed_width * value_bytes, slab_bytes)
    return min(round_up(ceil_div(matrix.packed_rows, slabs), _SLAB_ALIGNMENT), matrix.packed_rows)


def _runs_triton(device: torch.device) -> bool:
    """Whether the device is a GPU with bfloat16, which NVIDIA's have from sm_80."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _tiling(x: Tensor, weight: PackedWeight) -> Tiling | None:
    if x.dtype == torch.float32:  # the reference, which tensor cores would round
        return None
    card = torch.cuda.get_device_properties(x.device)
    architecture = card.gcnArchName if torch.version.hip else f"sm_{card.major}{card.minor}"
    return choose_tiling(weight, x.shape[1], architecture, card.multi_processor_count)
