"""Writes a run of new tokens to a sequence's pages in a rank's KV pool, and computes their attention.

Queries, keys, values and the result are `[heads, tokens, head_dim]`. A window of 0 means no sliding window.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from kogtune.engine.kvcache.cache import KVCache, PageTables
from kogtune.kernels.paging import PAGE_SIZE, pages_for


class AttentionMetadata(ABC):
    """Where a run of new tokens and their history are in the pool, and the new tokens' RoPE angles."""

    def __init__(self, cache: KVCache, positions: slice | Tensor) -> None:
        self._cache = cache
        self.cos, self.sin = cache.cos[positions], cache.sin[positions]

    @abstractmethod
    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        """Write `k` and `v` to the pool, and return the attention output for `q`."""


class SdpaMetadata(AttentionMetadata):
    """Attends through `scaled_dot_product_attention`, which works on any device and dtype."""

    def __init__(self, cache: KVCache, start: int, tokens: int, pages: PageTables) -> None:
        super().__init__(cache, slice(start, start + tokens))
        each_table = zip(pages, cache.layout.table_windows, strict=True)
        self._tables = [_VisibleKV(table, window, start, tokens, cache.keys.device) for table, window in each_table]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        table, index = self._cache.layout.places[layer]
        visible = self._tables[table]
        k, v = visible.append(self._cache.keys[index], k), visible.append(self._cache.values[index], v)
        # The KV heads form the batch axis, so a group of query heads shares each without a copy.
        q = torch.unflatten(q, 0, (len(k), -1))
        k, v = (heads[:, None].expand(-1, q.shape[1], -1, -1) for heads in (k, v))
        attended = functional.scaled_dot_product_attention(q, k, v, visible.mask(), is_causal=visible.is_plainly_causal)
        return attended.flatten(0, 1)


class _VisibleKV:
    """The positions of one page table that some new token attends to. Nothing else in the pool reaches the maths."""

    def __init__(self, table: Sequence[int], window: int, start: int, tokens: int, device: torch.device) -> None:
        end = start + tokens
        self._window, self._device = window or end, device
        self.is_plainly_causal = start == 0 and self._window >= end
        oldest = max(start + 1 - self._window, 0)
        pages = [table[page] for page in range(oldest // PAGE_SIZE, pages_for(end))]
        is_consecutive = pages == list(range(pages[0], pages[0] + len(pages)))
        self._pages = None if is_consecutive else torch.tensor(pages, device=device)
        # The offsets below are into the pool if the pages are consecutive, and else into the gathered pages.
        shift = (pages[0] * is_consecutive - oldest // PAGE_SIZE) * PAGE_SIZE
        self._oldest, self._start, self._end = oldest + shift, start + shift, end + shift
        self._slots: slice | Tensor = slice(self._start, self._end)
        if self._pages is not None:
            new = torch.arange(self._start, self._end, device=device)
            self._slots = self._pages[new // PAGE_SIZE] * PAGE_SIZE + new % PAGE_SIZE

    def append(self, pool: Tensor, new: Tensor) -> Tensor:
        """Write the new keys or values to one layer's pool, and return all the visible ones, in order.

        Whole pages are gathered, so that the result is aligned like a view of the pool, and gives the same bits.
        """
        pool[:, self._slots] = new
        if self._pages is not None:
            pool = torch.unflatten(pool, 1, (-1, PAGE_SIZE)).index_select(1, self._pages).flatten(1, 2)
        return pool[:, self._oldest : self._end]

    def mask(self) -> Tensor | None:
        """Return which visible positions each new token attends to, or None if SDPA needs no mask."""
        if self._end - self._start == 1 or self.is_plainly_causal:
            return None
        positions = torch.arange(self._oldest, self._end, device=self._device)
        age = positions[self._start - self._oldest :, None] - positions
        return (age >= 0) & (age < self._window)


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
