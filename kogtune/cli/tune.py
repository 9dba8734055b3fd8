"""`kogtune tune`: runs the search, and prints its progress and result."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import click

from kogtune.cli.options import seconds, with_max_batch, with_model, with_rehearsal, with_store
from kogtune.cli.output import lanes_line, print_fields, print_json, settings, speed_at, speed_label, weights_line

if TYPE_CHECKING:
    from kogtune.db.store import Store
    from kogtune.engine.loader.target import Options
    from kogtune.tuner.tune import Progress, TuneResult


@click.command()
@with_model
@with_max_batch()
@with_rehearsal
@click.option(
    "--trials", type=click.IntRange(min=1), default=60, show_default=True, metavar="N", help="New configs to try."
)
@click.option(
    "--budget",
    type=seconds,
    default="2m",
    show_default=True,
    metavar="TIME",
    help="Stop searching after this long. Loading the model and confirming the winner take extra time.",
)
@click.option(
    "--context",
    type=click.IntRange(min=1),
    metavar="N",
    help="Tune for N tokens of prompt and reply together.  [default: 160; 1024 for a batch; 48 on a CPU]",
)
@click.option(
    "--layers",
    type=click.IntRange(min=1),
    metavar="N",
    help="Search on N layers with random weights, which takes less time and memory.  [default: the whole model]",
)
@click.option("--compare", is_flag=True, help="Tune every monokernel that can run, each with all trials and budget.")
@with_store
def tune(
    options: "Options",
    trials: int,
    budget: float,
    context: int | None,
    layers: int | None,
    compare: bool,
    store: "Store",
    as_json: bool,
) -> None:
    """Search for MODEL's fastest config, confirm it and store it. Probes the device first if needed.

    Each trial is stored as it ends, so the next run continues where this one stopped.
    """
    from kogtune.engine.tuning.usage_reports import write_for_tuning
    from kogtune.tuner.tune import engine_choice, options_to_tune
    from kogtune.tuner.tune import tune as run

    outcomes, projected = [], options.rehearsal is not None
    try:
        for variant in options_to_tune(replace(options, layers=layers), store, context, compare):
            with _progress_bar(projected) as progress:
                outcomes.append(run(variant, store, trials, budget, context, progress))
    except KeyboardInterrupt:
        click.echo("Interrupted. Finished trials are stored; run the same command to continue.", err=True)
        raise
    outcomes.sort(key=lambda outcome: outcome.tuning.tokens_per_s)
    outcome, tuning = outcomes[-1], outcomes[-1].tuning
    if not projected:
        # The usage report for the daemon is optional. ValueError comes from a path that isn't valid text.
        with suppress(OSError, ValueError):
            write_for_tuning(store.folder, os.fspath(options.model), tuning, options.quantize, options.revision)
    if options.backend is None or options.devices_are_open:
        backend, devices = engine_choice(options, store)
        if (backend, devices) != (tuning.key.backend, outcome.devices):
            click.echo(
                f"Engines will use {backend} on {','.join(devices)} instead, "
                "because the choice is made at the shortest context where both are tuned.",
                err=True,
            )
    if as_json:
        print_json(
            {
                "backend": tuning.key.backend,
                "devices": outcome.devices,
                "projection": projected,
                "context": tuning.context,
                "max_batch": tuning.key.max_batch,
                "layers": tuning.layers,
                "quantization": tuning.key.quantization,
                "config": tuning.config,
                "tokens_per_s": tuning.tokens_per_s,
                "default_tokens_per_s": tuning.default_tokens_per_s,
                "promoted": outcome.promoted,
                "trials": outcome.trials,
                "new_trials": outcome.new_trials,
                "backends": {each.tuning.key.backend: each.tuning.tokens_per_s for each in outcomes},
                "compared": [_summary(each) for each in reversed(outcomes)],
            }
        )
        return
    default = f"{tuning.default_tokens_per_s:,.1f}" if tuning.default_tokens_per_s else "failed"
    compared = (
        f"{each.tuning.key.backend} on {','.join(each.devices)}: {each.tuning.tokens_per_s:,.1f}"
        + ", projected" * projected
        for each in reversed(outcomes)
    )
    print_fields(
        {
            speed_label(projected): (
                f"{speed_at(tuning.tokens_per_s, tuning.context, tuning.key.max_batch)} (default: {default})"
            ),
            "Weights": weights_line(tuning.key.quantization, tuning.key.dtype),
            "Timed on": tuning.layers and f"{tuning.layers} of its layers",
            "Lanes": lanes_line(tuning.key.lanes, outcome.devices),
            "Config": f"{tuning.key.backend}: {settings(tuning.config)}",
            "Compared": "; ".join(compared) if len(outcomes) > 1 else None,
            "Result": "a new config wins"
            if outcome.promoted
            else "nothing beat the config in use by more than the noise",
            "Trials": f"{outcome.trials} in all; this run: {settings(outcome.new_trials) or 'none were left to try'}",
            "Store": store.path,
        }
    )


def _summary(outcome: "TuneResult") -> dict[str, object]:
    tuning = outcome.tuning
    return {"backend": tuning.key.backend, "devices": outcome.devices, "tokens_per_s": tuning.tokens_per_s}


@contextmanager
def _progress_bar(projected: bool) -> Iterator["Progress"]:
    """Yield a progress callback that draws a bar on a terminal, and otherwise prints lines to stderr."""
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
            best = f"best {tokens_per_s:,.1f} tokens/s{', projected' * projected}" if tokens_per_s else ""
            if stage not in tasks:
                tasks[stage] = display.add_task(stage, best="")
            display.update(tasks[stage], completed=done, total=total, best=best)
            if display.disable and (best or done == total):
                click.echo(f"{stage} {done}/{total} {best}".rstrip(), err=True)

        yield show
