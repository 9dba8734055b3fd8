from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from kogtune.cli.options import seconds, with_model, with_store
from kogtune.cli.output import print_fields, print_json, settings

if TYPE_CHECKING:
    from kogtune.db.store import Store
    from kogtune.engine.target import Options
    from kogtune.tuner.tune import Progress


@click.command()
@with_model
@click.option(
    "--trials", type=click.IntRange(min=1), default=60, show_default=True, metavar="N", help="New configs to try."
)
@click.option(
    "--budget", type=seconds, default="2m", show_default=True, metavar="TIME", help="Stop searching after this long."
)
@click.option(
    "--context",
    type=click.IntRange(min=1),
    metavar="N",
    help="Tune for requests of N tokens in all.  [default: 160; 48 on a CPU]",
)
@click.option("--compare", is_flag=True, help="Tune each monokernel that can run, with all the trials and budget.")
@with_store
def tune(
    options: "Options", trials: int, budget: float, context: int | None, compare: bool, store: "Store", as_json: bool
) -> None:
    """Search for MODEL's fastest config, confirm it and store it. Probes first if need be.

    Every trial is stored as it ends, so the next run goes on from where this one stopped.
    """
    from kogtune.tuner.tune import backend_in_use, comparable_backends
    from kogtune.tuner.tune import tune as run

    outcomes = []
    try:
        for backend in comparable_backends(options) if compare else [options.backend]:
            with _progress_bar() as progress:
                outcomes.append(run(replace(options, backend=backend), store, trials, budget, context, progress))
    except KeyboardInterrupt:
        click.echo("Interrupted. Finished trials are stored; run the same command to go on.", err=True)
        raise
    outcome = max(outcomes, key=lambda outcome: outcome.tuning.tokens_per_s)
    tuning, speeds = outcome.tuning, {each.tuning.key.backend: each.tuning.tokens_per_s for each in outcomes}
    if options.backend is None and (in_use := backend_in_use(options, store)) != tuning.key.backend:
        click.echo(f"Engines take {in_use}: only the shortest context at which both are tuned decides.", err=True)
    if as_json:
        print_json(
            {
                "backend": tuning.key.backend,
                "context": tuning.context,
                "config": tuning.config,
                "tokens_per_s": tuning.tokens_per_s,
                "default_tokens_per_s": tuning.default_tokens_per_s,
                "promoted": outcome.promoted,
                "trials": outcome.trials,
                "new_trials": outcome.new_trials,
                "backends": speeds,
            }
        )
        return
    default = f"{tuning.default_tokens_per_s:,.1f}" if tuning.default_tokens_per_s else "failed"
    print_fields(
        {
            "Speed": f"{tuning.tokens_per_s:,.1f} tokens/s at context {tuning.context:,} (default: {default})",
            "Config": f"{tuning.key.backend}: {settings(tuning.config)}",
            "Compared": ", ".join(f"{name} {speed:,.1f}" for name, speed in speeds.items()) if compare else None,
            "Verdict": "a new winner" if outcome.promoted else "nothing beat the config in use by more than the noise",
            "Trials": f"{outcome.trials} in all; this run: {settings(outcome.new_trials) or 'none were left to try'}",
            "Store": store.path,
        }
    )


@contextmanager
def _progress_bar() -> Iterator["Progress"]:
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        "{task.description}",
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        bars.TimeElapsedColumn(),
        "{task.fields[best]}",
    )
    with bars.Progress(*columns, console=console, disable=not console.is_terminal) as display:
        tasks: dict[str, bars.TaskID] = {}

        def show(stage: str, done: int, total: int, tokens_per_s: float | None) -> None:
            best = f"best {tokens_per_s:,.1f} tokens/s" if tokens_per_s else ""
            if stage not in tasks:
                tasks[stage] = display.add_task(stage, best="")
            display.update(tasks[stage], completed=done, total=total, best=best)
            if display.disable and (best or done == total):  # a log gets lines in place of a bar
                click.echo(f"{stage} {done}/{total} {best}".rstrip(), err=True)

        yield show
