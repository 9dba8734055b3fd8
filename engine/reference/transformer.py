"""Runs the whole model in plain torch: as every backend's prefill, the torch backend's decode, and the reference.

This module has the layer loop and the sums between lanes. A `PerRank` list has one tensor on each rank's device.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Self

import torch
from torch import Tensor
from torch.cuda import comm
from torch.nn.attention import SDPBackend, sdpa_kernel

from kogtune.engine.kvcache.cache import PREFILL_CHUNK, Allocator, KVCache
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.model.spec import ModelSpec
from kogtune.engine.model.weights import Weights
from kogtune.engine.parallel.placement import Placement
from kogtune.engine.reference.attention import SdpaMetadata
from kogtune.engine.reference.deltanet import settle
from kogtune.engine.reference.linear import scratch_bytes
from kogtune.engine.reference.rank import AttentionMetadata, RankModel, scaled
from kogtune.engine.reference.routing import Routing
from kogtune.kernels.sharding import ShardingPlan

# cuDNN's kernel is left out, because it builds a plan for every new length.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_LOGITS_ROWS = 32

PerRank = list[Tensor]
Ids = Sequence[int] | Tensor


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
    ) -> Self:
        """Build the model with pools for one sequence of `capacity` positions. `dtype` is theirs and the matmuls'."""
        caches = (KVCache.allocate(spec, it.sharding, capacity, dtype, it.embedding.device) for it in weights)
        return cls(tuple(map(RankModel, weights, caches, repeat(spec.norm_eps))), residual_dtype)

    @classmethod
    def placed(
        cls, placement: Placement, weights: Sequence[Weights], dtype: torch.dtype, empty: Allocator | None = None
    ) -> Self:
        """Build the model with the pools and the prefill chunk of a placement."""
        spec, capacity, pools = placement.spec, placement.max_context, (placement.pool_pages, placement.state_slots)
        caches = (
            KVCache.allocate(spec, it.sharding, capacity, dtype, it.embedding.device, empty, *pools) for it in weights
        )
        return cls(tuple(map(RankModel, weights, caches, repeat(spec.norm_eps))), prefill_chunk=placement.prefill_chunk)

    @property
    def sharding(self) -> ShardingPlan:
        return self.ranks[0].weights.sharding

    def prefill(self, run: TokenRun, routing: Routing | None = None) -> None:
        """Write what the tokens leave in the cache, and record or force their positions of a `routing`."""
        for chunk in run.chunks(self.prefill_chunk):
            span = routing and routing.span(chunk.start, len(chunk.token_ids))
            self.fill_cache(chunk.token_ids, chunk.next_ids, self._metadata(chunk), span)

    def prefill_logits(self, run: TokenRun) -> Iterator[Tensor]:
        """Like `prefill`, but also yield the tokens' logits. They come a few rows at a time, as they are large."""
        for chunk in run.chunks(self.prefill_chunk):
            states = self.forward(chunk)
            if self.sharding.whole.mtp:
                self.guess(states, chunk)
            for first in range(0, len(chunk.token_ids), _LOGITS_ROWS):
                yield self.logits([x[:, first : first + _LOGITS_ROWS] for x in states])

    @torch.no_grad()
    def forward(self, run: TokenRun, routing: Routing | None = None) -> PerRank:
        """Run the model's layers on the tokens, and return their final hidden states."""
        layers, span = range(self.sharding.whole.model_layers), routing and routing.span(run.start, len(run.token_ids))
        return self._run_layers(self._embed(run.token_ids), layers, self._metadata(run), span)

    @torch.no_grad()
    def guess(self, states: PerRank, run: TokenRun, head: str = "head") -> PerRank:
        """Run the MTP head at the run's positions, and return the hidden states from which "mtp_head" guesses.

        `states` came from `forward`, or with `head="mtp_head"` from this method at the positions before.
        """
        layers = [self.sharding.whole.model_layers]
        return self._run_layers(self._mtp_input(states, run.next_ids, head), layers, self._metadata(run))

    @torch.no_grad()
    def fill_cache(
        self, token_ids: Ids, next_ids: Ids, metadata: Sequence[AttentionMetadata], routing: Routing | None = None
    ) -> None:
        """Run one chunk. The last FFN is left out if nothing depends on it. `routing` has only these positions."""
        dims = self.sharding.whole
        needs_all = dims.mtp or routing is not None
        states = self._run_layers(self._embed(token_ids), range(dims.model_layers), metadata, routing, needs_all)
        if dims.mtp:
            self._run_layers(self._mtp_input(states, next_ids, "head"), [dims.model_layers], metadata, None, False)

    def settle(self, run: TokenRun) -> None:
        """Bring a state that a monokernel may have written up to the run's start."""
        for rank in self.ranks:
            if run.start and run.token_ids and (net := self.sharding.lane.deltanet) and rank.cache.states:
                settle(net, rank.cache.states, run.state, run.start)

    def copy_page(self, source: int, target: int) -> None:
        for rank in self.ranks:
            rank.cache.copy_page(source, target)

    def copy_state(self, source: int, target: int) -> None:
        for rank in self.ranks:
            rank.cache.copy_state(source, target)

    def logits(self, states: PerRank, head: str = "head") -> Tensor:
        """Return `[tokens, vocab]` logits in fp32, on the first rank's device."""
        if (dims := self.sharding.whole).head.prescaled:
            states = [rank.normalise(x) / self.sharding.lanes for rank, x in zip(self.ranks, states, strict=True)]
        if dims.merges_lanes:
            states = self._sum_lanes(states)
        return join_logits([rank.logits(x, head) for rank, x in zip(self.ranks, states, strict=True)], dims.vocab)

    def _embed(self, token_ids: Ids) -> PerRank:
        embedded = self._all_reduce([rank.embed(token_ids) for rank in self.ranks])
        embedded = [scaled(x.to(self.residual_dtype), self.sharding.whole.multipliers.embedding) for x in embedded]
        return [x.expand(self.sharding.local_lanes, -1, -1) for x in embedded]

    def _mtp_input(self, states: PerRank, next_ids: Ids, head: str) -> PerRank:
        each_rank = zip(self.ranks, self._embed(next_ids), states, strict=True)
        return [rank.mtp_input(embedded, x, head) for rank, embedded, x in each_rank]

    def _run_layers(
        self,
        states: PerRank,
        layers: Sequence[int],
        metadata: Sequence[AttentionMetadata],
        routing: Routing | None = None,
        with_last_ffn: bool = True,
    ) -> PerRank:
        described = self.sharding.whole.layer
        modules = [(layer, it.phases) for layer in layers for it in described.modules_of(layer)]
        in_flight: dict[int, PerRank] = {}
        with sdpa_kernel(_ATTENTION_KERNELS):
            for module, (layer, phases) in enumerate(modules if with_last_ffn else modules[:-1]):
                each_rank = zip(self.ranks, states, metadata, strict=True)
                outputs = [rank.run_module(phases, x, layer, positions, routing) for rank, x, positions in each_rank]
                updates = zip(self.ranks, states, self._update(outputs, module, in_flight), strict=True)
                states = [rank.add_output(phases, x, update, layer) for rank, x, update in updates]
        return states

    def _metadata(self, run: TokenRun) -> list[SdpaMetadata]:
        return [SdpaMetadata(rank, run, self.residual_dtype) for rank in self.ranks]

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
    gathered_bytes = 2 * 4 * dims.planes * dims.head_dim * context  # in fp32 at most
    chunk_bytes = min(PREFILL_CHUNK, context) * (lanes * lane_bytes + 16 * context)
    return chunk_bytes + lanes * gathered_bytes + 2 * scratch_bytes(dims, lanes)


def _add(left: PerRank, right: PerRank) -> PerRank:
    return [one + other for one, other in zip(left, right, strict=True)]
