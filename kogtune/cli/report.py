"""`kogtune report`: writes the HTML report."""

from typing import TYPE_CHECKING

import click

from kogtune.cli.options import with_store
from kogtune.cli.output import print_fields, print_json

if TYPE_CHECKING:
    from kogtune.db.store import Store


@click.command()
@click.option("-o", "--output", default="kogtune.html", show_default=True, metavar="FILE", help="The page to write.")
@click.option("--share", metavar="FOLDER", help="Add the hosts whose daemons share FOLDER.")
@with_store
def report(output: str, share: str | None, store: "Store", as_json: bool) -> None:
    """Write the store's probes and tunings as an HTML page.

    The page is self-contained. This command measures nothing.
    """
    from kogtune.report.page import write_report

    path = write_report(store, output, share)
    if as_json:
        print_json({"path": str(path)})
    else:
        print_fields({"Report": path})
