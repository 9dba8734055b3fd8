"""Finds the stored tensors that hold each of a model's weights.

slices.py gives every weight one name, but checkpoints differ. They have several names for a router, they store a
layer's experts either one by one or fused into one tensor, and a multimodal one has its text model a level down.
"""

import re
from dataclasses import dataclass
from itertools import chain

import torch
from torch import Tensor

from kogtune.engine.loader.slices import EVERY_EXPERT, HEAD, embedding_name
from kogtune.engine.loader.tensors import StoredTensors
from kogtune.engine.loader.views import WeightSlice
from kogtune.engine.model.spec import ModelSpec

_MODEL, _TEXT_MODEL = "model.", "model.language_model."
_LAYER = re.compile(r".*layers\.\d+\.")
_ROUTERS = "mlp.gate", "block_sparse_moe.router.layer", "block_sparse_moe.router"
_ROUTER_SUFFIXES = "weight", "qweight", "weight_packed"
_GRANITE_EXPERTS = "block_sparse_moe.experts"
# Gate and up as [experts, 2 * ffn, hidden], and down as [experts, hidden, ffn].
_FUSED = "gate_up_proj", "down_proj"
_GRANITE_FUSED = (
    ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
    (f"{_GRANITE_EXPERTS}.{_FUSED[0]}", f"{_GRANITE_EXPERTS}.{_FUSED[1]}"),
)


@dataclass(frozen=True)
class Location:
    """Where a weight is stored: in one tensor, or in one for each expert."""

    names: tuple[str, ...]
    shape: tuple[int, ...]  # of each tensor, if it isn't quantised or transposed
    fused_rows: slice | None = None  # the weight's rows of each expert, in a tensor that has all the experts
    one_by_one: bool = False
    transposed: bool = False  # each expert's matrix is stored as [columns, rows], unless it is quantised

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return (self.shape[0], self.shape[2], self.shape[1]) if self.transposed else self.shape

    def read(self, tensors: StoredTensors, slab: slice, device: torch.device) -> Tensor:
        """Read part of the first axis of a weight that isn't quantised."""
        if self.one_by_one:
            return torch.stack([tensors[name][...].to(device) for name in self.names[slab]])
        stored = tensors[self.names[0]]
        if self.fused_rows is None:
            return stored[slab].to(device)
        if self.transposed:
            return stored[slab].to(device).mT[:, self.fused_rows]
        return torch.stack([expert.to(device) for expert in stored[slab, self.fused_rows]])  # each is contiguous


def locate(weight: WeightSlice, tensors: StoredTensors, spec: ModelSpec) -> Location:
    """Return where a weight is stored, or where it most likely should be if it is missing."""
    name = stored_name(weight.name, tensors)
    prefix = match[0] if (match := _LAYER.match(name)) else ""
    if weight.is_routed:
        return _locate_experts(weight, tensors, prefix, spec)
    if name == f"{prefix}{_ROUTERS[0]}.weight":
        stored = (it for it in _ROUTERS if any(f"{prefix}{it}.{suffix}" in tensors for suffix in _ROUTER_SUFFIXES))
        name = f"{prefix}{next(stored, _ROUTERS[_is_granite(tensors, prefix)])}.weight"
    elif weight.name == embedding_name(spec.dims) and spec.tied and name not in tensors and HEAD in tensors:
        name = HEAD  # a tied embedding may be saved under the LM head's name
    return Location((name,), weight.shape)


def stored_name(name: str, tensors: StoredTensors) -> str:
    """Return a tensor's name in this checkpoint, given its name in one that has only a text model."""
    is_nested = name.startswith(_MODEL) and f"{_TEXT_MODEL}layers.0.input_layernorm.weight" in tensors
    return _TEXT_MODEL + name.removeprefix(_MODEL) if is_nested else name


def is_fused(name: str) -> bool:
    """Return whether a tensor has the weights, codes or scales of all of a layer's experts."""
    stems = *(f"experts.{it}" for it in _FUSED), *(it.removesuffix(".weight") for it in _GRANITE_FUSED[0])
    return any(stem in name for stem in stems)


def _locate_experts(weight: WeightSlice, tensors: StoredTensors, prefix: str, spec: ModelSpec) -> Location:
    experts, rows, *columns = weight.shape
    block, _, part = stored_name(weight.name, tensors).removeprefix(prefix).partition(f".{EVERY_EXPERT}.")
    is_down, is_up = part.startswith("down"), part.startswith("up")
    fused_shape = experts, rows if is_down else 2 * rows, *columns
    if spec.dims.experts and spec.dims.experts.biased:  # gpt-oss, whose gate and up rows alternate
        name = f"{prefix}{block}.{_FUSED[is_down]}{'' if columns else '_bias'}"
        return Location((name,), fused_shape, slice(int(is_up), None, 2 - is_down), transposed=bool(columns))
    for pair in ([f"{block}.{it}" for it in _FUSED], *_GRANITE_FUSED):
        if any(prefix + it in tensors for it in pair):
            return Location((prefix + pair[is_down],), fused_shape, slice(rows * is_up, rows * (1 + is_up)))
    block = _GRANITE_EXPERTS if _is_granite(tensors, prefix) else block
    names = tuple(f"{prefix}{block}.{expert}.{part}" for expert in range(experts))
    return Location(names, (rows, *columns), one_by_one=True)


def _is_granite(tensors: StoredTensors, prefix: str) -> bool:
    names = *(f"{router}.{suffix}" for router in _ROUTERS[1:] for suffix in _ROUTER_SUFFIXES), *chain(*_GRANITE_FUSED)
    return any(prefix + name in tensors for name in names)
