"""What the link matrix says about spreading a model: on how many GPUs, on which, and with which kind of sum.

Its estimates are rough, and only choose what is worth timing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, permutations

from kogtune.engine.loader.target import Target
from kogtune.engine.model.spec import DTYPE_BYTES
from kogtune.engine.parallel.devices import device_counts
from kogtune.kernels.common.parameters import may_relay
from kogtune.kernels.sharding import ShardingPlan
from kogtune.probes.identity import Device
from kogtune.probes.results import Bandwidth, Figure, Links, Measurements, Skipped
from kogtune.tuner.prediction import PHASES_PER_LAYER, exchange_costs_us

_WORD_BYTES = 4
_HOPELESS_RATIO = 1.5  # each placement that is kept costs a whole search


@dataclass(frozen=True)
class Reach:
    """The worst of some links."""

    latency_us: float  # one way
    gb_per_s: float

    def sum_costs_us(self, sharding: ShardingPlan) -> dict[str, float]:
        """Of one blocking sum, by the `collective` that makes it."""
        sent_us = (
            (sharding.ranks - 1) * sharding.local_lanes * sharding.whole.hidden * _WORD_BYTES / self.gb_per_s / 1e3
        )
        relayed = {"two-shot": 2 * (self.latency_us + sent_us / sharding.ranks)} if may_relay(sharding) else {}
        return {"one-shot": self.latency_us + sent_us} | relayed


class LinkMatrix:
    """By UUID, since a device's index changes with CUDA_VISIBLE_DEVICES."""

    def __init__(self, links: Links | Skipped) -> None:
        self._reaches: dict[tuple[str, str], Reach] = {}
        if isinstance(links, Links) and not isinstance(links.peers, Skipped):
            uuids = {port.address: port.uuid for port in links.gpus}
            for link in links.peers:
                trip, rate = link.flag_round_trip_us, link.kernel_write_gb_per_s
                if isinstance(trip, Figure) and isinstance(rate, Figure):
                    self._reaches[uuids[link.source], uuids[link.target]] = Reach(trip.median / 2, rate.median)

    def among(self, devices: Sequence[Device]) -> Reach | None:
        """None if there is no link between them, or one that no kernel was seen to cross."""
        pairs = list(permutations({device.uuid for device in devices}, 2))
        if not pairs or not all(pair in self._reaches for pair in pairs):
            return None
        reaches = [self._reaches[one, other] for one, other in pairs]
        return Reach(max(reach.latency_us for reach in reaches), min(reach.gb_per_s for reach in reaches))


def promising_placements(target: Target, probes: Measurements, matrix: LinkMatrix) -> list[Target]:
    """For each count of the pool's GPUs that holds the model, the best linked, unless another count is far ahead."""
    dims, placed = target.placement.spec.dims, list[Target]()
    for count in device_counts(dims, target.pool):
        groups = _by_links(target.pool, ShardingPlan(dims, count), matrix)
        placed += islice(filter(None, map(target.moved_to, groups)), 1)
    if not placed or not isinstance(probes.bandwidth, Bandwidth):
        return placed or [target]
    estimates = [_token_us(moved, probes, probes.bandwidth, matrix) for moved in placed]
    return [moved for moved, us in zip(placed, estimates, strict=True) if us <= _HOPELESS_RATIO * min(estimates)]


def _token_us(target: Target, probes: Measurements, bandwidth: Bandwidth, matrix: LinkMatrix) -> float:
    """More GPUs divide the stream, but not each layer's chain of exchanges, and they add the sums."""
    spec, sharding = target.placement.spec, target.placement.sharding
    stream_us = spec.dims.streamed_parameters * DTYPE_BYTES[spec.dtype] / bandwidth.read_gb_per_s / 1e3
    exchange_us = min(exchange_costs_us(probes, target.backend.name, copies=1).values(), default=0.0)
    sums_us = _blocking_sums(sharding) * _sum_cost_us(target.placement.devices, sharding, matrix)
    return max(stream_us / sharding.ranks, PHASES_PER_LAYER * spec.dims.layers * exchange_us) + sums_us


def _by_links(pool: Sequence[Device], sharding: ShardingPlan, matrix: LinkMatrix) -> list[list[Device]]:
    """The best first. A group grows from each GPU in turn, as a host of partitions has too many subsets to try."""

    def cost(group: list[Device]) -> float:
        return _sum_cost_us(group, sharding, matrix)

    def grown(first: int) -> list[Device]:
        group, turned = [pool[first]], [*pool[first:], *pool[:first]]  # so that equal links give different groups
        while len(group) < sharding.ranks:
            group = min(([*group, added] for added in turned if added not in group), key=cost)
        return group

    groups = map(grown, range(len(pool)))
    return [sorted(group, key=pool.index) for group in sorted(groups, key=cost) if cost(group) < float("inf")]


def _sum_cost_us(devices: Sequence[Device], sharding: ShardingPlan, matrix: LinkMatrix) -> float:
    if reach := matrix.among(devices):
        return min(reach.sum_costs_us(sharding).values())
    return 0.0 if len(devices) == 1 else float("inf")


def _blocking_sums(sharding: ShardingPlan) -> int:
    """In each step, with the embedding's and the election's."""
    dims, delay = sharding.whole, sharding.whole.delay
    return 2 + (2 * dims.layers if delay is None else 2 * delay.layers * delay.early + dims.merges_lanes)
