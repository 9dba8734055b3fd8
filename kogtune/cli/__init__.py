"""The `kogtune` command. Each subcommand imports its heavy parts only when it runs, so `--help` is instant."""

import io
import logging
import sys
from typing import Any

import click

from kogtune.cli.bench import bench
from kogtune.cli.daemon import daemon, status
from kogtune.cli.doctor import doctor
from kogtune.cli.fleet import export, fleet, import_
from kogtune.cli.generate import generate
from kogtune.cli.history import history, pin, rollback
from kogtune.cli.lookup import lookup
from kogtune.cli.probe import probe
from kogtune.cli.report import report
from kogtune.cli.serve import serve
from kogtune.cli.tune import tune
from kogtune.db.records import StoreError
from kogtune.engine.errors import KogtuneError

_INTERRUPTED = 130


class _Commands(click.Group):
    """Prints each expected failure as one line, with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (KogtuneError, StoreError) as error:
            raise click.ClickException(str(error)) from error
        except click.UsageError as error:  # with no context, click prints it as one line
            raise click.UsageError(error.format_message()) from error
        except KeyboardInterrupt:
            sys.exit(_INTERRUPTED)


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "Warning: " if record.levelno >= logging.WARNING else ""
        click.echo(label + record.getMessage(), err=True)


@click.group(
    cls=_Commands,
    commands=[
        *(probe, tune, lookup, generate, serve, bench, report),
        *(daemon, status, history, rollback, pin, export, import_, fleet, doctor),
    ],
)
@click.version_option(package_name="kogtune")
def main() -> None:
    """Decode up to eight requests as fast as memory allows, with a kernel that is tuned to this machine.

    MODEL is a Hugging Face id, a checkpoint folder, or shape:NAME for random weights of a real size.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a reply may hold characters that the terminal can't encode
    log = logging.getLogger("kogtune")
    log.handlers, log.propagate = [_ToStderr()], False
    log.setLevel(logging.INFO)
