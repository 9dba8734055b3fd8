"""One rank's KV pool and state pool, with the RoPE tables for a sequence's positions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from kogtune.engine.errors import KogtuneError
from kogtune.engine.model.spec import ModelSpec, Rope, YarnBand
from kogtune.kernels.paging import PAGE_SIZE, CacheLayout, pages_for
from kogtune.kernels.sharding import ShardingPlan
from kogtune.kernels.states import States

PREFILL_CHUNK = 1024  # the most tokens that are ever prefilled at once, which bounds the working space

Allocator = Callable[[tuple[int, ...], torch.dtype, torch.device], Tensor]
# A sequence's pages: for each table of the `CacheLayout`, the page that holds each run of PAGE_SIZE positions, counted
# from position 0. An entry before a table's sliding window may be NULL_PAGE. All tables have the same length.
PageTables = Sequence[Sequence[int]]


@dataclass(frozen=True)
class KVCache:
    """The pool is never cleared. An entry that a sequence hasn't written may hold anything, including NaN."""

    keys: Tensor  # [layers per table, planes, pool_pages * PAGE_SIZE, head_dim]
    values: Tensor
    cos: Tensor  # [capacity, angles], fp32
    sin: Tensor
    layout: CacheLayout
    states: States | None = None  # for a model with DeltaNet

    @classmethod
    def allocate(
        cls,
        spec: ModelSpec,
        sharding: ShardingPlan,
        capacity: int,
        dtype: torch.dtype,
        device: torch.device,
        empty: Allocator | None = None,
        pool_pages: int | None = None,
        state_slots: int = 1,
    ) -> Self:
        """Allocate a pool for sequences of up to `capacity` positions. Without `pool_pages`, it holds one.

        A backend that needs special memory for the keys and values passes its own `empty`.
        """
        dims, layout = spec.dims, CacheLayout(spec.dims.attention_windows)
        slots = (pool_pages or 1 + layout.tables * pages_for(capacity)) * PAGE_SIZE
        shape = layout.layers_per_table, sharding.local_lanes * sharding.lane.planes, slots, dims.head_dim
        keys, values = ((empty or _empty)(shape, dtype, device) for _ in "kv")
        frequencies, scale = _rope_columns(spec).to(device)
        angles, states = torch.arange(capacity, dtype=torch.float32, device=device)[:, None] * frequencies, None
        if net := sharding.lane.deltanet:
            dtypes = States(matrices=torch.float32, positions=torch.int32, updates=torch.float32, inputs=dtype)
            fields = zip(net.shapes(state_slots), dtypes, strict=True)
            states = States(*((empty or _empty)(*field, device) for field in fields))
        return cls(keys, values, angles.cos().mul_(scale), angles.sin_().mul_(scale), layout, states)

    @property
    def capacity(self) -> int:
        """Return the most positions that one sequence may have."""
        return len(self.cos)

    @cached_property
    def first_pages(self) -> PageTables:
        """Return the pages of a sequence that has the pool to itself."""
        return own_pages(self.layout, self.keys.shape[2] // PAGE_SIZE, self.capacity, self.capacity)

    def copy_page(self, source: int, target: int) -> None:
        for pool in (self.keys, self.values):
            pool.narrow(2, target * PAGE_SIZE, PAGE_SIZE).copy_(pool.narrow(2, source * PAGE_SIZE, PAGE_SIZE))

    def copy_state(self, source: int, target: int) -> None:
        for pool in self.states or ():
            pool[target].copy_(pool[source])


def own_pages(layout: CacheLayout, pool_pages: int, capacity: int, positions: int, sequence: int = 0) -> PageTables:
    """Return a sequence's pages, for a caller that has the pool to itself and gives each sequence `positions`.

    `capacity` is the most positions that all its sequences may have together. If the pool can't keep that many in
    every layer, a sliding layer's table cycles through the few pages that its window needs.
    """
    chunk = positions if layout.tables * pages_for(capacity) < pool_pages else PREFILL_CHUNK
    count = sum(layout.least_pages(positions, chunk))
    if (sequence + 1) * count >= pool_pages:
        raise KogtuneError(f"the KV pool has no room for {sequence + 1} sequences of {positions:,} tokens")
    return layout.deal(range(1 + sequence * count, pool_pages), positions, chunk)


def bytes_per_position(spec: ModelSpec, value_bytes: int) -> int:
    """Return the bytes of one position's keys, values and RoPE tables."""
    dims = spec.dims
    return 2 * len(dims.attention_layers) * dims.planes * dims.head_dim * value_bytes + 8 * dims.angles


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(shape, dtype=dtype, device=device)


def _rope_columns(spec: ModelSpec) -> Tensor:
    """Return the frequency and the factor of each column of the RoPE tables, as two rows."""
    columns = []
    for attention in spec.dims.attentions:
        rope = spec.global_rope if attention.prefix and spec.global_rope else spec.rope
        frequencies = _frequencies(rope, attention.rotary_dim)
        frequencies[int(rope.turning_share * len(frequencies)) :] = 0
        columns.append(torch.stack((frequencies, torch.full_like(frequencies, rope.attention_factor))))
    return torch.cat(columns, 1)


def _frequencies(rope: Rope, rotated: int) -> Tensor:
    """Return RoPE's frequencies in fp32, as in training. More precision would give other angles at long context."""
    frequencies: Tensor = 1.0 / rope.theta ** (torch.arange(0, rotated, 2, dtype=torch.float32) / rotated)
    if rope.band is None:
        return frequencies / rope.factor
    if isinstance(rope.band, YarnBand):
        kept = 1 - _yarn_ramp(rope.band, rope.theta, rotated)
    else:
        turns = rope.band.trained_context / (2 * math.pi / frequencies)
        kept = ((turns - rope.band.low) / (rope.band.high - rope.band.low)).clamp(0, 1)
    blended: Tensor = (1 - kept) * frequencies / rope.factor + kept * frequencies
    return blended


def _yarn_ramp(band: YarnBand, theta: float, rotated: int) -> Tensor:
    """Return how much YaRN interpolates each frequency, from 0 to 1. The ramp is linear in the frequency's index."""
    first, last = (
        rotated / 2 * math.log(band.trained_context / (2 * math.pi * turns), theta) for turns in (band.high, band.low)
    )
    if band.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, rotated - 1)
    return ((torch.arange(rotated // 2, dtype=torch.float32) - first) / (last - first or 1e-3)).clamp(0, 1)
