"""What the probes found. A probe that doesn't apply, or fails, leaves a reason in place of its figures.

Stored results are read back into these records, so a field that is added needs a default.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Literal, ParamSpec, Self, TypeVar

from kogtune.probes.readings import Attachment, Conditions, Wiring

HOST = "host"  # as an end of a link

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Skipped:
    reason: str


NOT_RECORDED = Skipped("the kogtune that made this probe didn't measure it")


def attempt(
    probe: Callable[Arguments, Result], *arguments: Arguments.args, **named: Arguments.kwargs
) -> Result | Skipped:
    try:
        return probe(*arguments, **named)
    except Exception as error:  # no memory, no C compiler, a timeout: the other probes may still work
        return Skipped(f"failed: {next(iter(str(error).strip().splitlines()), type(error).__name__)}")


def repeat_count(quick: bool) -> int:
    """How many timings make a figure."""
    return 3 if quick else 9


@dataclass(frozen=True)
class Figure:
    median: float
    spread: float  # the range of the repeats, as a fraction of their median
    conditions: Conditions = field(default_factory=Conditions)  # as the last repeat ended

    @classmethod
    def of(cls, repeats: Iterable[float], conditions: Conditions | None = None) -> Self:
        values = list(repeats)
        return cls(median(values), (max(values) - min(values)) / median(values), conditions or Conditions())


@dataclass(frozen=True)
class Bandwidth:
    """Read bandwidth against `varied`: "in_flight_kib" for each SM, or a CPU's "threads"."""

    read_gb_per_s: float  # the ceiling: the best of the curve, and of plain loads on a GPU
    varied: str
    curve: tuple[tuple[int, float], ...]  # setting, GB/s
    spread: float | None = None  # of the ceiling
    conditions: Conditions = field(default_factory=Conditions)

    @classmethod
    def of(cls, varied: str, curve: Mapping[int, Figure], others: Iterable[Figure] = ()) -> Self:
        best = max((*curve.values(), *others), key=lambda rate: rate.median)
        points = tuple((setting, rate.median) for setting, rate in curve.items())
        return cls(best.median, varied, points, best.spread, best.conditions)

    def reaches(self, fraction: float) -> int:
        """The least setting that gets this fraction of the curve's best."""
        best = max(rate for _, rate in self.curve)
        return min(setting for setting, rate in self.curve if rate >= fraction * best)


@dataclass(frozen=True)
class LatencyPoint:
    working_set_kib: int
    idle_ns: Figure
    loaded_ns: Figure


@dataclass(frozen=True)
class Latency:
    """Of one load that depends on the last."""

    curve: tuple[LatencyPoint, ...]  # the largest working set is last
    stream_gb_per_s: float  # the load, for `loaded_ns`
    clock_mhz: float  # the SM's cycles, counted against time

    def __post_init__(self) -> None:
        if not self.curve:
            raise ValueError("no working set was timed")


@dataclass(frozen=True)
class Group:
    """SMs or CUs that are near the same addresses."""

    units: int
    sites: tuple[int, ...]  # the ids of its SMs, or of AMD's XCDs


@dataclass(frozen=True)
class HeatMap:
    """A row for each SM, in order of group, and a hex digit for each address: 0 at `low_cycles`, f at `high_cycles`."""

    stride_bytes: int
    low_cycles: float
    high_cycles: float
    rows: tuple[str, ...]


@dataclass(frozen=True)
class Locality:
    """Where no structure is seen there are no groups, and no figures that depend on them."""

    summary: str
    evidence: str
    heat_map: HeatMap
    groups: tuple[Group, ...] = ()
    granule_bytes: int | None = None
    near_cycles: float | None = None
    far_cycles: float | None = None
    conditions: Conditions = field(default_factory=Conditions)


# "within" one chiplet or "across" all is where the participants are. "near" or "far" is the copy that each polls.
Placing = Literal["none", "within", "across", "near", "far"]


@dataclass(frozen=True)
class SyncCost:
    protocol: str  # a GPU's "counter", "two-level", "sentinel" or "tagged", or a CPU's "fork-join"
    participants: int
    words: int
    latency_us: float
    spread: float | None = None
    conditions: Conditions = field(default_factory=Conditions)
    loaded: bool = False  # memory was streaming meanwhile
    placement: Placing = "none"
    kernel: str | None = None  # the monokernel whose own exchange this is


@dataclass(frozen=True)
class LaunchCost:
    """Of an empty kernel."""

    round_trip_us: float  # launch, run and synchronise
    in_graph_us: float  # from one kernel to the next in a CUDA graph
    in_stream_us: float | None = None  # the same in a stream, with the launches queued beforehand
    between_graphs_us: float | None = None  # from one graph of a single kernel to the next
    spreads: dict[str, float] = field(default_factory=dict)  # by the name of the figure
    conditions: Conditions = field(default_factory=Conditions)


@dataclass(frozen=True)
class Measurements:
    bandwidth: Bandwidth | Skipped
    sync: tuple[SyncCost, ...] | Skipped
    launch: LaunchCost | Skipped
    locality: Locality | Skipped
    conditions: Conditions
    latency: Latency | Skipped = NOT_RECORDED
    exchange: tuple[SyncCost, ...] | Skipped = NOT_RECORDED


@dataclass(frozen=True)
class Link:
    """One direction. "Both ways" is still this direction's rate, while the opposite one runs too."""

    source: str  # a device's address, or HOST
    target: str
    wiring: Wiring
    copy_engine_gb_per_s: Figure | Skipped
    copy_engine_both_ways_gb_per_s: Figure | Skipped
    kernel_write_gb_per_s: Figure | Skipped  # the source's SMs push
    kernel_read_gb_per_s: Figure | Skipped  # the target's SMs pull
    kernel_both_ways_gb_per_s: Figure | Skipped
    flag_round_trip_us: Figure | Skipped


@dataclass(frozen=True)
class Port:
    address: str
    name: str
    uuid: str
    attachment: Attachment


@dataclass(frozen=True)
class AllReduce:
    """Through NCCL or RCCL, among all the GPUs."""

    words: int
    latency_us: Figure


@dataclass(frozen=True)
class Links:
    gpus: tuple[Port, ...]
    host: tuple[Link, ...]
    peers: tuple[Link, ...] | Skipped
    all_reduce: AllReduce | Skipped
    slow: tuple[str, ...]  # a sentence for each link that is well below its peers

    @property
    def every(self) -> tuple[Link, ...]:
        return self.host if isinstance(self.peers, Skipped) else self.host + self.peers
