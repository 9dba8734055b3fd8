"""`quant_method: fp8`, as in Qwen's checkpoints: e4m3 weights with a scale for each block, or for the whole tensor."""

from typing import Annotated

import torch
from pydantic import Field

from kogtune.engine.loader.schemes.base import (
    SCALE_TYPES,
    Module,
    Scheme,
    StoredMatrix,
    damaged,
    finite,
    group_size,
    require,
    require_unset,
)
from kogtune.engine.model.quantized import Quantized
from kogtune.engine.model.settings import MAX_COUNT, Config, Whole, typed
from kogtune.kernels.dimensions import ceil_div
from kogtune.kernels.formats import WeightFormat

Block = tuple[int, int]  # the rows and columns that share a scale; 0 is all of them
WHOLE_TENSOR: Block = 0, 0

_SIDE = Annotated[Whole, Field(gt=0, le=MAX_COUNT)]
_NAN = 0x7F  # with either sign


class Fp8(Scheme):
    def __init__(self, settings: Config) -> None:
        require(settings, "fmt", "e4m3")
        require_unset(settings, "weight_scale_semantics")  # GPTQModel's own FP8, which divides by its scales
        self._block = read_block(settings, "weight_block_size") if settings.get("weight_block_size") else WHOLE_TENSOR

    def open(self, module: Module) -> StoredMatrix | None:
        if not module.has_quantized_weight and not module.has_any("weight_scale_inv", "weight_scale"):
            return None
        # Despite its name, `weight_scale_inv` multiplies the codes too.
        return fp8_matrix(module, "weight_scale" if module.get("weight_scale") else "weight_scale_inv", self._block)


def read_block(settings: Config, key: str) -> Block:
    rows, columns = typed(settings, key, tuple[_SIDE, _SIDE], "a block's rows and columns")
    return rows, group_size({key: columns}, key)


def fp8_matrix(module: Module, scale_suffix: str, block: Block) -> StoredMatrix:
    """Return the matrix of a module's e4m3 `weight`. The blocks at its far edges may be partial."""
    height, size = block[0] or module.rows, block[1]
    grid = ceil_div(module.rows, height), module.group_count(size)
    squeezed = [grid[:1], ()] if block == WHOLE_TENSOR else [] if size else [grid[:1]]
    weight = module.expect("weight", ["F8_E4M3"], [module.rows, module.columns])
    scales = module.expect(scale_suffix, SCALE_TYPES, grid, *squeezed)
    groups = module.adjacent_groups(size)

    def read(rows: slice, device: torch.device) -> Quantized:
        codes = weight[rows].view(torch.uint8).to(device)
        if (codes & _NAN == _NAN).any():
            raise damaged(weight, "a NaN")
        row_scales = scales[...].view(grid)[torch.arange(rows.start, rows.stop) // height]
        return Quantized("fp8", codes, finite(row_scales, scales).to(device), None, groups.to(device))

    return StoredMatrix(WeightFormat("fp8", size, SCALE_TYPES[scales.dtype]), groups, read)
