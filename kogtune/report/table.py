"""A table of plain text that both the terminal and the HTML page can draw, and the formatting of its cells."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime

from kogtune.probes.readings import Conditions
from kogtune.probes.results import Figure

NO_FIGURE = "-"


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str] = ()
    rows: Sequence[Sequence[str]] = ()
    notes: Sequence[str] = ()
    labels: int = 1  # how many leading columns are text; the rest are figures, aligned right


def cell(figure: Figure, decimals: int) -> str:
    """Format a median and its spread, with a star if the GPU was throttled or shared."""
    return f"{figure.median:,.{decimals}f}{'*' * _is_disturbed(figure.conditions)} ({figure.spread:.1%})"


def legend(conditions: Iterable[Conditions]) -> str:
    """Return the note under a table: how to read its figures, and the conditions they were measured in."""
    readings = list(conditions)
    clocks = (_span(readings, name) for name in ("sm_clock_mhz", "memory_clock_mhz"))
    parts = [f"{name} clock {span} MHz" for name, span in zip(("SM", "memory"), clocks, strict=True) if span]
    if any(map(_is_disturbed, readings)):
        parts.append("* throttled, or shared with another process")
    elif any(reading != Conditions() for reading in readings):
        parts.append("throttling unknown" if any(each.throttled is None for each in readings) else "not throttled")
        parts.append("other processes unknown" if any(not each.processes for each in readings) else "no other process")
    return "; ".join(["Median (range of the repeats)", *parts]) + "."


def size(count_bytes: int) -> str:
    power = min(max(count_bytes.bit_length() - 1, 0) // 10, 3)
    return f"{count_bytes / 1024**power:g} {('B', 'KiB', 'MiB', 'GiB')[power]}"


def date(utc: datetime) -> str:
    return f"{utc:%Y-%m-%d %H:%M} UTC"


def _is_disturbed(conditions: Conditions) -> bool:
    return bool(conditions.throttled) or (conditions.processes or 0) > 1


def _span(readings: list[Conditions], name: str) -> str:
    known = sorted({getattr(reading, name) for reading in readings} - {None})
    return " to ".join(f"{value:,}" for value in dict.fromkeys(known[:1] + known[-1:]))
