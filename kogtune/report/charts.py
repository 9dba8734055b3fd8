"""Compute the geometry of the report's charts. The template writes the SVG, so every label is escaped."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import ceil, floor, log2, log10

WIDTH, HEIGHT = 520, 260
LEFT, RIGHT, TOP, BOTTOM = 56, 496, 12, 218  # the plot's edges
_MOST_TICKS = 6

Point = tuple[float, float]
Tick = tuple[float, str]  # position, label


@dataclass(frozen=True)
class Series:
    name: str
    points: Sequence[Point]
    joined: bool = True


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    series: Sequence[Series]  # in pixels
    x_ticks: Sequence[Tick]
    y_ticks: Sequence[Tick]


def chart(
    title: str,
    x_label: str,
    series: Sequence[Series],
    log_x: Callable[[int], str] | None = None,
    from_zero: bool = True,
) -> Chart | None:
    """Lay out a chart, or return None if it has no points. `log_x` labels the ticks of a logarithmic x axis."""
    points = [point for each in series for point in each.points]
    if not points:
        return None
    xs, ys = zip(*points, strict=True)
    y_values = _round_values(0 if from_zero else min(ys), max(ys))
    if log_x:
        powers = range(floor(log2(min(xs))), ceil(log2(max(xs))) + 1)
        x_labels = {float(2**power): log_x(2**power) for power in powers[:: ceil(len(powers) / _MOST_TICKS)]}
        to_x = _scale(2 ** powers[0], 2 ** powers[-1], LEFT, RIGHT, log2)
    else:
        x_labels = {value: f"{value:,g}" for value in _round_values(0, max(xs), least_step=1)}
        to_x = _scale(0, max(x_labels), LEFT, RIGHT)
    to_y = _scale(y_values[0], y_values[-1], BOTTOM, TOP)
    return Chart(
        title,
        x_label,
        [Series(each.name, [(to_x(x), to_y(y)) for x, y in each.points], each.joined) for each in series],
        [(to_x(value), label) for value, label in x_labels.items()],
        [(to_y(value), f"{value:,g}") for value in y_values],
    )


def heat_paths(rows: Sequence[str]) -> Mapping[str, str]:
    """Return, for each hex digit in a heat map, an SVG path whose stroke covers that digit's cells."""
    paths: dict[str, list[str]] = {}
    for y, row in enumerate(rows):
        x = 0
        for digit, run in groupby(row):
            paths.setdefault(digit, []).append(f"M{x} {y}h{(length := len(list(run)))}")
            x += length
    return {digit: "".join(moves) for digit, moves in paths.items()}


def _round_values(low: float, high: float, least_step: float = 0) -> list[float]:
    """Return round, evenly spaced tick values that cover `low` to `high`."""
    rough = max(((high - low) or high or 1) / (_MOST_TICKS - 1), least_step)
    step = next(step for digit in (1, 2, 5, 10) if (step := digit * 10.0 ** floor(log10(rough))) >= rough)
    first = floor(low / step)
    return [round(index * step, 9) for index in range(first, max(ceil(high / step), first + 1) + 1)]


def _scale(
    low: float, high: float, start: int, end: int, warp: Callable[[float], float] = float
) -> Callable[[float], float]:
    return lambda value: round(start + (end - start) * (warp(value) - warp(low)) / (warp(high) - warp(low) or 1), 1)
