"""Compares the hosts that report to a shared folder."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from kogtune.fleet.shared_folder import FleetPin, HostReport, SharedFolder

_SLOW = 0.95  # healthy cards of one kind differ by up to 3%


@dataclass(frozen=True)
class Slow:
    """A card that is slower than its twins, which are the other cards with its hardware key."""

    id: str  # of its host's report
    devices: str
    measure: str  # its bandwidth, or a model
    share: float  # of its twins' median


@dataclass(frozen=True)
class Overview:
    hosts: Sequence[HostReport]
    pins: Sequence[FleetPin]
    slow: Sequence[Slow]


class _Timing(NamedTuple):
    kind: Hashable  # timings are comparable if this is equal
    id: str
    devices: str
    measure: str
    speed: float


def overview(folder: SharedFolder) -> Overview:
    files = [seen.content for seen in folder.read()]
    hosts = [it for it in files if isinstance(it, HostReport)]
    pins = [it for it in files if isinstance(it, FleetPin) and it.tuning.pinned]
    return Overview(hosts, pins, list(_slow(timing for host in hosts for timing in _timings(host))))


def _timings(host: HostReport) -> Iterator[_Timing]:
    for card in host.cards:
        if card.read_gb_per_s:
            yield _Timing(card.hardware, host.id, card.address, "read bandwidth", card.read_gb_per_s)
    for served in host.models:
        if tuning := served.tuning:
            kind = tuning.key, frozenset(tuning.config.items()), tuning.context, tuning.layers
            yield _Timing(kind, host.id, served.devices, served.model, tuning.tokens_per_s)


def _slow(timings: Iterable[_Timing]) -> Iterator[Slow]:
    groups: dict[Hashable, dict[str, _Timing]] = defaultdict(dict)
    for timing in timings:
        groups[timing.kind][f"{timing.id} {timing.devices}"] = timing
    for group in groups.values():
        for card, timing in group.items():
            twins = [twin.speed for other, twin in group.items() if other != card]
            if twins and (share := timing.speed / median(twins)) < _SLOW:
                yield Slow(timing.id, timing.devices, timing.measure, share)
