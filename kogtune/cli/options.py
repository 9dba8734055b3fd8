"""The options that commands share."""

import math
import re
from collections.abc import Callable
from functools import wraps
from typing import Any

import click

Command = Callable[..., None]

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}


def with_store(command: Command) -> Command:
    """Adds --db and --json. The command receives `store` and `as_json`."""

    @click.option("--db", metavar="PATH", help="The store.  [default: $KOGTUNE_DB, else in your data folder]")
    @click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
    @wraps(command)
    def run(db: str | None, **rest: Any) -> None:
        from kogtune.db.store import Store

        command(store=Store(db), **rest)

    return run


def with_model(command: Command) -> Command:
    """Adds MODEL and the options that place it. The command receives them as `options`."""

    @click.argument("model")
    @click.option("--device", metavar="DEVICE", help="cpu, cuda or cuda:N.  [default: a GPU, if there is one]")
    @click.option("--backend", metavar="NAME", help="hopper, portable or torch.  [default: the fastest that can run]")
    @click.option("--dtype", metavar="NAME", help="bfloat16, float16 or float32.  [default: the checkpoint's]")
    @click.option("--max-context", type=click.IntRange(min=2), metavar="N", help="Cap the KV cache at N tokens.")
    @wraps(command)
    def run(
        model: str, device: str | None, backend: str | None, dtype: str | None, max_context: int | None, **rest: Any
    ) -> None:
        from kogtune.engine.target import Options

        command(options=Options(model, device, backend, dtype, max_context), **rest)

    return run


def seconds(text: str) -> float:
    """A duration such as 90, 90s, 1.5m or 1h30m."""
    part = r"\s*(\d+(?:\.\d+)?)\s*([smh]|$)"
    parts = re.findall(part, text.lower()) if re.fullmatch(rf"(?:{part})+\s*", text.lower()) else []
    total = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if not 0 < total < math.inf:
        raise click.BadParameter(f"{text!r} is not a duration such as 90s, 5m or 1h")
    return total
