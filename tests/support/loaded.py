"""Reads loaded weights back as a 16-bit checkpoint would store them."""

from dataclasses import replace

import torch

from kogtune.engine.loader.slices import EVERY_EXPERT, weight_slices
from kogtune.engine.model.weights import Weights
from kogtune.kernels.sharding import ShardingPlan
from tests.support.quantized import as_multiplied


def loaded_matrices(source, spec, ranks=1):
    """Load a model on the CPU, and return each matrix by its tensor's name, put together from the ranks in float32."""
    plain, matrices = replace(spec.with_formats({}), dtype="float32"), {}
    for weights in source.load_weights(spec, ShardingPlan(spec.dims, ranks), ["cpu"] * ranks):
        unpacked = Weights.allocate(plain, ShardingPlan(plain.dims, ranks), weights.rank, "cpu")
        for key, linear in weights.linears.items():
            unpacked.linears[key].weight.copy_(_dense(linear.weight))
        for it in weight_slices(unpacked):
            if it.matrix:
                part = matrices.setdefault(it.name, torch.zeros(it.shape))[it.index]
                part.copy_(it.view.reshape(part.shape))
    return {name: it for key, whole in matrices.items() for name, it in _one_by_one(key, whole).items()}


def _one_by_one(name, weight):
    if EVERY_EXPERT not in name:
        return {name: weight}
    return {name.replace(EVERY_EXPERT, str(index)): expert for index, expert in enumerate(weight)}


def _dense(weight):
    """Return the `[lanes, (experts,) rows, columns]` weights that a matrix applies to inputs in their own order."""
    if isinstance(weight, torch.Tensor):
        return weight
    if weight.matrix.routed:
        return torch.stack([_dense(weight.expert(index)) for index in range(weight.matrix.experts)], 1)
    return torch.stack([as_multiplied(weight, lane) for lane in range(len(weight.words))])
