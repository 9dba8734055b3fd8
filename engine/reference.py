"""The model in plain torch: every backend's prefill, the torch backend's decode, and the yardstick of accuracy."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from kogtune.engine.cache import KVCache
from kogtune.engine.spec import ModelSpec
from kogtune.engine.weights import Projection, Weights

PREFILL_CHUNK = 1024  # tokens at a time, which bounds the working space
# Not cuDNN's, which builds a plan for every new length.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Transformer:
    """Products run in the cache's dtype. Weights in another are converted a matrix at a time, as they are used."""

    spec: ModelSpec
    weights: Weights
    cache: KVCache
    residual_dtype: torch.dtype = torch.float32

    def prefill(self, token_ids: Sequence[int]) -> None:
        for start in range(0, len(token_ids), PREFILL_CHUNK):
            self.forward(token_ids[start : start + PREFILL_CHUNK], start)

    @torch.no_grad()
    def forward(self, token_ids: Sequence[int], start: int) -> Tensor:
        """Cache the tokens from position `start` on, and return their final `[tokens, hidden]` states."""
        weights = self.weights
        x = weights.embedding[torch.tensor(token_ids, device=self.cache.keys.device)].to(self.residual_dtype)
        with sdpa_kernel(_ATTENTION_KERNELS):
            for layer in range(self.spec.dims.layers):
                attended = self._attend(self._project(x, weights.qkv, layer), layer, start)
                x = x + self._project(attended, weights.out, layer)
                gate, up = self._project(x, weights.gate_up, layer).chunk(2, -1)
                x = x + self._project(functional.silu(gate) * up, weights.down, layer)
        return x

    def logits(self, states: Tensor) -> Tensor:
        return self._project(states, self.weights.head, 0).float()

    def _project(self, x: Tensor, projection: Projection, layer: int) -> Tensor:
        dtype = self.cache.keys.dtype
        if projection.gain is not None:
            x = self._norm(x, projection.gain[layer])
        bias = None if projection.bias is None else projection.bias[layer].to(dtype)
        return functional.linear(x.to(dtype), projection.weight(layer).to(dtype), bias)

    def _norm(self, x: Tensor, gain: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], eps=self.spec.norm_eps) * gain

    def _attend(self, qkv: Tensor, layer: int, start: int) -> Tensor:
        dims, cache, end = self.spec.dims, self.cache, start + len(qkv)
        heads = qkv.view(len(qkv), -1, dims.head_dim).transpose(0, 1)  # [heads, tokens, head_dim]
        q, k, v = torch.split(heads, [dims.heads, dims.kv_heads, dims.kv_heads])
        q, k = q.to(self.residual_dtype), k.to(self.residual_dtype)
        if (gain := self.weights.qk_gain) is not None:
            q, k = self._norm(q, gain[layer, 0]), self._norm(k, gain[layer, 1])
        rotated = _rotate(torch.cat((q, k)), cache.cos[start:end], cache.sin[start:end]).to(v.dtype)
        q, k = rotated[: dims.heads], rotated[dims.heads :]
        cache.keys[layer, :, start:end], cache.values[layer, :, start:end] = k, v

        window = dims.windows[layer] or end
        oldest = max(start + 1 - window, 0)
        q = torch.unflatten(q, 0, (dims.kv_heads, -1))  # KV heads are the batch, so a group shares them with no copy
        k, v = (kept[layer, :, None, oldest:end].expand(-1, q.shape[1], -1, -1) for kept in (cache.keys, cache.values))
        plainly_causal, mask = start == 0 and window >= end, None
        if len(qkv) > 1 and not plainly_causal:
            age = torch.arange(start, end, device=q.device)[:, None] - torch.arange(oldest, end, device=q.device)
            mask = (age >= 0) & (age < window)
        attended = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=plainly_causal)
        return attended.permute(2, 0, 1, 3).flatten(1)


def working_bytes(spec: ModelSpec, context: int) -> int:
    """An upper estimate of what one chunk of prefill allocates: activations, and the attention mask."""
    dims = spec.dims
    return min(PREFILL_CHUNK, context) * (16 * (dims.ffn + dims.hidden + dims.qkv.outputs) + 16 * context)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = heads.chunk(2, -1)
    cos, sin = cos.to(heads.dtype), sin.to(heads.dtype)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)
