"""Runs one rank's part of the model in plain torch. Hidden states are `[the rank's lanes, tokens, hidden]`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kogtune.engine.kvcache.cache import KVCache
from kogtune.engine.model.weights import Projection, Weights
from kogtune.engine.reference.attention import AttentionMetadata
from kogtune.kernels.layer import Phase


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

    def run_module(self, phases: Sequence[Phase], x: Tensor, layer: int, metadata: AttentionMetadata) -> Tensor:
        """Return this rank's output of a layer's mixer or FFN. The caller adds it to the residual `x`."""
        residual_dtype = x.dtype
        for phase in phases:
            if phase.matrix:
                x = self._project(x, self.weights.projections[phase.matrix.name], layer)
            if phase.op == "attend":
                x = self._attend(x, layer, metadata, residual_dtype)
            elif phase.op == "swiglu":
                gate, up = x.chunk(2, -1)
                x = functional.silu(gate) * up
        return x

    def logits(self, x: Tensor) -> Tensor:
        """Return `[tokens, the rank's vocabulary]` logits in fp32."""
        return self._project(x, self.weights.head, 0).transpose(0, 1).flatten(1).float()

    def normalise(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], eps=self.norm_eps)

    def _project(self, x: Tensor, projection: Projection, layer: int) -> Tensor:
        dtype, (weight, norm_weight, bias) = self.cache.keys.dtype, projection.operands[layer]
        if norm_weight is not None:
            x = (x if projection.matrix.prescaled else self.normalise(x)) * norm_weight
        if weight.dim() == 3:
            return x.to(dtype) @ weight.to(dtype).mT
        return functional.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))

    def _attend(self, qkv: Tensor, layer: int, metadata: AttentionMetadata, dtype: torch.dtype) -> Tensor:
        """Apply QK norm and RoPE, then attend. The cache holds the lanes' KV heads in order, so one call serves all."""
        dims, (lanes, tokens, _) = self.weights.sharding.lane, qkv.shape
        heads = qkv.view(lanes, tokens, -1, dims.head_dim).transpose(1, 2)  # [lanes, heads, tokens, head_dim]
        q, k, v = torch.split(heads, [dims.heads, dims.kv_heads, dims.kv_heads], 1)
        q, k = q.to(dtype), k.to(dtype)
        if (norm_weight := self.weights.qk_norm_weight) is not None:
            q, k = self.normalise(q) * norm_weight[layer, 0], self.normalise(k) * norm_weight[layer, 1]
        rotated = _rotate(torch.cat((q, k), 1), metadata.cos, metadata.sin).to(v.dtype)
        q, k = rotated[:, : dims.heads], rotated[:, dims.heads :]
        attended = metadata.attend(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), layer)
        return torch.unflatten(attended, 0, (lanes, -1)).transpose(1, 2).flatten(2)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    cos, sin = cos.to(heads.dtype), sin.to(heads.dtype)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)
