"""Results on stdout."""

import json
from collections.abc import Mapping

import click


def print_json(result: object) -> None:
    click.echo(json.dumps(result, indent=2))


def print_fields(fields: Mapping[str, object]) -> None:
    """One labelled line each, skipping those that are None."""
    width = max(map(len, fields)) + 2
    for label, value in fields.items():
        if value is not None:
            click.echo(f"{label:<{width}}{value}")


def settings(values: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items() if value is not None)
