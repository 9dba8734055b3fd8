"""Holds a rank's weights, once, in the layout that prefill and both kernels share."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from kogtune.engine.model.spec import ModelSpec
from kogtune.kernels.layer import Matrix
from kogtune.kernels.sharding import ShardingPlan


@dataclass(frozen=True)
class Projection:
    """One matrix of the layer's description, stacked over the layers and the rank's lanes."""

    matrix: Matrix  # the shape of one lane's share
    padded: Tensor  # [layers, lanes, rows, padded width], zero wherever the checkpoint has nothing
    norm_weight: Tensor | None  # [layers, width], for the RMSNorm before the matrix
    bias: Tensor | None  # [layers, rows]; only a rank with one lane has biases

    @classmethod
    def allocate(cls, matrix: Matrix, layers: int, lanes: int, like: Tensor) -> Self:
        return cls(
            matrix,
            like.new_zeros(layers, lanes, matrix.rows, matrix.padded_width),
            like.new_empty(layers, matrix.width) if matrix.normed else None,
            like.new_zeros(layers, matrix.rows) if matrix.biased else None,
        )

    def weight(self, layer: int) -> Tensor:
        """Return one layer's `[lanes, rows, width]` weights, without the padding."""
        return self.padded[layer, :, :, : self.matrix.width]

    @cached_property
    def operands(self) -> list[tuple[Tensor, Tensor | None, Tensor | None]]:
        """Each layer's weight, norm weight and bias. The weight has no lane axis if there is only one lane.

        These are cached because indexing takes much of a short prefill's time.
        """
        layers = range(len(self.padded))
        norm_weights, biases = (
            [None if stack is None else stack[layer] for layer in layers] for stack in (self.norm_weight, self.bias)
        )
        return [(self.weight(layer).squeeze(0), norm_weights[layer], biases[layer]) for layer in layers]

    def to(self, dtype: torch.dtype) -> Self:
        norm_weight, bias = (None if vector is None else vector.to(dtype) for vector in (self.norm_weight, self.bias))
        return replace(self, padded=self.padded.to(dtype), norm_weight=norm_weight, bias=bias)


@dataclass(frozen=True)
class Weights:
    """All the weights of one tensor-parallel rank."""

    sharding: ShardingPlan
    rank: int
    projections: dict[str, Projection]  # by matrix name, in the order of `Dimensions.matrices`
    untied_embedding: Tensor | None  # the same shape as the head's `padded`
    qk_norm_weight: Tensor | None  # [layers, 2, head_dim]

    @classmethod
    def allocate(cls, spec: ModelSpec, sharding: ShardingPlan, rank: int, device: str) -> Self:
        dims, lanes = sharding.lane, sharding.local_lanes
        like = torch.empty(0, dtype=getattr(torch, spec.dtype), device=device)
        head = Projection.allocate(dims.head, 1, lanes, like)
        in_layers = [Projection.allocate(matrix, dims.layers, lanes, like) for matrix in dims.layer.matrices]
        return cls(
            sharding,
            rank,
            projections={projection.matrix.name: projection for projection in (*in_layers, head)},
            untied_embedding=None if spec.tied else like.new_zeros(head.padded.shape),
            qk_norm_weight=like.new_empty(dims.layers, 2, dims.head_dim) if dims.qk_norm else None,
        )

    @property
    def head(self) -> Projection:
        """The LM head, as a stack of one layer."""
        return self.projections["head"]

    @property
    def embedding(self) -> Tensor:
        """The embedding rows of this rank's part of the vocabulary."""
        padded = self.head.padded if self.untied_embedding is None else self.untied_embedding
        return padded.flatten(0, 2)[:, : self.sharding.whole.hidden]

    def to(self, dtype: torch.dtype) -> Self:
        projections = {name: projection.to(dtype) for name, projection in self.projections.items()}
        embedding, qk_norm = (
            None if it is None else it.to(dtype) for it in (self.untied_embedding, self.qk_norm_weight)
        )
        return replace(self, projections=projections, untied_embedding=embedding, qk_norm_weight=qk_norm)
