"""`kogtune daemon` and `kogtune status`."""

import logging
import os
import sys
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from kogtune.cli.options import max_batch_option, seconds, with_placement, with_store
from kogtune.cli.output import print_fields, print_json

if TYPE_CHECKING:
    from kogtune.daemon.status import Status
    from kogtune.db.store import Store

_SYSLOG_PRIORITIES = {logging.ERROR: 3, logging.WARNING: 4}
_with_config = click.option("--config", metavar="FILE", help="A TOML file of models and settings.")


@click.command()
@click.option("--model", "models", multiple=True, metavar="MODEL", help="Keep this model tuned. May be repeated.")
@with_placement
@max_batch_option(default=None)
@_with_config
@click.option("--once", is_flag=True, help="Run the due jobs that can run now, then exit.")
@click.option(
    "--trials", type=click.IntRange(min=1), metavar="N", help="New configs to try per tuning.  [default: as for tune]"
)
@click.option("--budget", type=seconds, metavar="TIME", help="The time for each search, as for tune.  [default: 2m]")
@click.option("--metrics-port", type=click.IntRange(1, 65535), metavar="N", help="Serve metrics on this port.")
@click.option("--metrics-host", metavar="ADDRESS", help="Where the metrics listen.  [default: 127.0.0.1]")
@click.option("--share", metavar="FOLDER", help="Publish tunings in this folder, and take other hosts' from it.")
@click.option("--follow", is_flag=True, default=None, help="With --share, never search on this host.")
@with_store
def daemon(
    models: tuple[str, ...],
    placed: dict[str, Any],
    max_batch: int | None,
    config: str | None,
    once: bool,
    store: "Store",
    as_json: bool,
    **flags: Any,
) -> None:
    """Keep this host's models tuned, using GPUs only while idle.

    The daemon manages each --model, the models in --config, and any model that was tuned or run with the same store in
    the last 7 days. SIGHUP reloads --config, and SIGTERM stops the daemon.
    """
    from kogtune.daemon import settings
    from kogtune.daemon.loop import Daemon

    placed |= {"max_batch": max_batch}
    if not models and (stray := next((name for name, value in placed.items() if value is not None), None)):
        raise click.UsageError(f"--{stray.replace('_', '-')} applies to each --model, and there is none")
    logging.getLogger("kogtune").handlers = [_ServiceLog()]
    named = [placed | {"model": model} for model in models]
    with Daemon(store, partial(settings.load, config, named, flags)) as running:
        final = running.run(once)
    if once or as_json:
        _show(final, as_json)
    if once and any(job.state == "failed" for job in final.items):
        sys.exit(1)


@click.command()
@_with_config
@with_store
def status(config: str | None, store: "Store", as_json: bool) -> None:
    """Show what the daemon is doing.

    This lists which jobs are due and why they are waiting. If no daemon is running, it shows what one started with this
    --config would find.
    """
    from kogtune.daemon import settings
    from kogtune.daemon.status import of_running_daemon, without_daemon

    _show(of_running_daemon(store.folder) or without_daemon(store, settings.load(config, [], {})), as_json)


def _show(found: "Status", as_json: bool) -> None:
    if as_json:
        print_json(found.model_dump())
        return
    jobs = ", ".join(f"{count} {result}" for result, count in found.jobs.items() if count)
    running = f"process {found.pid or 'unknown'}: {found.doing}" if found.running else "not running"
    print_fields(
        {
            "Daemon": running,
            "Jobs": jobs or None,
            "Models": None if found.items else "none yet; tune or run one, or give the daemon a --model",
        }
    )
    for job in found.items:
        click.echo(f"\n{job.subject}\n  {job.describe()}")


class _ServiceLog(logging.StreamHandler):  # type: ignore[type-arg]
    """Logs each record as one line. Under journald, which adds the time itself, the level is a syslog prefix."""

    def __init__(self) -> None:
        super().__init__(sys.stderr)
        self._is_journal = False
        with suppress(OSError):
            stream = os.fstat(sys.stderr.fileno())
            self._is_journal = os.environ.get("JOURNAL_STREAM") == f"{stream.st_dev}:{stream.st_ino}"

    def format(self, record: logging.LogRecord) -> str:
        text = " ".join(record.getMessage().splitlines())
        if self._is_journal:
            return f"<{_SYSLOG_PRIORITIES.get(record.levelno, 6)}>{text}"
        return f"{logging.Formatter().formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname.lower()}: {text}"
