"""`Placement`: which devices a model runs on, decided before anything is loaded."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property

from kogtune.engine.kvcache.cache import PREFILL_CHUNK
from kogtune.engine.model.spec import DTYPE_BYTES, DType, ModelSpec
from kogtune.kernels.paging import PAGE_SIZE, CacheLayout, pages_for
from kogtune.kernels.sharding import ShardingPlan
from kogtune.probes.identity import Device

_LEAST_SNAPSHOTS = 3  # one conversation's forks
_SLOTS_PER_CONVERSATION = 4  # those, and its state


@dataclass(frozen=True)
class Rehearsal:
    """Simulates a run on `gpus` GPUs by doing rank 0's work on one GPU. The speed that it measures is a projection."""

    gpus: int
    link_us: float  # the simulated link latency, from a peer's write until the word can be read


@dataclass(frozen=True)
class Placement:
    """A model, the device of each tensor-parallel rank, and the context length to allocate for."""

    spec: ModelSpec
    devices: tuple[Device, ...]  # one per running rank; all have the same hardware, and a device may repeat
    max_context: int
    free_bytes: int  # the memory available to each rank
    rehearsal: Rehearsal | None = None
    max_batch: int = 1  # the most sequences that are decoded together
    max_pool_pages: int | None = None  # what the memory allows, if it has been counted
    max_state_slots: int | None = None  # the same for the state pool
    has_drafts: bool = False
    draft_spec: ModelSpec | None = None  # a draft model, which runs on the first device
    shared_pool_pages: int | None = None  # in a draft model's own placement: the size of the model's pool

    @property
    def has_several_rows(self) -> bool:
        """Return whether a step may have more than one token."""
        return self.max_batch > 1 or self.has_drafts

    @property
    def draft(self) -> "Placement | None":
        """Return the draft model's placement. Its KV pool has a page for each of the model's."""
        if self.draft_spec is None:
            return None
        own = Placement(self.draft_spec, self.devices[:1], self.max_context, self.free_bytes, max_batch=self.max_batch)
        return replace(own, shared_pool_pages=self.pool_pages)

    @cached_property
    def cache_layout(self) -> CacheLayout:
        return CacheLayout(self.spec.dims.attention_windows)

    @property
    def pool_pages(self) -> int:
        """Return the number of pages in the KV pool, including the null page.

        The pool holds `max_batch` whole contexts if the memory allows. It always holds one, less the pages that have
        left a sliding window. Each has a spare page per table, for copy-on-write.
        """
        wanted = 1 + self.max_batch * self.cache_layout.tables * (pages_for(self.max_context) + 1)
        return self.shared_pool_pages or max(self._least_pool_pages(1), min(wanted, self.max_pool_pages or wanted))

    @property
    def with_room_for_a_batch(self) -> "Placement":
        """Return the placement with the smallest KV pool in which `max_batch` sequences can all fill the context."""
        return replace(self, max_pool_pages=self._least_pool_pages(self.max_batch))

    @property
    def state_slots(self) -> int:
        """Return the size of the state pool: a slot for each row, and more for snapshots as the memory allows."""
        if self.spec.dims.deltanet is None:
            return 0
        wanted = _SLOTS_PER_CONVERSATION * (self.max_batch + 1)
        return max(self.max_batch + _LEAST_SNAPSHOTS, min(wanted, self.max_state_slots or wanted))

    @property
    def with_smallest_pools(self) -> "Placement":
        return replace(self, max_pool_pages=1, max_state_slots=1)

    def page_bytes(self, dtype: DType) -> int:
        """Return the bytes of one page's keys and values, on all ranks together."""
        dims, planes = self.spec.dims, self.sharding.lanes * self.sharding.lane.planes
        return 2 * self.cache_layout.layers_per_table * planes * PAGE_SIZE * dims.head_dim * DTYPE_BYTES[dtype]

    def slot_bytes(self, dtype: DType) -> int:
        """Return the bytes of one sequence's state, on all ranks together."""
        net = self.spec.dims.deltanet
        return net.slot_bytes(DTYPE_BYTES[dtype]) if net else 0

    def cache_bytes(self, dtype: DType) -> int:
        """Return the bytes of the KV pool and the state pool on all ranks together, and of one set of RoPE tables."""
        pools = self.pool_pages * self.page_bytes(dtype) + self.state_slots * self.slot_bytes(dtype)
        return pools + 8 * self.max_context * self.spec.dims.angles

    @property
    def prefill_chunk(self) -> int:
        """Return the most tokens that are prefilled at once. Running requests wait for a chunk, so a batch halves it.

        It is fixed for an engine, because the chunks' edges change the last bits of the cache.
        """
        return PREFILL_CHUNK if self.max_batch == 1 else PREFILL_CHUNK // 2

    @property
    def device(self) -> Device:
        """Return rank 0's device. Its hardware is that of every rank."""
        return self.devices[0]

    @property
    def addresses(self) -> list[str]:
        return [device.address for device in self.devices]

    @property
    def distinct_devices(self) -> list[Device]:
        return list(dict.fromkeys(self.devices))

    @property
    def crowding(self) -> int:
        """Return the largest number of ranks on any one device."""
        return max(Counter(self.devices).values())

    @cached_property
    def sharding(self) -> ShardingPlan:
        if self.rehearsal:
            return ShardingPlan(self.spec.dims, self.rehearsal.gpus, rehearsed=True)
        return ShardingPlan(self.spec.dims, len(self.devices), crowded=self.crowding > 1)

    @property
    def lane_units(self) -> int:
        """Return how many SMs (or CUs, or CPU cores) each lane may use."""
        return self.device.hardware.units // (self.crowding * self.sharding.local_lanes)

    @property
    def lanes_key(self) -> str:
        """Return the part of a tuning's key that says how the ranks are spread over devices. It is empty for one rank.

        A config is reused only where this text is the same. Stores hold it, so its wording is frozen: a "shard" here
        is a rank.
        """
        if self.rehearsal:
            return f"a projection for {self.rehearsal.gpus} GPUs with links of {self.rehearsal.link_us:g} us"
        counts = sorted(Counter(self.devices).values(), reverse=True)
        if len(self.devices) == len(counts):
            return f"{len(counts)} GPUs" if len(counts) > 1 else ""
        return f"{'+'.join(map(str, counts))} shards on {len(counts)} device{'s' * (len(counts) > 1)}"

    def _least_pool_pages(self, sequences: int) -> int:
        layout = self.cache_layout
        return 1 + sequences * (sum(layout.least_pages(self.max_context, PREFILL_CHUNK)) + layout.tables)
