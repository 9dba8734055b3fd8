from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from kogtune.cli.options import with_model, with_store
from kogtune.cli.output import print_fields, print_json, settings

if TYPE_CHECKING:
    from kogtune.db.store import Store
    from kogtune.engine.target import Options


@click.command()
@with_model
@click.option("--context", type=click.IntRange(min=1), default=1, metavar="N", help="For a request of N tokens in all.")
@with_store
def lookup(options: "Options", context: int, store: "Store", as_json: bool) -> None:
    """Say which config an engine would start with, and why. Loads no weights."""
    from kogtune.engine.startup import Tunings
    from kogtune.engine.target import resolve

    tunings = Tunings(resolve(options, check_memory=False), store)
    choice = tunings.choose(context)
    backend, config = tunings.target.backend.name, asdict(choice.config)
    if as_json:
        print_json({"source": choice.source, "reason": choice.reason, "backend": backend, "config": config})
    else:
        print_fields({"Source": choice.source, "Reason": choice.reason, "Config": f"{backend}: {settings(config)}"})
