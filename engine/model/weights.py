"""Holds a rank's weights, once, in the layout that prefill and both kernels share."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from torch import Tensor

from kogtune.engine.model.packed import PackedWeight
from kogtune.engine.model.spec import ModelSpec
from kogtune.kernels.common.arguments import DeltaWeights
from kogtune.kernels.dimensions import Vectors
from kogtune.kernels.layer import Matrix
from kogtune.kernels.sharding import ShardingPlan
from kogtune.kernels.states import DeltaNet


class Linear(NamedTuple):
    """Views of one layer's matrix, and of the vectors that go with it."""

    matrix: Matrix
    weight: Tensor | PackedWeight  # a tensor is [lanes, rows, width], with an axis of experts after the lanes if routed
    norm_weight: Tensor | None
    bias: Tensor | None


@dataclass(frozen=True)
class Projection:
    """One of `Dimensions.matrices`, stacked over its layers and the rank's lanes."""

    matrix: Matrix  # the shape of one lane's share
    stack: Tensor | PackedWeight  # a tensor is [layers, lanes, (experts,) rows, padded width], and zero in its padding
    norm_weight: Tensor | None  # [layers, width], for the RMSNorm before the matrix
    bias: Tensor | None  # [layers, (experts,) rows]; only a rank with one lane has biases

    @classmethod
    def allocate(cls, matrix: Matrix, lanes: int, like: Tensor) -> Self:
        layers, experts = len(matrix.layers), (matrix.experts,) * matrix.routed
        return cls(
            matrix,
            PackedWeight.allocate(matrix, matrix.format, lanes, like.device)
            if matrix.format
            else like.new_zeros(layers, lanes, *experts, matrix.rows, matrix.padded_width),
            like.new_empty(layers, matrix.width) if matrix.has_norm_weight else None,
            like.new_zeros(layers, *experts, matrix.rows) if matrix.biased else None,
        )

    def __getitem__(self, slot: int) -> Linear:
        """Return the layer `matrix.layers[slot]`, without its padding."""
        weight = self.stack[slot]
        norm_weight, bias = (None if stack is None else stack[slot] for stack in (self.norm_weight, self.bias))
        unpadded = weight[..., : self.matrix.width] if isinstance(weight, Tensor) else weight
        return Linear(self.matrix, unpadded, norm_weight, bias)

    def to(self, dtype: torch.dtype) -> Self:
        """Convert whatever isn't quantised."""
        norm_weight, bias = (None if vector is None else vector.to(dtype) for vector in (self.norm_weight, self.bias))
        stack = self.stack.to(dtype) if isinstance(self.stack, Tensor) else self.stack
        return replace(self, stack=stack, norm_weight=norm_weight, bias=bias)


@dataclass(frozen=True)
class Weights:
    """All the weights of one tensor-parallel rank."""

    sharding: ShardingPlan
    rank: int
    projections: tuple[Projection, ...]  # in the order of `Dimensions.matrices`
    untied_embedding: Tensor | None  # [1, lanes, rows, padded width], as a head that isn't quantised
    qk_norm_weight: Tensor | None  # [attention layers, 2, widest head]
    deltanet: DeltaWeights | None
    vectors: Vectors

    @classmethod
    def allocate(cls, spec: ModelSpec, sharding: ShardingPlan, rank: int, device: str) -> Self:
        dims, lanes = sharding.lane, sharding.local_lanes
        like = torch.empty(0, dtype=getattr(torch, spec.dtype), device=device)
        embedding_shape = 1, lanes, dims.vocab, dims.head.padded_width
        return cls(
            sharding,
            rank,
            projections=tuple(Projection.allocate(matrix, lanes, like) for matrix in dims.matrices),
            untied_embedding=None if spec.tied else like.new_zeros(embedding_shape),
            qk_norm_weight=like.new_zeros(len(dims.attention_layers), 2, dims.widest_head) if dims.qk_norm else None,
            deltanet=_delta_weights(dims.deltanet, device) if dims.deltanet else None,
            vectors=Vectors(*(shape and like.new_empty(shape, dtype=torch.float32) for shape in dims.vector_shapes)),
        )

    @cached_property
    def linears(self) -> dict[tuple[str, int], Linear]:
        """Each matrix by its name and layer. They are cached because indexing takes much of a short prefill's time."""
        return {
            (projection.matrix.name, layer): projection[slot]
            for projection in self.projections
            for slot, layer in enumerate(projection.matrix.layers)
        }

    @property
    def head(self) -> Linear:
        return self.linears["head", 0]

    @property
    def embedding(self) -> Tensor:
        """The embedding rows of this rank's part of the vocabulary."""
        padded = self.projections[-1].stack if self.untied_embedding is None else self.untied_embedding
        assert isinstance(padded, Tensor), "a quantised head can't be tied"
        return padded.flatten(0, 2)[:, : self.sharding.whole.hidden]

    def to(self, dtype: torch.dtype) -> Self:
        projections = tuple(projection.to(dtype) for projection in self.projections)
        embedding, qk_norm = (
            None if it is None else it.to(dtype) for it in (self.untied_embedding, self.qk_norm_weight)
        )
        return replace(self, projections=projections, untied_embedding=embedding, qk_norm_weight=qk_norm)


def _delta_weights(net: DeltaNet, device: str) -> DeltaWeights:
    shapes = (net.taps, net.channels), (net.value_heads,), (net.value_heads,), (net.value_dim,)
    return DeltaWeights(*(torch.empty(len(net.layers), *it, dtype=torch.float32, device=device) for it in shapes))
