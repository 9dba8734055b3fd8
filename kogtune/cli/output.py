"""Prints the commands' results to stdout, as JSON, labelled lines or tables."""

import json
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from rich.console import Console

    from kogtune.report.table import Table

_UNWRAPPED_WIDTH = 160  # for a file or a pipe


def print_json(result: object) -> None:
    click.echo(json.dumps(result, indent=2))


def print_fields(fields: Mapping[str, object]) -> None:
    """Print one labelled line for each field that isn't None."""
    width = max(map(len, fields)) + 2
    for label, value in fields.items():
        if value is not None:
            click.echo(f"{label:<{width}}{value}")


def print_tables(heading: str, tables: Iterable["Table"]) -> None:
    _console().print(heading, style="bold underline")
    for table in tables:
        print_table(table)
    _console().print()


def print_table(table: "Table") -> None:
    import rich.table
    from rich import box

    console = _console()
    console.print(f"\n{table.title}", style="bold")
    if table.rows:
        grid = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, show_header=any(table.columns))
        for index, column in enumerate(table.columns):
            grid.add_column(column, justify="left" if index < table.labels else "right", overflow="fold")
        for row in table.rows:
            grid.add_row(*row)
        console.print(grid)
    for note in table.notes:
        console.print(f" {note}", style="dim" if table.rows else None)


def _console() -> "Console":
    from rich.console import Console

    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _UNWRAPPED_WIDTH
    return console


def settings(values: Mapping[str, object]) -> str:
    """Format `values` as `name=value` pairs, leaving out those that are None."""
    return " ".join(f"{name}={value}" for name, value in values.items() if value is not None)


def lanes_line(spread: str, devices: Iterable[str]) -> str | None:
    """Describe how the model is spread over `devices`. Return None if `spread` is empty, as it is for one rank."""
    return f"{spread} (on {','.join(devices)})" if spread else None


def weights_line(quantization: str | None, dtype: str) -> str | None:
    """Describe a quantised model's weights. Return None for any other model."""
    return quantization and f"{quantization}, with the rest in {dtype}"


def speed_at(tokens_per_s: float, context: int, sequences: int) -> str:
    """Describe the speed of all `sequences` together, each of which is at `context`."""
    together = f" for {sequences} sequences together" if sequences > 1 else ""
    return f"{tokens_per_s:,.1f} tokens/s{together} at context {context:,}"


def speed_label(projected: bool) -> str:
    return "Projected" if projected else "Speed"
