"""Format one device's probe as tables."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from kogtune.probes.identity import Device
from kogtune.probes.results import Bandwidth, Figure, Latency, LaunchCost, Locality, Skipped, SyncCost
from kogtune.probing import Probe
from kogtune.report.table import NO_FIGURE, Table, cell, legend, size

SETTINGS = {"in_flight_kib": "KiB in flight on each SM", "threads": "Threads"}
LAUNCH_FIGURES = {
    "round_trip_us": "launch, run and synchronise",
    "in_stream_us": "kernel to kernel, in a stream",
    "in_graph_us": "kernel to kernel, in a graph",
    "between_graphs_us": "graph to graph",
}
PLACEMENTS = {
    "none": "any",
    "within": "in one chiplet",
    "across": "across chiplets",
    "near": "polling a near copy",
    "far": "polling a far copy",
}


def device_tables(probe: Probe) -> Iterator[Table]:
    """Yield a table for each probe. For a CPU, those that apply only to a GPU are left out."""
    found = probe.found
    sections: list[tuple[str, Callable[[str, Any], Table], object]] = [("Read bandwidth", _bandwidth, found.bandwidth)]
    if probe.device.is_gpu:
        sections += [
            ("Chiplet locality", partial(_locality, probe.device), found.locality),
            ("Load latency, ns", _latency, found.latency),
            ("Grid barrier costs, µs", _sync, found.sync),
            ("The monokernels' exchange between CTAs, µs", _sync, found.exchange),
            ("Launch costs, µs", _launch, found.launch),
        ]
    else:
        sections.append(("Sync costs, µs", _fork_join, found.sync))
    yield _identity(probe.device)
    for title, tabulate, result in sections:
        yield Table(title, notes=[result.reason]) if isinstance(result, Skipped) else tabulate(title, result)


def _facts(title: str, facts: dict[str, object], notes: Sequence[str] = ()) -> Table:
    return Table(title, ("", ""), [(name, str(fact)) for name, fact in facts.items() if fact], notes, labels=2)


def _identity(device: Device) -> Table:
    hardware = device.hardware
    return _facts(
        "Hardware",
        {
            "Architecture": hardware.architecture,
            "CUs" if device.is_amd else "SMs" if device.is_gpu else "Cores": hardware.units,
            "L2": hardware.l2_bytes and size(hardware.l2_bytes),
            "Memory bus": hardware.memory_bus_bits and f"{hardware.memory_bus_bits:,} bits",
            "Top memory clock": hardware.memory_clock_mhz and f"{hardware.memory_clock_mhz:,} MHz",
            "Partition": hardware.partition,
            "Driver": device.driver,
        },
    )


def _bandwidth(title: str, bandwidth: Bandwidth) -> Table:
    rows = [(str(setting), f"{rate:,.1f}") for setting, rate in bandwidth.curve]
    rows.append(("best measured", _flat_cell(bandwidth.read_gb_per_s, bandwidth.spread, bandwidth, decimals=1)))
    return Table(title, (SETTINGS.get(bandwidth.varied, ""), "GB/s"), rows, [legend([bandwidth.conditions])])


def _locality(device: Device, title: str, locality: Locality) -> Table:
    facts: dict[str, object] = {"Structure": locality.summary}
    if locality.granule_bytes:
        facts |= {
            f"Group {index}": f"{'XCDs' if device.is_amd else 'SMs'} {_ranges(group.sites)}"
            for index, group in enumerate(locality.groups)
        }
        is_resolved = locality.granule_bytes > locality.heat_map.stride_bytes
        facts["Granule (interleave size)"] = size(locality.granule_bytes) + " or less" * (not is_resolved)
        facts["An atomic takes"] = f"{locality.near_cycles:,.0f} cycles near, {locality.far_cycles:,.0f} far"
    return _facts(title, facts, [f"Evidence: {locality.evidence}."])


def _latency(title: str, latency: Latency) -> Table:
    figures = {size(point.working_set_kib << 10): (point.idle_ns, point.loaded_ns) for point in latency.curve}
    rows = [(name, *(cell(figure, 0) for figure in pair)) for name, pair in figures.items()]
    notes = [legend(figure.conditions for pair in figures.values() for figure in pair)]
    return Table(title, ("Working set", "Idle", f"Streaming {latency.stream_gb_per_s:,.0f} GB/s"), rows, notes)


def _sync(title: str, costs: Sequence[SyncCost]) -> Table:
    protocols = list(dict.fromkeys(cost.protocol for cost in costs))
    cells: dict[tuple[str, ...], dict[str, str]] = {}
    for cost in costs:
        case = "streaming" if cost.loaded else "idle", PLACEMENTS[cost.placement], str(cost.participants)
        labels = *filter(None, [cost.kernel]), *case, f"{cost.words:,}"
        cells.setdefault(labels, {})[cost.protocol] = _flat_cell(cost.latency_us, cost.spread, cost)
    rows = [(*labels, *(found.get(name, NO_FIGURE) for name in protocols)) for labels, found in cells.items()]
    text = *["Kernel"] * any(cost.kernel for cost in costs), "Memory", "Placement"
    notes = [legend(cost.conditions for cost in costs)]
    return Table(title, (*text, "CTAs", "Words", *protocols), rows, notes, labels=len(text))


def _fork_join(title: str, costs: Sequence[SyncCost]) -> Table:
    rows = [(str(cost.participants), _flat_cell(cost.latency_us, cost.spread, cost)) for cost in costs]
    return Table(title, ("Threads", "fork-join"), rows, [legend(())])


def _launch(title: str, launch: LaunchCost) -> Table:
    rows = [
        (label, _flat_cell(getattr(launch, name), launch.spreads.get(name), launch))
        for name, label in LAUNCH_FIGURES.items()
        if getattr(launch, name) is not None
    ]
    return Table(title, ("", ""), rows, [legend([launch.conditions])])


def _flat_cell(median: float, spread: float | None, owner: Bandwidth | SyncCost | LaunchCost, decimals: int = 2) -> str:
    """Format a figure whose record stores the median and spread as separate fields."""
    return f"{median:,.{decimals}f}" if spread is None else cell(Figure(median, spread, owner.conditions), decimals)


def _ranges(numbers: Sequence[int]) -> str:
    """Format sorted numbers as ranges, such as "0-3, 8, 10-11"."""
    starts = (number for number in numbers if number - 1 not in numbers)
    ends = (number for number in numbers if number + 1 not in numbers)
    return ", ".join(f"{start}-{end}" if end > start else str(start) for start, end in zip(starts, ends, strict=False))
