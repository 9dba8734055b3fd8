"""`kogtune history`, `kogtune rollback` and `kogtune pin`."""

from functools import partial
from typing import TYPE_CHECKING

import click

from kogtune.cli.options import with_max_batch, with_model, with_store
from kogtune.cli.output import print_fields, print_json, print_tables, settings, weights_line

if TYPE_CHECKING:
    from kogtune.db.records import Key, Parameters, Tuning
    from kogtune.db.store import Store
    from kogtune.engine.loader.target import Options, Target

_with_context = click.option(
    "--context",
    type=click.IntRange(min=1),
    default=1,
    metavar="N",
    help="Use the context range that holds N tokens.",
)
_with_share = click.option("--share", metavar="FOLDER", help="Do the same on every host whose daemon shares FOLDER.")


@click.command()
@with_model
@with_max_batch()
@with_store
def history(options: "Options", store: "Store", as_json: bool) -> None:
    """List MODEL's past and present tunings on this hardware.

    The oldest comes first, and those in use are marked. Each format and --max-batch has a history of its own.
    """
    from kogtune.db.lookup import tune_command
    from kogtune.fleet.history import history as read
    from kogtune.report.table import Table, date
    from kogtune.report.tunings import difference, speed

    entries = read(target := _target(options), store)
    if as_json:
        listed = [
            {"number": it.number, "recorded_at": f"{it.recorded_at.isoformat()}Z", "in_use": it.in_use}
            | _to_json(it.tuning)
            for it in entries
        ]
        print_json({"entries": listed})
        return
    rows = []
    before: dict[Key, Parameters] = {}
    for entry in entries:
        tuning, series = entry.tuning, entry.tuning.key.without_kernel()
        config = difference(tuning.config, before[series]) if series in before else settings(tuning.config)
        before[series] = tuning.config
        state = ("pinned" if tuning.pinned else "in use") if entry.in_use else ""
        described = str(entry.number), state, date(entry.recorded_at), tuning.origin, tuning.key.backend, config
        rows.append((*described, f"{tuning.context:,}", speed(tuning)))
    columns = "Entry", "", "Stored", "By", "Backend", "Config, or what changed", "Context", "Tokens/s"
    key = target.key(1)
    notes = (
        [] if rows else [f"There is no tuning for this hardware; `{tune_command(key, options.quantize)}` makes one."]
    )
    if rows and target.tuned_batch > 1:
        notes.append(f"These are for a batch of {target.tuned_batch}, and tokens/s counts all of its sequences.")
    if entries and entries[-1].number > len(entries):
        notes.append("The missing numbers are entries of other backends.")
    heading = f"{options.model} ({key.quantization})" if key.quantization else str(options.model)
    print_tables(heading, [Table("Winners", columns, rows, notes, labels=6)])


@click.command()
@with_model
@with_max_batch()
@_with_context
@click.option("--to", type=click.IntRange(min=1), metavar="N", help="Go to entry N of `kogtune history`.")
@_with_share
@with_store
def rollback(
    options: "Options", context: int, to: int | None, share: str | None, store: "Store", as_json: bool
) -> None:
    """Go back to the previous config, and pin it. Running engines switch to it."""
    from kogtune.fleet.history import for_fleet, roll_back

    decide = partial(roll_back, _target(options), store, context, to)
    _show(for_fleet(decide, store, share), options, store, share, as_json)


@click.command()
@with_model
@with_max_batch()
@_with_context
@click.option("--release", is_flag=True, help="Release the pin.")
@_with_share
@with_store
def pin(options: "Options", context: int, release: bool, share: str | None, store: "Store", as_json: bool) -> None:
    """Pin the config in use.

    The daemon, `tune` and `import` can't replace a pinned config.
    """
    from kogtune.fleet import history

    decide = partial(history.release if release else history.pin, _target(options), store, context)
    _show(history.for_fleet(decide, store, share), options, store, share, as_json)


def _target(options: "Options") -> "Target":
    from kogtune.engine.loader.target import resolve

    return resolve(options, check_memory=False)


def _show(tuning: "Tuning", options: "Options", store: "Store", share: str | None, as_json: bool) -> None:
    from kogtune.tuner.pins import release_command

    if as_json:
        print_json(_to_json(tuning))
        return
    pinned = f"yes, until `{release_command(options, store, tuning.context, share)}`" if tuning.pinned else "no"
    key = tuning.key
    print_fields(
        {
            "Config": f"{key.backend}: {settings(tuning.config)}",
            "Weights": weights_line(key.quantization, key.dtype),
            "Context range": key.context_range,
            "Max batch": key.max_batch if key.is_batched else None,
            "Pinned": pinned,
        }
    )


def _to_json(tuning: "Tuning") -> dict[str, object]:
    own = "config", "context", "tokens_per_s", "default_tokens_per_s", "layers", "driver", "origin", "pinned"
    keyed = "backend", "context_range", "max_batch", "quantization", "kernel"
    return {name: getattr(tuning, name) for name in own} | {name: getattr(tuning.key, name) for name in keyed}
