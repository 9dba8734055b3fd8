"""Prefills a chunk that is padded to a fixed size, with FlashAttention and the fused kernels.

Whatever differs between two chunks of one size is read from a single tensor on the device, so the work can be captured
as a CUDA graph.
"""

from dataclasses import replace
from math import prod

import numpy as np
import torch
from torch import Tensor

from kogtune.engine.errors import KogtuneError
from kogtune.engine.kvcache.cache import KVCache
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.reference import delta_ops, fused_ops
from kogtune.engine.reference.attention import oldest_visible
from kogtune.engine.reference.deltanet import Recurrence
from kogtune.engine.reference.rank import AttentionMetadata, RankModel
from kogtune.engine.reference.transformer import Transformer
from kogtune.kernels.activation import Activation
from kogtune.kernels.attention import Attention
from kogtune.kernels.paging import pages_for

_WIDEST_FLASH_HEAD = 256
_CAUSAL_FROM_THE_END = 2  # a `custom_mask_type`, which aligns the last query with the last key


class PaddedPrefill:
    """Prefills a model of one rank, with 16-bit activations, in chunks padded to at most `max_size` tokens."""

    def __init__(self, model: Transformer, max_size: int) -> None:
        [rank] = model.ranks
        self._model = replace(model, ranks=(_FusedRankModel(rank.weights, rank.cache, rank.norm_eps),))
        self.inputs = ChunkInputs(rank.cache, max_size)
        self._metadata = FlashMetadata(rank, self.inputs)

    def run(self, size: int) -> None:
        """Run the chunk that was last loaded into `inputs`."""
        [rank], token_ids = self._model.ranks, self.inputs.token_ids
        if (net := rank.weights.sharding.lane.deltanet) and rank.cache.states:
            self._metadata.recurrence = Recurrence(net, rank.cache.states, self.inputs.span, size, delta_ops.delta_rule)
        self._model.fill_cache(token_ids[:size], token_ids[1 : size + 1], [self._metadata])


class ChunkInputs:
    """Describes one chunk to the device. The attributes are views of one tensor, which a single copy fills."""

    def __init__(self, cache: KVCache, max_size: int) -> None:
        self._cache, tables = cache, cache.layout.tables
        sizes = [3, 2, 2 * tables, 2 * tables, max_size + 1, pages_for(cache.capacity) * tables]
        self._packed = torch.zeros(sum(sizes), dtype=torch.int32, device=cache.keys.device)
        span, cu_seqlens_q, cu_seqlens_k, gather_bounds, token_ids, pages = torch.split(self._packed, sizes)
        self.span, self.cu_seqlens_q, self.token_ids = span, cu_seqlens_q, token_ids
        # These have a row for each table. The pages are stored position by position, so the copy can stop at the last.
        self.cu_seqlens_k, self.gather_bounds = cu_seqlens_k.view(tables, 2), gather_bounds.view(tables, 2)
        self.pages = pages.view(-1, tables).T

    def load(self, chunk: TokenRun, size: int) -> None:
        """Queue the copy of a chunk that will be padded to `size` tokens."""
        token_ids, start, pages = chunk.token_ids, chunk.start, chunk.pages or self._cache.first_pages
        end = start + len(token_ids)
        count = pages_for(end)
        if end > self._cache.capacity or any(len(table) < count for table in pages):
            raise KogtuneError(f"the sequence's pages have no room for {end:,} tokens")
        oldest = [oldest_visible(start, window) for window in self._cache.layout.table_windows]
        parts = (
            [start, end, chunk.state],
            [0, size],
            [(0, start + size - first) for first in oldest],
            [(first, start + size) for first in oldest],
            token_ids,
            np.full(len(self.token_ids) - len(token_ids), chunk.next_token),
            np.transpose([table[:count] for table in pages]),
        )
        packed = torch.from_numpy(np.concatenate([np.ravel(part) for part in parts]).astype(np.int32))
        # CUDA has read pageable memory by the time that the call returns, so `packed` may be freed.
        self._packed[: len(packed)].copy_(packed, non_blocking=True)


class FlashMetadata(AttentionMetadata):
    """Attends through FlashAttention. torch's build of it takes no page table, so each layer's pages are gathered.

    Only positions that the chunk attends to are gathered, followed by zeros for the padding. So the result doesn't
    depend on what else the pool holds.
    """

    def __init__(self, rank: RankModel, inputs: ChunkInputs) -> None:
        self._rank, self._inputs = rank, inputs
        _, planes, _, width = rank.cache.keys.shape
        self._rows = rank.cache.capacity + len(inputs.token_ids)
        self._gathered = rank.cache.keys.new_empty(2 * planes * self._rows * width)

    def attend(self, qkv: Tensor, shape: Attention, layer: int) -> Tensor:
        rank, inputs, (lanes, tokens, _) = self._rank, self._inputs, qkv.shape
        cache, dims = rank.cache, rank.weights.sharding.lane
        (table, index), window = cache.layout.places[layer], cache.layout.windows[layer]
        place, sizes = (
            (cache, index, inputs.pages[table], inputs.span),
            (2, lanes * shape.kv_heads, self._rows, shape.head_dim),
        )
        queries = fused_ops.rope_and_cache(qkv, dims, shape, rank.qk_norm_weight(layer), rank.norm_eps, *place)
        fused_ops.gather_pages(
            *place, inputs.gather_bounds[table], gathered := self._gathered[: prod(sizes)].view(sizes)
        )
        keys, values = gathered.transpose(1, 2)
        lengths = inputs.cu_seqlens_q, inputs.cu_seqlens_k[table]
        if shape.head_dim > _WIDEST_FLASH_HEAD:  # a monokernel takes these only in global layers, which have no window
            return _attend_wide(queries, keys, values, lengths, shape.scale).reshape(1, tokens, -1)
        # This is what torch's `varlen_attn` calls, without its seconds of imports. It aligns the last query with the
        # last key.
        attended, log_totals, *_ = torch.ops.aten._flash_attention_forward(
            *(queries, keys, values, *lengths),
            max_q=tokens,
            max_k=len(keys),
            dropout_p=0.0,
            is_causal=not window,
            return_debug_mask=False,
            scale=shape.scale,
            window_size_left=window - 1,
            window_size_right=0,
        )
        if (sinks := rank.sinks(layer)) is not None:  # each takes its share of the softmax
            attended.mul_((log_totals.view(-1, tokens).T - sinks).sigmoid()[..., None])
        return torch.reshape(attended, (tokens, lanes, -1)).transpose(0, 1)


def _attend_wide(queries: Tensor, keys: Tensor, values: Tensor, lengths: tuple[Tensor, Tensor], scale: float) -> Tensor:
    """Attend with heads that are too wide for FlashAttention. torch's other kernel takes one KV head at a time."""
    groups = torch.unflatten(queries, 1, (keys.shape[1], -1))
    attended = [
        torch.ops.aten._efficient_attention_forward(
            groups[None, :, head],
            *(it[None, :, head, None].expand(-1, -1, groups.shape[2], -1) for it in (keys, values)),
            *(None, *lengths, len(queries), len(keys), 0.0, _CAUSAL_FROM_THE_END),
            scale=scale,
        )[0]
        for head in range(keys.shape[1])
    ]
    return torch.cat(attended, 2)


class _FusedRankModel(RankModel):
    def _rms_norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return fused_ops.rms_norm(x, weight, self.weights.sharding.whole.norm_offset, self.norm_eps)

    def _activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        return fused_ops.swiglu(gate_up, activation)
