"""Runs the whole model in plain torch: as every backend's prefill, the torch backend's decode, and the reference.

This module has the layer loop and the sums between lanes. A `PerRank` list has one tensor on each rank's device.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.cuda import comm
from torch.nn.attention import SDPBackend, sdpa_kernel

from kogtune.engine.kvcache.cache import Allocator, KVCache, PageTables
from kogtune.engine.model.spec import ModelSpec
from kogtune.engine.model.weights import Weights
from kogtune.engine.parallel.placement import PREFILL_CHUNK
from kogtune.engine.reference.attention import SdpaMetadata
from kogtune.engine.reference.linear import scratch_bytes
from kogtune.engine.reference.rank import AttentionMetadata, RankModel, scaled
from kogtune.engine.reference.routing import Routing
from kogtune.kernels.sharding import ShardingPlan

# cuDNN's kernel is left out, because it builds a plan for every new length.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_LOGITS_ROWS = 32

PerRank = list[Tensor]


@dataclass(frozen=True)
class Transformer:
    """The model across all of its ranks."""

    ranks: tuple[RankModel, ...]
    residual_dtype: torch.dtype = torch.float32
    prefill_chunk: int = PREFILL_CHUNK

    @classmethod
    def with_cache(
        cls,
        spec: ModelSpec,
        weights: Sequence[Weights],
        capacity: int,
        dtype: torch.dtype,
        residual_dtype: torch.dtype = torch.float32,
        empty: Allocator | None = None,
        pool_pages: int | None = None,
        prefill_chunk: int = PREFILL_CHUNK,
    ) -> Self:
        """Build the model with a new KV pool on each rank. `dtype` is that of the pool and the matmuls.

        A sequence has at most `capacity` positions. Without `pool_pages`, the pool holds one such sequence.
        """
        ranks = []
        for part in weights:
            cache = KVCache.allocate(spec, part.sharding, capacity, dtype, part.embedding.device, empty, pool_pages)
            ranks.append(RankModel(part, cache, spec.norm_eps))
        return cls(tuple(ranks), residual_dtype, prefill_chunk)

    @property
    def sharding(self) -> ShardingPlan:
        return self.ranks[0].weights.sharding

    def prefill(
        self, token_ids: Sequence[int], start: int = 0, pages: PageTables | None = None, choices: Tensor | None = None
    ) -> None:
        """Write the tokens' keys and values, and fill their positions of `choices` as `Backend.logits` does."""
        self.prefill_routed(token_ids, start, pages, None if choices is None else Routing(choices))

    def prefill_routed(
        self, token_ids: Sequence[int], start: int, pages: PageTables | None, routing: Routing | None
    ) -> None:
        """Like `prefill`. With a `routing`, the last FFN runs too, so that every sparse layer has its choices."""
        for position, chunk in chunks(token_ids, start, self.prefill_chunk):
            span = routing and routing.span(position, len(chunk))
            self.run(chunk, self._metadata(position, len(chunk), pages), cache_only=not routing, routing=span)

    def prefill_logits(self, token_ids: Sequence[int], start: int, pages: PageTables) -> Iterator[Tensor]:
        """Like `prefill`, but also yield the tokens' logits. They come a few rows at a time, as they are large."""
        for position, chunk in chunks(token_ids, start, self.prefill_chunk):
            states = self.forward(chunk, position, pages)
            for first in range(0, len(chunk), _LOGITS_ROWS):
                yield self.logits([x[:, first : first + _LOGITS_ROWS] for x in states])

    def forward(
        self, token_ids: Sequence[int], start: int, pages: PageTables | None = None, routing: Routing | None = None
    ) -> PerRank:
        """Run the tokens from position `start`, and return their final hidden states.

        Their keys and values go to `pages`, which by default are the first ones of the pool.
        """
        span = routing and routing.span(start, len(token_ids))
        return self.run(token_ids, self._metadata(start, len(token_ids), pages), routing=span)

    def copy_page(self, source: int, target: int) -> None:
        for rank in self.ranks:
            rank.cache.copy_page(source, target)

    @torch.no_grad()
    def run(
        self,
        token_ids: Sequence[int] | Tensor,
        metadata: Sequence[AttentionMetadata],
        cache_only: bool = False,
        routing: Routing | None = None,
    ) -> PerRank:
        """Run the layers. `cache_only` leaves out the last FFN, on which no key or value depends.

        `routing` has only these tokens' positions.
        """
        dims = self.sharding.whole
        embedded = self._all_reduce([rank.embed(token_ids) for rank in self.ranks])
        embedded = [scaled(x.to(self.residual_dtype), dims.multipliers.embedding) for x in embedded]
        states = [x.expand(self.sharding.local_lanes, -1, -1) for x in embedded]
        modules = [(layer, it.phases) for layer in range(dims.layers) for it in dims.layer.modules_of(layer)]
        in_flight: dict[int, PerRank] = {}
        with sdpa_kernel(_ATTENTION_KERNELS):
            for module, (layer, phases) in enumerate(modules[:-1] if cache_only else modules):
                each_rank = zip(self.ranks, states, metadata, strict=True)
                outputs = [rank.run_module(phases, x, layer, positions, routing) for rank, x, positions in each_rank]
                states = _add(states, self._update(outputs, module, in_flight))
        return states

    def logits(self, states: PerRank) -> Tensor:
        """Return `[tokens, vocab]` logits in fp32, on the first rank's device."""
        if (dims := self.sharding.whole).head.prescaled:
            states = [rank.normalise(x) / self.sharding.lanes for rank, x in zip(self.ranks, states, strict=True)]
        if dims.merges_lanes:
            states = self._sum_lanes(states)
        return join_logits([rank.logits(x) for rank, x in zip(self.ranks, states, strict=True)], dims.vocab)

    def _metadata(self, start: int, tokens: int, pages: PageTables | None) -> list[SdpaMetadata]:
        pages = pages or self.ranks[0].cache.first_pages
        return [SdpaMetadata(rank, start, tokens, pages, self.residual_dtype) for rank in self.ranks]

    def _update(self, outputs: PerRank, module: int, in_flight: dict[int, PerRank]) -> PerRank:
        """Return what each lane adds to its residual after a module.

        `module` counts mixers and FFNs from the start of the model. `in_flight` holds Laneformer's delayed sums, keyed
        by the module that will receive them.
        """
        if (delay := self.sharding.whole.delay) is None:
            return self._all_reduce(outputs)
        outputs, lag = [output.to(self.residual_dtype) for output in outputs], 2 * delay.layers
        sends = (delay.ffn if module % 2 else delay.attention) and module + lag < 2 * self.sharding.whole.layers
        sums_at_once = delay.early and module < lag
        totals = self._sum_lanes(outputs) if sends or sums_at_once else []
        if sends:
            in_flight[module + lag] = [total - own for total, own in zip(totals, outputs, strict=True)]
        if sums_at_once:
            return totals
        if module in in_flight:
            return _add(outputs, in_flight.pop(module))
        return [output * delay.lanes**0.5 for output in outputs]

    def _sum_lanes(self, states: PerRank) -> PerRank:
        return self._all_reduce([x.sum(0, keepdim=True) for x in states])

    def _all_reduce(self, parts: PerRank) -> PerRank:
        if self.sharding.ranks == 1:
            return parts
        parts = [part.to(self.residual_dtype).contiguous() for part in parts]
        if self.sharding.rehearsed:
            return [parts[0] * self.sharding.ranks]
        if not parts[0].is_cuda:
            return [sum(parts[1:], parts[0])] * len(parts)
        # Between different GPUs, these use NCCL or RCCL.
        total = comm.reduce_add(parts, parts[0].device)  # type: ignore[no-untyped-call]
        return list(comm.broadcast(total, [part.device for part in parts]))  # type: ignore[no-untyped-call]


