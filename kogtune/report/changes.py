"""Compare a probe with the previous one, and list the differences that exceed the measurement noise."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from datetime import datetime
from typing import Any

from kogtune.db.records import Dated
from kogtune.probes.results import NOT_RECORDED, Bandwidth, Figure, Latency, LaunchCost, Links, Locality, Skipped
from kogtune.probing import Probe
from kogtune.report.device import LAUNCH_FIGURES, PLACEMENTS
from kogtune.report.links import FIGURES, describe_wiring
from kogtune.report.table import Table, date, size

# These are added to a figure's own spread. Latencies get the most, as they depend on the addresses that a run gets.
_MEMORY_TOLERANCE, _PATH_TOLERANCE, _LATENCY_TOLERANCE = 0.02, 0.1, 0.25


@dataclass(frozen=True)
class _Reading:
    value: float
    tolerance: float
    spread: float | None = None


Readings = Iterator[tuple[str, _Reading | str]]


@dataclass(frozen=True)
class Change:
    what: str
    before: float | str
    now: float | str


@dataclass(frozen=True)
class Changes:
    since: datetime | None  # None for a first probe
    found: tuple[Change, ...] = ()

    def to_json(self) -> dict[str, Any]:
        return {"since": self.since and f"{self.since.isoformat()}Z", "found": list(map(asdict, self.found))}

    def table(self) -> Table:
        if self.since is None:
            return Table("Changes", notes=["This is the first probe."])
        rows = [(change.what, _text(change.before), _text(change.now)) for change in self.found]
        notes = [] if rows else ["Nothing has changed beyond the noise."]
        return Table(f"Changes since {date(self.since)}", ("", "Before", "Now"), rows, notes)


def of_device(earlier: Dated[Probe] | None, now: Probe) -> Changes:
    """Return what has changed in a device since its earlier probe."""
    if earlier is None:
        return Changes(None)
    return Changes(earlier.recorded_at, _compare(_device_readings(earlier.record), _device_readings(now)))


def of_links(earlier: Dated[Links] | None, now: Links | Skipped) -> Changes:
    """Return what has changed in the links since their earlier probe."""
    if earlier is None:
        return Changes(None)
    if isinstance(now, Skipped):
        return Changes(earlier.recorded_at, (Change("the links probe", "measured", now.reason),))
    # Match GPUs by UUID: "cuda:0" is another GPU if CUDA_VISIBLE_DEVICES has changed.
    addresses = {gpu.uuid: gpu.address for gpu in now.gpus}
    return Changes(
        earlier.recorded_at, _compare(_link_readings(earlier.record, addresses), _link_readings(now, addresses))
    )


def _compare(before: Readings, now: Readings) -> tuple[Change, ...]:
    """Compare the readings that both probes have. A quick probe has fewer."""
    earlier, changes = dict(before), []
    for what, new in now:
        old = earlier.get(what, new)
        if isinstance(old, _Reading) and isinstance(new, _Reading):
            noise = new.tolerance + max(old.spread or 0, new.spread or 0)
            if max(old.value, new.value) > (1 + noise) * min(old.value, new.value):
                changes.append(Change(what, old.value, new.value))
        elif old != new:
            changes.append(Change(what, *(each if isinstance(each, str) else each.value for each in (old, new))))
    return tuple(changes)


def _device_readings(probe: Probe) -> Readings:
    device, found = probe.device, probe.found
    yield "driver", str(device.driver)
    yield from ((name, str(value)) for name, value in asdict(device.hardware).items())
    yield from ((name, str(getattr(found.conditions, name))) for name in ("throttled", "processes"))
    for name in ("bandwidth", "locality", "latency", "sync", "exchange", "launch"):
        if (result := getattr(found, name)) != NOT_RECORDED:
            yield f"the {name} probe", result.reason if isinstance(result, Skipped) else "measured"
    if isinstance(bandwidth := found.bandwidth, Bandwidth):
        yield "read bandwidth, GB/s", _Reading(bandwidth.read_gb_per_s, _MEMORY_TOLERANCE, bandwidth.spread)
    if isinstance(locality := found.locality, Locality):
        yield "chiplets", locality.summary
        if locality.granule_bytes and locality.near_cycles and locality.far_cycles:
            yield "granule", size(locality.granule_bytes)
            yield "near atomic, cycles", _Reading(locality.near_cycles, _PATH_TOLERANCE)
            yield "far atomic, cycles", _Reading(locality.far_cycles, _PATH_TOLERANCE)
    if isinstance(found.latency, Latency):
        for point in found.latency.curve:
            yield f"latency in {size(point.working_set_kib << 10)}, ns", _reading(point.idle_ns, _LATENCY_TOLERANCE)
    for costs in (found.sync, found.exchange):
        for cost in () if isinstance(costs, Skipped) else costs:
            what = f"{cost.kernel or ''} {cost.protocol} among {cost.participants}, {cost.words:,} words".strip()
            what += f", {PLACEMENTS[cost.placement]}" * (cost.placement != "none") + ", streaming" * cost.loaded
            yield f"{what}, us", _Reading(cost.latency_us, _LATENCY_TOLERANCE, cost.spread)
    if isinstance(launch := found.launch, LaunchCost):
        for name, label in LAUNCH_FIGURES.items():
            if took_us := getattr(launch, name):
                yield f"{label}, us", _Reading(took_us, _LATENCY_TOLERANCE, launch.spreads.get(name))


def _link_readings(links: Links, addresses: dict[str, str]) -> Readings:
    names = {gpu.address: addresses.get(gpu.uuid, gpu.uuid) for gpu in links.gpus}
    yield "GPUs", ", ".join(sorted(gpu.uuid for gpu in links.gpus))
    found = links.all_reduce
    yield (
        "all-reduce, us",
        found.reason if isinstance(found, Skipped) else _reading(found.latency_us, _LATENCY_TOLERANCE),
    )
    for gpu in links.gpus:
        yield f"{names[gpu.address]}: PCIe", str(gpu.attachment.pcie)
    for link in links.every:
        route = " to ".join(names.get(end, end) for end in (link.source, link.target))
        yield f"{route}: wiring", describe_wiring(link)
        for name, label in FIGURES.items():
            result, tolerance = getattr(link, name), _LATENCY_TOLERANCE if name.endswith("_us") else _PATH_TOLERANCE
            yield f"{route}: {label}", result.reason if isinstance(result, Skipped) else _reading(result, tolerance)


def _reading(figure: Figure, tolerance: float) -> _Reading:
    return _Reading(figure.median, tolerance, figure.spread)


def _text(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:,.2f}"
