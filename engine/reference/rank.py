"""Runs one rank's part of the model in plain torch. Hidden states are `[the rank's lanes, tokens, hidden]`."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kogtune.engine.kvcache.cache import KVCache
from kogtune.engine.model.weights import Linear, Weights
from kogtune.engine.reference.experts import mix, route, router_scores
from kogtune.engine.reference.linear import linear
from kogtune.engine.reference.routing import Routing
from kogtune.kernels.layer import Phase


class AttentionMetadata(ABC):
    """Knows where a run of new tokens and their history are in a rank's KV pool, and computes their attention."""

    @abstractmethod
    def attend(self, qkv: Tensor, layer: int) -> Tensor:
        """Apply QK norm and RoPE, write the keys and values to the pool, and return the attention output.

        The pool holds the lanes' KV heads in order, so one call serves all of the rank's lanes.
        """


@dataclass(frozen=True)
class RankModel:
    """A rank's weights and cache. Matmuls run in the cache's dtype, and convert each matrix to it as needed."""

    weights: Weights
    cache: KVCache
    norm_eps: float

    def embed(self, token_ids: Sequence[int] | Tensor) -> Tensor:
        """Return `[1, tokens, hidden]` embeddings, with zeros for the tokens whose rows are on another rank."""
        table = self.weights.embedding
        rows = torch.as_tensor(token_ids, device=table.device)[None]
        if self.weights.sharding.ranks == 1:
            return table[rows]
        rows = rows - self.weights.rank * len(table)
        held = (rows >= 0) & (rows < len(table))
        return torch.where(held[..., None], table[rows * held], 0)

    def run_module(
        self, phases: Sequence[Phase], x: Tensor, layer: int, metadata: AttentionMetadata, routing: Routing | None
    ) -> Tensor:
        """Return this rank's output of a layer's mixer or FFN. The caller adds it to the residual `x`."""
        if phases[0].op == "route":
            return self._run_experts(phases, x, layer, routing)
        for phase in phases:
            if phase.matrix:
                x = self._project(x, self.weights.linears[phase.matrix.name, layer])
            if phase.op == "attend":
                x = metadata.attend(x, layer)
            elif phase.op == "swiglu":
                x = self._swiglu(x)
        return x

    def logits(self, x: Tensor) -> Tensor:
        """Return `[tokens, the rank's vocabulary]` logits in fp32."""
        return self._project(x, self.weights.head).transpose(0, 1).flatten(1).float()

    def normalise(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], eps=self.norm_eps)

    def qk_norm_weight(self, layer: int) -> Tensor | None:
        """Return the `[2, head_dim]` norm weights of a layer's queries and keys, if it has any."""
        return None if self.weights.qk_norm_weight is None else self.weights.qk_norm_weight[layer]

    def _run_experts(self, phases: Sequence[Phase], x: Tensor, layer: int, routing: Routing | None) -> Tensor:
        """Every rank has the whole router and the same residual, so all choose the same experts."""
        router, gate_up, down = (self.weights.linears[it.matrix.name, layer] for it in phases if it.matrix)
        experts = self.weights.sharding.lane.experts
        assert experts and router.norm_weight is not None and len(x) == 1, "a rank with experts has one lane"
        [normed] = self._rms_norm(x, router.norm_weight).to(self.cache.keys.dtype)
        scores = router_scores(normed, router)
        routes = route(normed, scores, experts)
        if routing:
            routes = routing.apply(layer, scores, routes, experts)
        return mix(normed, routes, gate_up, down)[None]

    def _project(self, x: Tensor, projection: Linear) -> Tensor:
        matrix, weight, norm_weight, bias = projection
        if norm_weight is not None:
            x = x * norm_weight if matrix.prescaled else self._rms_norm(x, norm_weight)
        return scaled(linear(x.to(self.cache.keys.dtype), weight, bias), matrix.multiplier)

    def _rms_norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.normalise(x) * weight

    def _swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return functional.silu(gate) * up


def scaled(x: Tensor, multiplier: float) -> Tensor:
    """Return `x * multiplier`, without a pass over `x` in the models that have no multiplier."""
    return x if multiplier == 1 else x * multiplier
