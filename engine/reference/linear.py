"""Multiplies activations by a rank's matrix, whether it is packed or not. No dequantised copy outlives a call.

On a GPU, few tokens go through a GEMM that unpacks in registers. For many tokens, for fp32 and on a CPU, slabs of rows
are dequantised in turn, and torch multiplies by each.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from kogtune.engine.model.packed import PackedWeight
from kogtune.engine.reference import packed_ops, packed_torch
from kogtune.engine.reference.tiling import Tiling, choose_tiling
from kogtune.kernels.dimensions import Dimensions, ceil_div, round_up
from kogtune.kernels.formats import PANEL_ROWS
from kogtune.kernels.layer import Matrix

_SLAB_BYTES = 192 << 20  # slabs that fit in L2 were slower, because their GEMMs are small
_CPU_SLAB_BYTES = 1 << 20  # torch takes several passes over a slab, so it should stay in the cache
_SLAB_ALIGNMENT = 128  # rows, so that cuBLAS has whole tiles

Dequantize = Callable[[PackedWeight, slice, torch.dtype], Tensor]


def linear(x: Tensor, weight: Tensor | PackedWeight, bias: Tensor | None) -> Tensor:
    """Return `[lanes, tokens, rows]` products in the dtype of `x`, which has an input for each lane or one for all."""
    if isinstance(weight, Tensor):
        return _dense(x, weight, bias)
    matrix = weight.matrix
    if bias is not None and (padding := matrix.part_rows - matrix.outputs):
        bias = functional.pad(bias.view(matrix.parts, -1), (0, padding)).flatten()
    with torch.cuda.device(x.get_device()):  # Triton launches on the current one; a CPU's -1 changes nothing
        if not runs_triton(x.device):
            stored = _by_slabs(packed_torch.arranged(x, weight), weight, bias, packed_torch.dequantize, _CPU_SLAB_BYTES)
        elif tiling := _tiling(x, weight):
            stored = packed_ops.gemm(x.expand(len(weight.words), -1, -1), weight, bias, tiling)
        else:
            stored = _by_slabs(weight.reordered(x), weight, bias, packed_ops.dequantize, _SLAB_BYTES)
    return torch.unflatten(stored, -1, (matrix.parts, -1))[..., : matrix.outputs].flatten(-2)


def scratch_bytes(dims: Dimensions, lanes: int) -> int:
    """Return the size of the largest slab that `linear` dequantises for a rank with `lanes` lanes of `dims`.

    Experts go through it one at a time, so one that isn't quantised counts as a slab in fp32.
    """
    slabs = (
        lanes * _slab_rows(matrix, lanes * size, _SLAB_BYTES) * matrix.packed_width * size
        for matrix in dims.matrices
        if matrix.format
        for size in (2, 4)
    )
    experts = (4 * it.rows * it.width for it in dims.matrices if it.routed and not it.format)
    return max((*slabs, *experts), default=0)


def _dense(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if len(weight) > 1:
        return x @ weight.to(x.dtype).mT
    return functional.linear(x, weight[0].to(x.dtype), None if bias is None else bias.to(x.dtype))


def _by_slabs(x: Tensor, weight: PackedWeight, bias: Tensor | None, dequantize: Dequantize, slab_bytes: int) -> Tensor:
    """Return the products of the stored rows, dequantising a slab at a time. `x` is in the order of its columns."""
    matrix, products = weight.matrix, []
    rows = _slab_rows(matrix, len(weight.words) * x.itemsize, slab_bytes)
    for first in range(0, matrix.packed_rows, rows):
        blocks = slice(first // PANEL_ROWS, (first + rows) // PANEL_ROWS)
        slab_bias = None if bias is None else bias[first : first + rows]
        products.append(_dense(x, dequantize(weight, blocks, x.dtype)[..., : x.shape[-1]], slab_bias))
    return products[0] if len(products) == 1 else torch.cat(products, -1)


def _slab_rows(matrix: Matrix, value_bytes: int, slab_bytes: int) -> int:
    """Return the rows of equal slabs of about `slab_bytes` at most. `value_bytes` counts every lane's value."""
    slabs = ceil_div(matrix.packed_rows * matrix.packed_width * value_bytes, slab_bytes)
    return min(round_up(ceil_div(matrix.packed_rows, slabs), _SLAB_ALIGNMENT), matrix.packed_rows)


def runs_triton(device: torch.device) -> bool:
    """Whether the device is a GPU with bfloat16, which NVIDIA's have from sm_80."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def architecture(device: torch.device) -> str:
    card = torch.cuda.get_device_properties(device)
    return str(card.gcnArchName) if torch.version.hip else f"sm_{card.major}{card.minor}"


def _tiling(x: Tensor, weight: PackedWeight) -> Tiling | None:
    if x.dtype == torch.float32:  # the reference, which tensor cores would round
        return None
    sms = torch.cuda.get_device_properties(x.device).multi_processor_count
    return choose_tiling(weight, x.shape[1], architecture(x.device), sms)
