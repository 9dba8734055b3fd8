"""Writes a run of new tokens to a rank's KV cache, and computes their attention.

Queries, keys, values and the result are `[heads, tokens, head_dim]`. A window of 0 means no sliding window.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor
from torch.nn import functional

from kogtune.engine.kvcache.cache import KVCache


class AttentionMetadata(ABC):
    """The positions of a run of new tokens in the cache, and their RoPE angles."""

    def __init__(self, cache: KVCache, positions: slice | Tensor) -> None:
        self._cache = cache
        self.cos, self.sin = cache.cos[positions], cache.sin[positions]

    @abstractmethod
    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: int, window: int) -> Tensor:
        """Write `k` and `v` to the cache, and return the attention output for `q`."""


class SdpaMetadata(AttentionMetadata):
    """Attends through `scaled_dot_product_attention`, which works on any device and dtype."""

    def __init__(self, cache: KVCache, start: int, tokens: int) -> None:
        self._start, self._end = start, start + tokens
        super().__init__(cache, slice(self._start, self._end))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: int, window: int) -> Tensor:
        cache, start, end = self._cache, self._start, self._end
        cache.keys[layer, :, start:end], cache.values[layer, :, start:end] = k, v
        window = window or end
        oldest = max(start + 1 - window, 0)
        # The KV heads form the batch axis, so a group of query heads shares each without a copy.
        q = torch.unflatten(q, 0, (len(k), -1))
        k, v = (kept[layer, :, None, oldest:end].expand(-1, q.shape[1], -1, -1) for kept in (cache.keys, cache.values))
        plainly_causal, mask = start == 0 and window >= end, None
        if end - start > 1 and not plainly_causal:
            age = torch.arange(start, end, device=q.device)[:, None] - torch.arange(oldest, end, device=q.device)
            mask = (age >= 0) & (age < window)
        return functional.scaled_dot_product_attention(q, k, v, mask, is_causal=plainly_causal).flatten(0, 1)


class FlashMetadata(AttentionMetadata):
    """Attends through FlashAttention, for 16-bit models on NVIDIA GPUs.

    `start` is a tensor on the device, so one CUDA graph serves every position.
    """

    def __init__(self, cache: KVCache, start: Tensor, tokens: int) -> None:
        self._positions = start + torch.arange(tokens, device=start.device)
        ends = torch.arange(2, dtype=torch.int32, device=start.device)
        self._bounds = ends * tokens, ends * (start + tokens).int()  # cu_seqlens of the queries and the keys
        super().__init__(cache, self._positions)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: int, window: int) -> Tensor:
        keys = self._cache.keys[layer].index_copy_(1, self._positions, k)
        values = self._cache.values[layer].index_copy_(1, self._positions, v)
        # This is what torch's `varlen_attn` calls, without its seconds of imports. It aligns the last query with the
        # last key.
        attended: Tensor = torch.ops.aten._flash_attention_forward(
            *(heads.transpose(0, 1) for heads in (q, keys, values)),
            *self._bounds,
            max_q=q.shape[1],
            max_k=keys.shape[1],
            dropout_p=0.0,
            is_causal=not window,
            return_debug_mask=False,
            window_size_left=window - 1,
            window_size_right=0,
        )[0]
        return attended.transpose(0, 1)
