"""Computes attention over a sequence's pages in plain torch, on any device and in any dtype."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.reference.deltanet import Recurrence
from kogtune.engine.reference.rank import AttentionMetadata, RankModel
from kogtune.kernels.attention import Attention
from kogtune.kernels.paging import PAGE_SIZE, pages_for

_SINK_COLUMNS = 8  # one would do, but the fused kernels want a multiple of eight


def oldest_visible(position: int, window: int) -> int:
    """Return the first position that the token at `position` attends to. A window of 0 means no sliding window."""
    return max(position + 1 - window, 0) if window else 0


class SdpaMetadata(AttentionMetadata):
    """Attends through `scaled_dot_product_attention`. QK norm and RoPE are computed in `dtype`."""

    def __init__(self, rank: RankModel, run: TokenRun, dtype: torch.dtype) -> None:
        start, tokens, pages = run.start, len(run.token_ids), run.pages or rank.cache.first_pages
        self._rank, self._cache, self._dtype = rank, rank.cache, dtype
        self._cos, self._sin = (table[start : start + tokens].to(dtype) for table in (rank.cache.cos, rank.cache.sin))
        each_table = zip(pages, rank.cache.layout.table_windows, strict=True)
        self._tables = [_VisibleKV(table, window, start, tokens, self._cos.device) for table, window in each_table]
        if (net := rank.weights.sharding.lane.deltanet) and rank.cache.states:
            span = torch.tensor([start, start + tokens, run.state], device=self._cos.device)
            self.recurrence = Recurrence(net, rank.cache.states, span, tokens)

    def attend(self, qkv: Tensor, shape: Attention, layer: int) -> Tensor:
        rank, (lanes, tokens, _) = self._rank, qkv.shape
        heads = qkv.view(lanes, tokens, -1, shape.head_dim).transpose(1, 2)  # [lanes, heads, tokens, head_dim]
        queries = shape.query_rows // shape.head_dim
        q = heads[:, : queries : 1 + shape.gated].to(self._dtype)
        k, v = heads[:, queries : queries + shape.kv_heads].to(self._dtype), heads[:, -shape.kv_heads :]
        if (norm_weight := rank.qk_norm_weight(layer)) is not None:
            gains = rank.gains(norm_weight[:, : shape.head_dim])
            q, k = rank.normalise(q) * gains[0], rank.normalise(k) * gains[1]
        if rank.weights.sharding.lane.value_norm:
            v = rank.normalise(v)
        cos, sin = (table.narrow(1, shape.first_angle, shape.rotary_dim // 2) for table in (self._cos, self._sin))
        rotated = _rotate(torch.cat((q, k), 1), cos, sin).to(v.dtype)
        q, k = rotated[:, : shape.heads], rotated[:, shape.heads :]
        attended = self._sdpa(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), shape.scale, layer)
        return torch.unflatten(attended, 0, (lanes, -1)).transpose(1, 2).flatten(2)

    def _sdpa(self, q: Tensor, k: Tensor, v: Tensor, scale: float, layer: int) -> Tensor:
        """Write `k` and `v` to the pool, and attend. The arguments and the result are `[heads, tokens, head_dim]`."""
        table, index = self._cache.layout.places[layer]
        visible, head_dim, sinks = self._tables[table], q.shape[2], self._rank.sinks(layer)
        k, v = visible.append(self._cache.keys[index], k), visible.append(self._cache.values[index], v)
        is_causal = visible.is_plainly_causal and sinks is None
        mask = None if is_causal else visible.mask()
        if sinks is not None:
            q, k, v, mask = _with_sinks(q, k, v, mask, sinks / scale)
        # The KV heads form the batch axis, so a group of query heads shares each without a copy.
        q = torch.unflatten(q, 0, (len(k), -1))
        k, v = (heads[:, None].expand(-1, q.shape[1], -1, -1) for heads in (k, v))
        attended = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=scale)
        return attended.flatten(0, 1)[..., :head_dim]


class _VisibleKV:
    """The positions of one page table that some new token attends to. Nothing else in the pool reaches the maths."""

    def __init__(self, table: Sequence[int], window: int, start: int, tokens: int, device: torch.device) -> None:
        end = start + tokens
        self._window, self._device = window or end, device
        self.is_plainly_causal = start == 0 and self._window >= end
        oldest = oldest_visible(start, window)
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
        planes = torch.unflatten(new, 2, (-1, pool.shape[2])).transpose(1, 2).flatten(0, 1)
        pool = pool[: len(planes)]
        pool[:, self._slots] = planes
        if self._pages is not None:
            pool = torch.unflatten(pool, 1, (-1, PAGE_SIZE)).index_select(1, self._pages).flatten(1, 2)
        return torch.unflatten(pool[:, self._oldest : self._end], 0, (len(new), -1)).transpose(1, 2).flatten(2)

    def mask(self) -> Tensor | None:
        """Return which visible positions each new token attends to, or None for a lone token, which sees all."""
        if self._end - self._start == 1:
            return None
        positions = torch.arange(self._oldest, self._end, device=self._device)
        age = positions[self._start - self._oldest :, None] - positions
        return (age >= 0) & (age < self._window)


def _with_sinks(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, sinks: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Add a key with a value of zero, and a dimension in which only it and the queries have anything.

    That key then scores each head's sink. A mask that did the same would need a copy for every head.
    """
    q = functional.pad(q, (0, _SINK_COLUMNS))
    k, v = (functional.pad(it, (0, _SINK_COLUMNS, 0, 1)) for it in (k, v))
    q[:, :, -1], k[:, -1, -1] = sinks[:, None], 1
    return q, k, v, None if mask is None else functional.pad(mask, (0, 1), value=True)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second, rest = torch.tensor_split(heads, [cos.shape[1], 2 * cos.shape[1]], -1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin, rest), -1)
