"""The records of what the probes measured. A probe that fails or doesn't apply gives a `Skipped` instead.

Stored results are parsed back into these records, so never rename a field, and give every new field a default.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from statistics import median
from typing import Literal, ParamSpec, Self, TypeVar

from kogtune.probes.readings import Attachment, Conditions, Wiring

HOST = "host"  # a link's source or target, when that is host memory

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Skipped:
    """The reason why there is no result."""

    reason: str


NOT_RECORDED = Skipped("the kogtune that made this probe didn't measure it")


def attempt(
    probe: Callable[Arguments, Result], *arguments: Arguments.args, **named: Arguments.kwargs
) -> Result | Skipped:
    """Run a probe and return its result, or `Skipped` with the first line of any error."""
    try:
        return probe(*arguments, **named)
    except Exception as error:  # no memory, no C compiler, a timeout: the other probes may still work
        return Skipped(f"failed: {next(iter(str(error).strip().splitlines()), type(error).__name__)}")


def repeat_count(quick: bool) -> int:
    """Return how many times to repeat each measurement."""
    return 3 if quick else 9


@dataclass(frozen=True)
class Figure:
    """A measurement that was repeated several times."""

    median: float
    spread: float  # the range of the repeats, as a fraction of their median
    conditions: Conditions = field(default_factory=Conditions)  # read when the last repeat ended

    @classmethod
    def of(cls, repeats: Iterable[float], conditions: Conditions | None = None) -> Self:
        values = list(repeats)
        return cls(median(values), (max(values) - min(values)) / median(values), conditions or Conditions())


@dataclass(frozen=True)
class Bandwidth:
    """Read bandwidth as a function of one setting, named by `varied`: "in_flight_kib" per SM, or CPU "threads"."""

    read_gb_per_s: float  # the ceiling: the best of the curve, and of plain loads on a GPU
    varied: str
    curve: tuple[tuple[int, float], ...]  # setting, GB/s
    spread: float | None = None  # of `read_gb_per_s`
    conditions: Conditions = field(default_factory=Conditions)

    @classmethod
    def of(cls, varied: str, curve: Mapping[int, Figure], others: Iterable[Figure] = ()) -> Self:
        best = max((*curve.values(), *others), key=lambda rate: rate.median)
        points = tuple((setting, rate.median) for setting, rate in curve.items())
        return cls(best.median, varied, points, best.spread, best.conditions)

    def reaches(self, fraction: float) -> int:
        """Return the smallest setting that reaches this fraction of the curve's best rate."""
        best = max(rate for _, rate in self.curve)
        return min(setting for setting, rate in self.curve if rate >= fraction * best)


@dataclass(frozen=True)
class LatencyPoint:
    working_set_kib: int
    idle_ns: Figure
    loaded_ns: Figure


@dataclass(frozen=True)
class Latency:
    """The latency of a dependent load (pointer chasing), for several sizes of working set."""

    curve: tuple[LatencyPoint, ...]  # the largest working set is last
    stream_gb_per_s: float  # the background memory traffic while `loaded_ns` was measured
    clock_mhz: float  # the SM clock, measured as cycles over elapsed time

    def __post_init__(self) -> None:
        if not self.curve:
            raise ValueError("no working set was timed")


@dataclass(frozen=True)
class Group:
    """One chiplet: the SMs or CUs that are near the same addresses."""

    units: int
    sites: tuple[int, ...]  # SM ids on NVIDIA, XCD ids on AMD


@dataclass(frozen=True)
class HeatMap:
    """The latency of an atomic from each SM to each address.

    There is a row for each SM, sorted by group, and a hex digit for each address: 0 is `low_cycles` and f is
    `high_cycles`.
    """

    stride_bytes: int
    low_cycles: float
    high_cycles: float
    rows: tuple[str, ...]


@dataclass(frozen=True)
class Locality:
    """Which SMs are near which addresses. With no clear structure, `groups` is empty and the figures are None."""

    summary: str
    evidence: str
    heat_map: HeatMap
    groups: tuple[Group, ...] = ()
    granule_bytes: int | None = None  # the size of an aligned block of memory that is all near one group
    near_cycles: float | None = None
    far_cycles: float | None = None
    conditions: Conditions = field(default_factory=Conditions)


# "within" and "across": the CTAs are in one chiplet, or spread over all of them.
# "near" and "far": each CTA polls the copy of the buffer in its own chiplet, or the one in another.
Placing = Literal["none", "within", "across", "near", "far"]


@dataclass(frozen=True)
class SyncCost:
    """The time for one round in which every participant publishes its share of a vector and reads all of it."""

    protocol: str  # a GPU's "counter", "two-level", "sentinel" or "tagged", or a CPU's "fork-join"
    participants: int  # CTAs, or a CPU's threads
    words: int
    latency_us: float
    spread: float | None = None
    conditions: Conditions = field(default_factory=Conditions)
    loaded: bool = False  # measured while another kernel streamed memory
    placement: Placing = "none"
    kernel: str | None = None  # the monokernel whose exchange code was timed; None for a generic barrier


@dataclass(frozen=True)
class LaunchCost:
    """The launch overheads of an empty kernel."""

    round_trip_us: float  # launch, run and synchronise
    in_graph_us: float  # from one kernel to the next in a CUDA graph
    in_stream_us: float | None = None  # the same in a stream, with the launches queued beforehand
    between_graphs_us: float | None = None  # from one graph of a single kernel to the next
    spreads: dict[str, float] = field(default_factory=dict)  # keyed by the field names above
    conditions: Conditions = field(default_factory=Conditions)


@dataclass(frozen=True)
class Measurements:
    """The results of every probe of one device."""

    bandwidth: Bandwidth | Skipped
    sync: tuple[SyncCost, ...] | Skipped
    launch: LaunchCost | Skipped
    locality: Locality | Skipped
    conditions: Conditions
    latency: Latency | Skipped = NOT_RECORDED
    exchange: tuple[SyncCost, ...] | Skipped = NOT_RECORDED


@dataclass(frozen=True)
class Link:
    """One direction of a link. A "both ways" figure is this direction's rate while the opposite one also runs."""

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
    """A GPU as an end of a link."""

    address: str
    name: str
    uuid: str
    attachment: Attachment


@dataclass(frozen=True)
class AllReduce:
    """The latency of an NCCL or RCCL all-reduce among all the GPUs."""

    words: int
    latency_us: Figure


@dataclass(frozen=True)
class Links:
    """The measurements of every link on a host: between each GPU and host memory, and between each pair of GPUs."""

    gpus: tuple[Port, ...]
    host: tuple[Link, ...]
    peers: tuple[Link, ...] | Skipped
    all_reduce: AllReduce | Skipped
    slow: tuple[str, ...]  # a sentence for each link that is much slower than the others

    @property
    def every(self) -> tuple[Link, ...]:
        return self.host if isinstance(self.peers, Skipped) else self.host + self.peers
