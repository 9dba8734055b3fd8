"""Runs one rank's part of the model in plain torch. Hidden states are `[the rank's lanes, tokens, hidden]`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kogtune.engine.kvcache.cache import KVCache
from kogtune.engine.model.weights import Linear, Weights
from kogtune.engine.reference.deltanet import Recurrence
from kogtune.engine.reference.experts import mix, route, router_scores
from kogtune.engine.reference.linear import linear
from kogtune.engine.reference.routing import Routing
from kogtune.kernels.layer import Phase


class AttentionMetadata(ABC):
    """Knows where a run of new tokens and their history are in a rank's pools, and computes their attention."""

    recurrence: Recurrence | None = None  # for a model with DeltaNet

    @abstractmethod
    def attend(self, qkv: Tensor, layer: int) -> Tensor:
        """Apply QK norm and RoPE, write the keys and values to the pool, and return the attention output, ungated.

        `layer` counts only the layers with attention. The pool holds the lanes' KV heads in order, so one call serves
        all of the rank's lanes.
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
        linears = {it.matrix.name: self.weights.linears[it.matrix.name, layer] for it in phases if it.matrix}
        buffers = {phases[0].reads.name: self._normed(x, next(iter(linears.values())))}
        if phases[0].op == "route":
            return self._run_experts(linears, buffers[phases[0].reads.name], layer, routing)
        for phase in phases:
            x = buffers[phase.reads.name]
            if phase.matrix:
                x = _multiply(x, linears[phase.matrix.name])
            if phase.op == "attend":
                x = self._attend(x, layer, metadata)
            elif phase.op == "recur":
                x = self._recur(x, buffers["delta_gates"], layer, metadata)
            elif phase.op == "swiglu":
                x = self._swiglu(x)
            buffers[phase.writes.name] = x
        return x

    def logits(self, x: Tensor, head: str = "head") -> Tensor:
        """Return `[tokens, the rank's vocabulary]` logits in fp32."""
        return self._project(x, self.weights.linears[head, 0]).transpose(0, 1).flatten(1).float()

    def mtp_input(self, embedded: Tensor, x: Tensor, head: str) -> Tensor:
        """Return the MTP head's first residual, from the next tokens and the states `x` that this `head` would read."""
        linears = self.weights.linears
        hidden = self._normed(x, linears[head, 0]).to(x.dtype)
        halves = self._project(embedded, linears["mtp_input", 0]), self._project(hidden, linears["mtp_input", 1])
        return halves[0].to(x.dtype) + halves[1]

    def normalise(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], eps=self.norm_eps)

    def gains(self, norm_weight: Tensor) -> Tensor:
        offset = self.weights.sharding.whole.norm_offset
        return norm_weight.float() + offset if offset else norm_weight

    def qk_norm_weight(self, layer: int) -> Tensor | None:
        """Return the `[2, head_dim]` norm weights of an attention layer's queries and keys, if it has any."""
        return None if self.weights.qk_norm_weight is None else self.weights.qk_norm_weight[layer]

    def _attend(self, qkv: Tensor, layer: int, metadata: AttentionMetadata) -> Tensor:
        dims = self.weights.sharding.lane
        attended = metadata.attend(qkv, dims.attention_layers.index(layer))
        if not dims.attention_gate:
            return attended
        gates = torch.unflatten(qkv, 2, (-1, dims.head_dim))[:, :, 1 : 2 * dims.heads : 2]
        return attended * gates.sigmoid().flatten(2)

    def _recur(self, qkvz: Tensor, gates: Tensor, layer: int, metadata: AttentionMetadata) -> Tensor:
        net, weights = self.weights.sharding.lane.deltanet, self.weights.deltanet
        assert net and weights and metadata.recurrence and len(qkvz) == 1, "a rank with DeltaNet has one lane"
        return metadata.recurrence(qkvz[0], gates[0], weights, net.layers.index(layer), self.norm_eps)[None]

    def _run_experts(self, linears: Mapping[str, Linear], x: Tensor, layer: int, routing: Routing | None) -> Tensor:
        """Every rank has the whole router and the same residual, so all choose the same experts. `x` is normed."""
        experts = self.weights.sharding.lane.experts
        assert experts and len(x) == 1, "a rank with experts has one lane"
        scores, shared_score = torch.tensor_split(router_scores(x[0], linears["router"]), [experts.count], 1)
        routes = route(x[0], scores, experts)
        if routing:
            routes = routing.apply(layer, scores, routes, experts)
        output = mix(x[0], routes, linears["expert_gate_up"], linears["expert_down"])[None]
        if experts.shared_ffn:
            shared = _multiply(self._swiglu(_multiply(x, linears["shared_gate_up"])), linears["shared_down"])
            output = torch.addcmul(output, shared, shared_score.sigmoid().to(x.dtype))
        return output

    def _project(self, x: Tensor, projection: Linear) -> Tensor:
        return _multiply(self._normed(x, projection), projection)

    def _normed(self, x: Tensor, projection: Linear) -> Tensor:
        """Return a matrix's input after its norm, in the dtype of the matmuls."""
        weight = projection.norm_weight
        assert weight is not None
        return (x * weight if projection.matrix.prescaled else self._rms_norm(x, weight)).to(self.cache.keys.dtype)

    def _rms_norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.normalise(x) * self.gains(weight)

    def _swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return functional.silu(gate) * up


def _multiply(x: Tensor, projection: Linear) -> Tensor:
    return scaled(linear(x, projection.weight, projection.bias), projection.matrix.multiplier)


def scaled(x: Tensor, multiplier: float) -> Tensor:
    """Return `x * multiplier`, without a pass over `x` in the models that have no multiplier."""
    return x if multiplier == 1 else x * multiplier
