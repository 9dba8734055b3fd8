"""`kogtune doctor`."""

import sys
from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from kogtune.cli.options import with_store
from kogtune.cli.output import print_json

if TYPE_CHECKING:
    from kogtune.db.store import Store


@click.command()
@with_store
def doctor(store: "Store", as_json: bool) -> None:
    """Check that this host can run and tune models.

    It exits with 1 if a check fails. Its --json suits a bug report.
    """
    from kogtune.doctor import run_checks, versions

    checks = run_checks(store)
    if as_json:
        print_json({"checks": list(map(asdict, checks)), "versions": versions()})
    else:
        width = max(len(check.name) for check in checks)
        for check in checks:
            click.echo(f"{check.result:<6}{check.name:<{width}}  {check.detail}")
            if check.advice:
                click.echo(f"{'':<{width + 8}}Cure: {check.advice}")
    if any(check.result == "fail" for check in checks):
        sys.exit(1)
