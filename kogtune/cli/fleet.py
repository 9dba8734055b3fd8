"""`kogtune export` and `kogtune import`."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from kogtune.cli.options import with_store
from kogtune.cli.output import print_fields, print_json

if TYPE_CHECKING:
    from kogtune.db.store import Store


@click.command()
@click.argument("file")
@with_store
def export(file: str, store: "Store", as_json: bool) -> None:
    """Write the current probes and tunings to FILE.

    FILE is in Parquet format, and can be imported on hosts with similar hardware.
    """
    from kogtune.fleet.transfer import export_to
    from kogtune.outputs import output_path

    content = export_to(path := output_path(file, store), store)
    probes, tunings = len(content.probes), len(content.tunings)
    if as_json:
        print_json({"path": str(path), "probes": probes, "tunings": tunings})
    else:
        print_fields({"File": path, "Probes": probes, "Tunings": tunings})


@click.command("import")
@click.argument("file")
@with_store
def import_(file: str, store: "Store", as_json: bool) -> None:
    """Import probes and tunings from an exported FILE.

    Only those that are new, or better than the stored ones, are imported.
    """
    from kogtune.fleet.transfer import import_from

    taken = import_from(Path(os.path.expanduser(file)), store)
    if as_json:
        print_json(asdict(taken))
        return
    click.echo("\n".join(taken.sentences()))
