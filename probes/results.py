"""What the probes found. A probe that doesn't apply, or fails, leaves a reason in place of its figures."""

from dataclasses import asdict, dataclass
from typing import Any, Self

from kogtune.probes.identity import Device
from kogtune.probes.readings import Conditions


@dataclass(frozen=True)
class Skipped:
    reason: str


@dataclass(frozen=True)
class Bandwidth:
    """Read bandwidth against `varied`: "in_flight_kib" for each SM, or a CPU's "threads"."""

    read_gb_per_s: float  # the ceiling: the best of the curve, and of plain loads on a GPU
    varied: str
    curve: tuple[tuple[int, float], ...]  # setting, GB/s

    def reaches(self, fraction: float) -> int:
        """The least setting that gets this fraction of the curve's best."""
        best = max(rate for _, rate in self.curve)
        return min(setting for setting, rate in self.curve if rate >= fraction * best)


@dataclass(frozen=True)
class SyncCost:
    protocol: str  # a GPU's "tagged" or "counter", or a CPU's "fork-join"
    participants: int
    words: int
    latency_us: float


@dataclass(frozen=True)
class LaunchCost:
    round_trip_us: float  # launch, run and synchronise
    in_graph_us: float  # from one kernel to the next in a CUDA graph


@dataclass(frozen=True)
class Measurements:
    bandwidth: Bandwidth | Skipped
    sync: tuple[SyncCost, ...] | Skipped
    launch: LaunchCost | Skipped
    locality: Skipped
    conditions: Conditions

    def to_json(self, device: Device) -> dict[str, Any]:
        return asdict(device) | asdict(self)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        bandwidth, sync, launch = stored["bandwidth"], stored["sync"], stored["launch"]
        return cls(
            bandwidth=_skipped(bandwidth) or Bandwidth(**bandwidth | {"curve": tuple(map(tuple, bandwidth["curve"]))}),
            sync=_skipped(sync) or tuple(SyncCost(**cost) for cost in sync),
            launch=_skipped(launch) or LaunchCost(**launch),
            locality=Skipped(**stored["locality"]),
            conditions=Conditions(**stored["conditions"]),
        )


def _skipped(stored: object) -> Skipped | None:
    return Skipped(stored["reason"]) if isinstance(stored, dict) and "reason" in stored else None
