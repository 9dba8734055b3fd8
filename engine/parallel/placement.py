"""A model on its devices, before anything is loaded."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from kogtune.engine.model.spec import ModelSpec
from kogtune.kernels.sharding import ShardingPlan
from kogtune.probes.identity import Device


@dataclass(frozen=True)
class Rehearsal:
    """One GPU does the first shard's work, as if there were `gpus` of them. Its speed is a projection."""

    gpus: int
    link_us: float  # from a peer's write until the word can be read


@dataclass(frozen=True)
class Placement:
    spec: ModelSpec
    devices: tuple[Device, ...]  # one for each shard that runs; all are of one kind, and some may be the same
    max_context: int
    free_bytes: int  # for each shard
    rehearsal: Rehearsal | None = None

    @property
    def device(self) -> Device:
        """The first, which stands for their kind."""
        return self.devices[0]

    @property
    def addresses(self) -> list[str]:
        return [device.address for device in self.devices]

    @property
    def distinct_devices(self) -> list[Device]:
        return list(dict.fromkeys(self.devices))

    @property
    def crowding(self) -> int:
        """The most shards on one device."""
        return max(Counter(self.devices).values())

    @cached_property
    def sharding(self) -> ShardingPlan:
        if self.rehearsal:
            return ShardingPlan(self.spec.dims, self.rehearsal.gpus, rehearsed=True)
        return ShardingPlan(self.spec.dims, len(self.devices), crowded=self.crowding > 1)

    @property
    def lane_units(self) -> int:
        """The SMs, CUs or cores that each lane may have."""
        return self.device.hardware.units // (self.crowding * self.sharding.local_lanes)

    @property
    def lanes_key(self) -> str:
        """How the shards are spread. Configs carry over only where this is the same. It is empty for one shard."""
        if self.rehearsal:
            return f"a projection for {self.rehearsal.gpus} GPUs with links of {self.rehearsal.link_us:g} us"
        counts = sorted(Counter(self.devices).values(), reverse=True)
        if len(self.devices) == len(counts):
            return f"{len(counts)} GPUs" if len(counts) > 1 else ""
        return f"{'+'.join(map(str, counts))} shards on {len(counts)} device{'s' * (len(counts) > 1)}"
