"""Uses the probed links to choose how many GPUs to tune a model on, which ones, and with which all-reduce.

The estimates are rough. They only decide what is worth timing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice, permutations

from kogtune.engine.loader.target import Target
from kogtune.engine.model.spec import DTYPE_BYTES
from kogtune.engine.parallel.devices import device_counts
from kogtune.kernels.common.parameters import allows_two_shot
from kogtune.kernels.sharding import ShardingPlan
from kogtune.probes.identity import Device
from kogtune.probes.results import Bandwidth, Figure, Links, Measurements, Skipped
from kogtune.tuner.prediction import exchange_costs_us, layer_phases

_WORD_BYTES = 4
_PRUNE_RATIO = 1.5  # kept low, because each placement that is kept costs a whole search


@dataclass(frozen=True)
class LinkCost:
    """The latency and bandwidth of one link, or the worst of each over several links."""

    latency_us: float  # one way
    gb_per_s: float

    def all_reduce_costs_us(self, sharding: ShardingPlan) -> dict[str, float]:
        """Estimate the time of one blocking all-reduce for each legal value of `collective`."""
        sent_us = (
            (sharding.ranks - 1) * sharding.local_lanes * sharding.whole.hidden * _WORD_BYTES / self.gb_per_s / 1e3
        )
        relayed = {"two-shot": 2 * (self.latency_us + sent_us / sharding.ranks)} if allows_two_shot(sharding) else {}
        return {"one-shot": self.latency_us + sent_us} | relayed


class LinkMatrix:
    """The probed cost of each link between two GPUs. It is keyed by UUID, as CUDA_VISIBLE_DEVICES changes indices."""

    def __init__(self, links: Links | Skipped) -> None:
        self._costs: dict[tuple[str, str], LinkCost] = {}
        if isinstance(links, Links) and not isinstance(links.peers, Skipped):
            uuids = {port.address: port.uuid for port in links.gpus}
            for link in links.peers:
                trip, rate = link.flag_round_trip_us, link.kernel_write_gb_per_s
                if isinstance(trip, Figure) and isinstance(rate, Figure):
                    self._costs[uuids[link.source], uuids[link.target]] = LinkCost(trip.median / 2, rate.median)

    def worst_link(self, devices: Sequence[Device]) -> LinkCost | None:
        """Return the worst latency and bandwidth between `devices`, or None if they are one GPU or a link is unprobed.

        A link counts as probed only if a kernel was seen to write across it.
        """
        pairs = list(permutations({device.uuid for device in devices}, 2))
        if not pairs or not all(pair in self._costs for pair in pairs):
            return None
        costs = [self._costs[one, other] for one, other in pairs]
        return LinkCost(max(cost.latency_us for cost in costs), min(cost.gb_per_s for cost in costs))


def promising_placements(target: Target, probes: Measurements, matrix: LinkMatrix) -> list[Target]:
    """Return the best-linked group for each number of GPUs that holds the model, less those estimated far slower."""
    dims, placed = target.placement.spec.dims, list[Target]()
    for count in device_counts(dims, target.pool):
        groups = _groups_by_link_cost(target.pool, ShardingPlan(dims, count), matrix)
        placed += islice(filter(None, map(target.moved_to, groups)), 1)
    if not placed or not isinstance(probes.bandwidth, Bandwidth):
        return placed or [target]
    estimates = [_token_us(moved, probes, probes.bandwidth, matrix) for moved in placed]
    return [moved for moved, us in zip(placed, estimates, strict=True) if us <= _PRUNE_RATIO * min(estimates)]


def _token_us(target: Target, probes: Measurements, bandwidth: Bandwidth, matrix: LinkMatrix) -> float:
    """Estimate a token's time. More GPUs split the weight reads, but not the exchanges, and they add collectives."""
    spec, sharding = target.placement.spec, target.placement.sharding
    rank_bytes = sharding.local_lanes * sharding.lane.streamed_bytes(DTYPE_BYTES[spec.dtype])
    stream_us = rank_bytes / bandwidth.read_gb_per_s / 1e3
    exchange_us = min(exchange_costs_us(probes, target.backend.name, copies=1).values(), default=0.0)
    collectives_us = _blocking_collectives(sharding) * _all_reduce_us(target.placement.devices, sharding, matrix)
    return max(stream_us, layer_phases(spec.dims) * exchange_us) + collectives_us


def _groups_by_link_cost(pool: Sequence[Device], sharding: ShardingPlan, matrix: LinkMatrix) -> list[list[Device]]:
    """Return groups of `sharding.ranks` linked GPUs, cheapest all-reduce first.

    One group is grown greedily from each GPU, because a host of partitioned GPUs has too many subsets to try.
    """

    def cost(group: list[Device]) -> float:
        return _all_reduce_us(group, sharding, matrix)

    def grown(first: int) -> list[Device]:
        group, rotated = [pool[first]], [*pool[first:], *pool[:first]]  # so that equal links give different groups
        while len(group) < sharding.ranks:
            group = min(([*group, added] for added in rotated if added not in group), key=cost)
        return group

    groups = map(grown, range(len(pool)))
    return [sorted(group, key=pool.index) for group in sorted(groups, key=cost) if cost(group) < float("inf")]


def _all_reduce_us(devices: Sequence[Device], sharding: ShardingPlan, matrix: LinkMatrix) -> float:
    if link := matrix.worst_link(devices):
        return min(link.all_reduce_costs_us(sharding).values())
    return 0.0 if len(devices) == 1 else float("inf")


def _blocking_collectives(sharding: ShardingPlan) -> int:
    """Count the blocking collectives in one step, including those of the embedding and the argmax."""
    dims, delay = sharding.whole, sharding.whole.delay
    return 2 + (2 * dims.layers if delay is None else 2 * delay.layers * delay.early + dims.merges_lanes)