def chunks(token_ids: Sequence[int], start: int, size: int) -> Iterator[tuple[int, Sequence[int]]]:
    """Yield the first position and the tokens of each prefill chunk."""
    return ((start + at, token_ids[at : at + size]) for at in range(0, len(token_ids), size))


def join_logits(parts: PerRank, vocab: int) -> Tensor:
    """Concatenate the ranks' logits and drop the padding. A rehearsal has only the first rank's."""
    joined = parts[0] if len(parts) == 1 else torch.cat([part.to(parts[0].device) for part in parts], 1)
    return joined[:, :vocab]


def working_bytes(sharding: ShardingPlan, context: int) -> int:
    """Return an upper estimate of what a rank allocates for one prefill chunk.

    That is the activations, a slab of dequantised weights, the attention mask, and one layer's keys and values gathered
    from their pages. The first two count twice, because CUDA graphs keep their own.
    """
    dims, in_flight = sharding.lane, sharding.whole.delay.layers if sharding.whole.delay else 0
    lanes = sharding.local_lanes
    widths = sum(it.phases[0].writes.width for it in dims.layer.modules)  # a module's first output is its widest
    lane_bytes = 2 * 16 * (widths + (1 + in_flight) * dims.hidden)
    if experts := dims.experts:  # one expert may get every token, and each choice has two 16-bit copies of its vectors
        lane_bytes += 2 * (16 + 4 * experts.top_k) * (experts.ffn + dims.hidden)
    gathered_bytes = 2 * 4 * dims.kv_heads * dims.head_dim * context  # in fp32 at most
    chunk_bytes = min(PREFILL_CHUNK, context) * (lanes * lane_bytes + 16 * context)
    return chunk_bytes + lanes * gathered_bytes + 2 * scratch_bytes(dims, lanes)


def _add(left: PerRank, right: PerRank) -> PerRank:
    return [one + other for one, other in zip(left, right, strict=True)]
