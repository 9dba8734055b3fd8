"""Runs one rank's part of the model in plain torch. Hidden states are `[the rank's lanes, tokens, hidden]`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce

import torch
from torch import Tensor
from torch.nn import functional

from kogtune.engine.kvcache.cache import KVCache
from kogtune.engine.model.weights import Linear, Weights
from kogtune.engine.reference.activation import activate
from kogtune.engine.reference.deltanet import Recurrence
from kogtune.engine.reference.experts import mix, route, router_scores
from kogtune.engine.reference.linear import linear
from kogtune.engine.reference.routing import Routing
from kogtune.kernels.activation import Activation
from kogtune.kernels.attention import Attention
from kogtune.kernels.layer import Phase


class AttentionMetadata(ABC):
    """Knows where a run of new tokens and their history are in a rank's pools, and computes their attention."""

    recurrence: Recurrence | None = None  # for a model with DeltaNet

    @abstractmethod
    def attend(self, qkv: Tensor, shape: Attention, layer: int) -> Tensor:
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
        """Return this rank's output of a layer's mixer or FFN, for the caller to sum over the ranks.

        An FFN whose shared and routed experts have their own norms returns their two outputs, in place of the lanes.
        """
        linears = {it.matrix.name: self.weights.linears[it.matrix.name, layer] for it in phases if it.matrix}
        if phases[0].op == "route":
            return self._run_experts(linears, x, layer, routing)
        buffers = {phases[0].reads.name: self._normed(x, next(iter(linears.values())))}
        for phase in phases:
            x = buffers[phase.reads.name]
            if phase.matrix:
                x = _multiply(x, linears[phase.matrix.name])
            if phase.op == "attend":
                x = self._attend(x, layer, metadata)
            elif phase.op == "recur":
                x = self._recur(x, buffers["delta_gates"], layer, metadata)
            elif phase.op == "swiglu":
                x = self._activate(x, self.weights.sharding.whole.activation)
            buffers[phase.writes.name] = x
        return x

    def add_output(self, phases: Sequence[Phase], x: Tensor, output: Tensor, layer: int) -> Tensor:
        """Return the residual `x` after a module, given the sum of its outputs. Any norm of a branch applies here."""
        vectors = self.weights.vectors
        for phase in (it for it in phases if it.op == "norm"):
            norms = (vectors.branch_norms[layer, it.branch] for it in (phase.beside, phase.reads) if it)
            normed = (
                self._rms_norm(branch[None].to(x.dtype), norm) for branch, norm in zip(output, norms, strict=True)
            )
            output = reduce(torch.add, normed).to(x.dtype)
        x = x + output
        if vectors.layer_scales is not None and phases[-1].writes.name == "layer_input":
            x = x * vectors.layer_scales[layer].to(x.dtype)
        return x

    def logits(self, x: Tensor, head: str = "head") -> Tensor:
        """Return `[tokens, the rank's vocabulary]` logits in fp32."""
        logits = self._project(x, self.weights.linears[head, 0]).transpose(0, 1).flatten(1).float()
        return torch.tanh(logits / cap) * cap if (cap := self.weights.sharding.whole.logit_cap) else logits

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
        """Return the `[2, widest head]` norm weights of an attention layer's queries and keys, if it has any."""
        return None if self.weights.qk_norm_weight is None else self.weights.qk_norm_weight[layer]

    def sinks(self, layer: int) -> Tensor | None:
        """Return the sink of each query head of an attention layer, if it has them."""
        return None if self.weights.vectors.sinks is None else self.weights.vectors.sinks[layer]

    def _attend(self, qkv: Tensor, layer: int, metadata: AttentionMetadata) -> Tensor:
        dims = self.weights.sharding.lane
        attended = metadata.attend(qkv, dims.attention_of(layer), dims.attention_layers.index(layer))
        if not dims.attention_gate:
            return attended
        gates = torch.unflatten(qkv, 2, (-1, dims.head_dim))[:, :, 1 : 2 * dims.heads : 2]
        return attended * gates.sigmoid().flatten(2)

    def _recur(self, qkvz: Tensor, gates: Tensor, layer: int, metadata: AttentionMetadata) -> Tensor:
        net, weights = self.weights.sharding.lane.deltanet, self.weights.deltanet
        assert net and weights and metadata.recurrence and len(qkvz) == 1, "a rank with DeltaNet has one lane"
        return metadata.recurrence(qkvz[0], gates[0], weights, net.layers.index(layer), self.norm_eps)[None]

    def _run_experts(self, linears: Mapping[str, Linear], x: Tensor, layer: int, routing: Routing | None) -> Tensor:
        """Every rank has the whole router and the same residual, so all choose the same experts."""
        experts = self.weights.sharding.lane.experts
        assert experts and len(x) == 1, "a rank with experts has one lane"
        normed = self._normed(x, linears["router"])

        def input_of(name: str) -> Tensor:
            return self._normed(x, linears[name]) if experts.own_norms else normed

        scores, shared_score = torch.tensor_split(router_scores(normed[0], linears["router"]), [experts.count], 1)
        routes = route(normed[0], scores, experts)
        if routing:
            routes = routing.apply(layer, scores, routes, experts)
        if experts.scaled:
            routes = routes._replace(weights=routes.weights * self.weights.vectors.expert_scales[layer][routes.choices])
        output = mix(input_of("expert_gate_up")[0], routes, linears["expert_gate_up"], linears["expert_down"])[None]
        if not experts.shared_ffn:
            return output
        gate_up = linears["shared_gate_up"]
        activations = self._activate(_multiply(input_of("shared_gate_up"), gate_up), gate_up.matrix.activation)
        shared = _multiply(activations, linears["shared_down"])
        if experts.own_norms:
            return torch.cat((shared, output))
        return torch.addcmul(output, shared, shared_score.sigmoid().to(output.dtype))

    def _project(self, x: Tensor, projection: Linear) -> Tensor:
        return _multiply(self._normed(x, projection), projection)

    def _normed(self, x: Tensor, projection: Linear) -> Tensor:
        """Return a matrix's input after its norm, in the dtype of the matmuls."""
        weight = projection.norm_weight
        assert weight is not None
        return (x * weight if projection.matrix.prescaled else self._rms_norm(x, weight)).to(self.cache.keys.dtype)

    def _rms_norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return self.normalise(x) * self.gains(weight)

    def _activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        return activate(gate_up, activation)


def _multiply(x: Tensor, projection: Linear) -> Tensor:
    return scaled(linear(x, projection.weight, projection.bias), projection.matrix.multiplier)


def scaled(x: Tensor, multiplier: float) -> Tensor:
    """Return `x * multiplier`, without a pass over `x` in the models that have no multiplier."""
    return x if multiplier == 1 else x * multiplier
