"""The weights, the plan, the launch's arguments, the reference and the trace all follow the layer's description."""

from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from kogtune.engine.backends.arguments import RankArguments
from kogtune.engine.backends.mailbox import Mailbox
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.loader.slices import weight_slices
from kogtune.engine.model.families import read_spec
from kogtune.engine.model.weights import Weights
from kogtune.engine.reference.transformer import Transformer
from kogtune.kernels import dimensions
from kogtune.kernels.common.arguments import signature
from kogtune.kernels.common.tracing import phases
from kogtune.kernels.hopper.build import HopperBuild
from kogtune.kernels.hopper.config import default_config
from kogtune.kernels.layer import Buffer, Matrix, Phase, describe_layer
from kogtune.kernels.sharding import ShardingPlan
from tests.support.checkpoints import MODELS

SPEC = replace(read_spec(MODELS["ragged"]), dtype="bfloat16")
DIMS, SHARDING = SPEC.dims, ShardingPlan(SPEC.dims)


def with_a_bottleneck(dims):
    """Return a layer that no model has: its FFN has one more matrix and one more buffer."""
    layer, narrow = describe_layer(dims), Buffer("narrow", 40)
    [ffn] = layer.ffns
    first, last = ffn.phases
    squeeze = Phase("squeeze", "project", last.reads, narrow, Matrix(40, dims.ffn, biased=True, name="squeeze"))
    last = replace(last, reads=narrow, matrix=replace(last.matrix, width=40))
    return replace(layer, ffns=(replace(ffn, phases=(first, squeeze, last)),))


@pytest.fixture(params=[describe_layer, with_a_bottleneck])
def layer(request, monkeypatch):
    monkeypatch.setattr(dimensions.Dimensions, "layer", property(request.param))  # which the model's own would cache
    return request.param(DIMS)


def test_each_phase_reads_what_the_last_one_wrote(layer):
    assert all(one.writes == other.reads for one, other in pairwise(layer.phases + layer.phases[:1]))
    assert [module.phases[-1].op for module in layer.modules] == ["add", "add"]
    assert all(
        (it.matrix.width, it.matrix.outputs) == (it.reads.width, it.writes.width) for it in layer.phases if it.matrix
    )


def test_the_plan_and_the_trace_follow_the_description(layer):
    plan = HopperBuild(SHARDING, "bf16", default_config(DIMS, 132)).plan
    names, ends = [phase.name for phase in layer.phases], dict(pairwise(vars(plan.buffers).values()))
    assert list(phases(DIMS)) == ["embed", *names * DIMS.layers, "head", "election"]
    assert all(one.writes == other.reads for one, other in pairwise(plan.phases + plan.phases[:1]))
    assert len({phase.reads for phase in plan.phases}) == len(names)
    for described, planned in zip(layer.phases, plan.phases, strict=True):
        assert ends[planned.writes] - planned.writes >= described.writes.width
        assert not described.matrix or DIMS.matrices[planned.matrix.index].name == described.matrix.name


def test_the_weights_the_launch_and_the_reference_follow_the_description(layer):
    weights = Weights.allocate(SPEC, SHARDING, 0, "cpu")
    reference = Transformer.with_cache(SPEC, [weights], 16, torch.bfloat16)
    assert reference.logits(reference.forward(TokenRun([1, 2]))).shape == (2, DIMS.vocab)

    launcher = SimpleNamespace(place=lambda it, _: it, empty=lambda shape, dtype, _: torch.empty(shape, dtype=dtype))
    arguments = RankArguments(launcher, reference.ranks[0], Mailbox(launcher, 1, 1, 1), 1)
    model, matrices = arguments.model, (*layer.matrices, DIMS.head)
    assert [it.shape[2:] for it in model.weights] == [(it.rows, it.padded_width) for it in matrices]
    assert model.norm_weights.shape == (2 * DIMS.layers + 1, DIMS.hidden)
    assert [it is not None for it in model.biases] == [it.biased for it in matrices]
    assert len(signature("bf16", SHARDING, 1)["model"].weights) == len(matrices)

    descriptors = HopperBuild(SHARDING, "bf16", default_config(DIMS, 132)).bind(model, arguments.cache)[:-5]
    assert [it.base.data_ptr() for it in descriptors] == [it.data_ptr() for it in model.weights]

    vectors = (it for it in (model.norm_weights, *model.biases, model.qk_norm_weight) if it is not None)
    unpadded = (it[..., : matrix.width] for it, matrix in zip(model.weights, matrices, strict=True))
    assert sum(it.numel() for it in (*vectors, *unpadded)) == DIMS.streamed_parameters


def test_the_loader_fills_every_described_parameter():
    slices = weight_slices(Weights.allocate(SPEC, SHARDING, 0, "cpu"))
    assert sum(it.view.numel() for it in slices) == SPEC.parameters
