"""Checkpoints whose routers are rigged, and the checks that both kernels' tests make with experts."""

import math

import torch
from safetensors.torch import load_file, save_file

from kogtune.engine.reference.routing import empty_choices
from kogtune.engine.sampling.sampler import Sampler
from tests.support import batches, checkpoints
from tests.support.checkpoints import random_ids
from tests.support.experts import check_experts

TOP_K, ROWS = 2, 8
CONFIG = checkpoints.qwen3_moe(40, 16, 2, 1, ROWS * TOP_K + 1, TOP_K, 19, vocab=41, head_dim=8, num_hidden_layers=1)
ROUTER, EMBEDDING = "model.layers.0.mlp.gate.weight", "model.embed_tokens.weight"


def rigged(folder, rig):
    """Write a checkpoint of one layer, whose tensors `rig` has changed."""
    file = checkpoints.build(folder, CONFIG) / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    rig(tensors)
    save_file(tensors, file, {"format": "pt"})
    return folder


def all_tied(tensors):
    tensors[ROUTER][:] = tensors[ROUTER][0].clone()


def none_in_common(tensors):
    """Send each of the tokens 0 to 7 to experts of its own, by a large entry in its embedding."""
    tensors["model.layers.0.post_attention_layernorm.weight"][:ROWS] = 1
    for token in range(ROWS):
        tensors[EMBEDDING][token, token] = 8
        tensors[ROUTER][TOP_K * token : TOP_K * (token + 1), token] = 2


def nan_scores(tensors):
    tensors[ROUTER][3], tensors[ROUTER][7:12] = math.nan, -math.nan


def check_a_tie_goes_to_the_lowest_ids(kernel, folder):
    _, choices = check_experts(kernel, folder, list(range(ROWS)))
    assert choices.sort().values.tolist() == [[list(range(TOP_K))] * ROWS]


def check_rows_with_no_expert_in_common(kernel, folder):
    _, choices = check_experts(kernel, folder, list(range(ROWS)))
    assert choices.sort().values.flatten().tolist() == list(range(ROWS * TOP_K))


def check_a_nan_score_hangs_nothing(kernel, _folder):
    dims = kernel.placement.spec.dims
    choices = empty_choices(dims, 2)
    kernel.logits([1, 2], choices=choices)
    assert all(len(set(token) & set(range(dims.experts.count))) == TOP_K for token in choices[0].tolist())
    [reply] = batches.run(kernel, batches.prefilled(kernel, [([1], Sampler(2))]))
    assert len(reply) == 2
    assert all(0 <= token < dims.vocab for token in reply)


RIGS = {
    all_tied: check_a_tie_goes_to_the_lowest_ids,
    none_in_common: check_rows_with_no_expert_in_common,
    nan_scores: check_a_nan_score_hangs_nothing,
}


def check_invariance(kernel, count, steps):
    """Check that `count` replies, and the keys and values that they write, are the same together as alone."""
    ids = random_ids(count, kernel.placement.spec.dims.vocab)
    requests = [([token], Sampler(steps - row % 2, 1.0, seed=row)) for row, token in enumerate(ids)]
    entries = batches.prefilled(kernel, requests)
    alone = [batches.run(kernel, [entry])[0] for entry in entries]
    cached = [batches.written(kernel, entry, steps - 1) for entry in entries]
    entries = batches.prefilled(kernel, requests, seed=1)
    assert batches.run(kernel, entries[::-1]) == alone[::-1]
    assert [batches.written(kernel, entry, steps - 1) for entry in entries] == cached
    assert torch.equal(kernel.logits(ids)[0], kernel.logits(ids[:1])[0])
