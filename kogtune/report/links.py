"""Format the measurements of a host's links as tables."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from kogtune.probes.results import HOST, Figure, Link, Links, Skipped
from kogtune.report.table import NO_FIGURE, Table, cell, legend

FIGURES = {
    "copy_engine_gb_per_s": "Copy engine, GB/s",
    "copy_engine_both_ways_gb_per_s": "Copy engine, both ways at once, GB/s",
    "kernel_write_gb_per_s": "Kernel writes, GB/s",
    "kernel_read_gb_per_s": "Kernel reads, GB/s",
    "kernel_both_ways_gb_per_s": "Kernel, both ways at once, GB/s",
    "flag_round_trip_us": "Flag round trip, µs",
}


def link_tables(links: Links | Skipped) -> Iterator[Table]:
    if isinstance(links, Skipped):
        yield Table("Not measured", notes=[links.reason])
        return
    if links.slow:
        yield Table("Slow links", notes=links.slow)
    ports = [(gpu.address, gpu.name, gpu.attachment.numa_node, gpu.attachment.pcie) for gpu in links.gpus]
    rows = [["unknown" if fact is None else str(fact) for fact in port] for port in ports]
    yield Table("GPUs", ("Device", "Name", "NUMA node", "PCIe"), rows, labels=4)
    for gpu in links.gpus:
        both = [link for link in links.host if gpu.address in (link.source, link.target)]
        rows = [[label, *(_cell(name, link) for link in both)] for name, label in FIGURES.items()]
        columns = "", *(f"{link.source} to {link.target}" for link in both)
        yield Table(f"The host link of {gpu.address}", columns, rows, _notes(both, *FIGURES))
    if isinstance(links.peers, Skipped):
        yield Table("Between GPUs", notes=[links.peers.reason])
        return
    yield matrix("Wiring", links.peers, describe_wiring)
    for name, label in FIGURES.items():
        yield matrix(label, links.peers, partial(_cell, name), _notes(links.peers, name))
    if isinstance(found := links.all_reduce, Skipped):
        yield Table("NCCL or RCCL all-reduce", notes=[found.reason])
    else:
        rows = [[f"{found.words:,} words", cell(found.latency_us, 1)]]
        yield Table("NCCL or RCCL all-reduce, µs", ("", ""), rows, [legend([found.latency_us.conditions])])


def ends_of(links: Sequence[Link]) -> list[str]:
    """Return the links' sources, with the host last."""
    return sorted(dict.fromkeys(link.source for link in links), key=lambda end: end == HOST)


def matrix(title: str, links: Sequence[Link], describe: Callable[[Link], str], notes: Sequence[str] = ()) -> Table:
    """Return a table with a row for each source and a column for each target."""
    ends, cells = ends_of(links), {(link.source, link.target): describe(link) for link in links}
    rows = [(source, *(cells.get((source, target), "") for target in ends)) for source in ends]
    return Table(title, ("From (row) to (column)", *ends), rows, notes)


def describe_wiring(link: Link) -> str:
    wiring = link.wiring
    access = "no peer access" if wiring.peer_access is False else None
    return ", ".join(filter(None, (wiring.kind or "unknown", wiring.detail, access)))


def _cell(name: str, link: Link) -> str:
    figure = getattr(link, name)
    return cell(figure, 2 if name.endswith("_us") else 1) if isinstance(figure, Figure) else NO_FIGURE


def _notes(links: Sequence[Link], *names: str) -> list[str]:
    results = [getattr(link, name) for link in links for name in names]
    reasons = dict.fromkeys(result.reason for result in results if isinstance(result, Skipped))
    conditions = [result.conditions for result in results if isinstance(result, Figure)]
    return [legend(conditions)] * bool(conditions) + [f"Not measured: {reason}." for reason in reasons]
