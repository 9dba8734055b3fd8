"""Finds the stored tensors that hold each of a model's weights.

slices.py gives every weight one name, but checkpoints differ. They have several names for a router, they store a
layer's experts either one by one or fused into one tensor, and a multimodal one has its text model a level down.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from kogtune.engine.loader.slices import EVERY_EXPERT, HEAD, embedding_name
from kogtune.engine.loader.tensors import StoredTensors
from kogtune.engine.loader.views import WeightSlice
from kogtune.engine.model.spec import ModelSpec

_MODEL, _TEXT_MODEL = "model.", "model.language_model."
_BLOCKS = "mlp", "block_sparse_moe"
_ROUTERS = "mlp.gate", "block_sparse_moe.router.layer", "block_sparse_moe.router"
_ROUTER_SUFFIXES = "weight", "qweight", "weight_packed"
# Gate and up as [experts, 2 * ffn, hidden], and down as [experts, hidden, ffn].
_FUSED = (
    ("mlp.experts.gate_up_proj", "mlp.experts.down_proj"),
    ("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
    ("block_sparse_moe.experts.gate_up_proj", "block_sparse_moe.experts.down_proj"),
)
_FUSED_STEMS = tuple(name.removesuffix(".weight") for pair in _FUSED for name in pair)


@dataclass(frozen=True)
class Location:
    """Where a weight is stored: in one tensor, or in one for each expert."""

    names: tuple[str, ...]
    shape: tuple[int, ...]  # of each tensor, if it isn't quantised
    fused_rows: slice | None = None  # the weight's rows of each expert, in a tensor that has all the experts
    one_by_one: bool = False

    def read(self, tensors: StoredTensors, slab: slice, device: torch.device) -> Tensor:
        """Read part of the first axis of a weight that isn't quantised."""
        if self.one_by_one:
            return torch.stack([tensors[name][...].to(device) for name in self.names[slab]])
        stored = tensors[self.names[0]]
        if self.fused_rows is None:
            return stored[slab].to(device)
        return torch.stack([expert.to(device) for expert in stored[slab, self.fused_rows]])  # each is contiguous


def locate(weight: WeightSlice, tensors: StoredTensors, spec: ModelSpec) -> Location:
    """Return where a weight is stored, or where it most likely should be if it is missing."""
    name = stored_name(weight.name, tensors)
    prefix = name.partition("mlp.")[0]  # of the layer, for a weight of an FFN
    if weight.is_routed:
        return _locate_experts(weight, tensors, prefix)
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
    return any(stem in name for stem in _FUSED_STEMS)


def _locate_experts(weight: WeightSlice, tensors: StoredTensors, prefix: str) -> Location:
    experts, rows, columns = weight.shape
    part = weight.name.partition(f".{EVERY_EXPERT}.")[2]
    for gate_up, down in _FUSED:
        if prefix + gate_up in tensors or prefix + down in tensors:
            if part == "down_proj.weight":
                return Location((prefix + down,), weight.shape, slice(0, rows))
            first = rows * (part == "up_proj.weight")
            return Location((prefix + gate_up,), (experts, 2 * rows, columns), slice(first, first + rows))
    block = _BLOCKS[_is_granite(tensors, prefix)]
    names = tuple(f"{prefix}{block}.experts.{expert}.{part}" for expert in range(experts))
    return Location(names, (rows, columns), one_by_one=True)


def _is_granite(tensors: StoredTensors, prefix: str) -> bool:
    names = *(f"{router}.{suffix}" for router in _ROUTERS[1:] for suffix in _ROUTER_SUFFIXES), *_FUSED[1], *_FUSED[2]
    return any(prefix + name in tensors for name in names)
