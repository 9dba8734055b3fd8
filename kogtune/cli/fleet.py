"""`kogtune fleet`, `kogtune export` and `kogtune import`."""

import os
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from kogtune.cli.options import with_store
from kogtune.cli.output import print_fields, print_json, print_tables

if TYPE_CHECKING:
    from kogtune.db.store import Store


@click.command()
@click.argument("folder")
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
def fleet(folder: str, as_json: bool) -> None:
    """Show the hosts whose daemons share FOLDER.

    It lists their versions and models, those that are untuned, and cards that are slower than their twins.
    """
    from kogtune.fleet.overview import overview
    from kogtune.fleet.shared_folder import SharedFolder

    found = overview(SharedFolder(folder))
    if as_json:
        hosts, pins = ([it.model_dump(mode="json") for it in files] for files in (found.hosts, found.pins))
        print_json({"hosts": hosts, "pins": pins, "slow": list(map(asdict, found.slow))})
        return
    from kogtune.report.fleet import fleet_tables

    print_tables(folder, fleet_tables(found))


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
