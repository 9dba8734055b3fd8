"""`kogtune tune`: runs the search, and prints its progress and result."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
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
@click.argument("more_models", nargs=-1, metavar="[MODEL]...")
@with_max_batch()
@with_rehearsal
@click.option(
    "--trials",
    type=click.IntRange(min=1),
    default=60,
    metavar="N",
    help="New configs to try.  [default: 60, or fewer once no gain is likely]",
)
@click.option(
    "--budget",
    type=seconds,
    default="2m",
    show_default=True,
    metavar="TIME",
    help="The time for each search, including its confirmation.",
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
@click.option(
    "--cluster", metavar="ADDRESS", help="Run the trials on a Ray cluster: HOST:PORT, auto, or local to start one."
)
@with_store
def tune(
    options: "Options",
    more_models: tuple[str, ...],
    trials: int,
    budget: float,
    context: int | None,
    layers: int | None,
    compare: bool,
    cluster: str | None,
    store: "Store",
    as_json: bool,
) -> None:
    """Search for each MODEL's fastest config, confirm it and store it. Probes the device first if needed.

    Each trial is stored as it ends, so the next run continues where this one stopped.
    """
    from kogtune.engine.loader.target import resolve
    from kogtune.tuner.cluster import connected
    from kogtune.tuner.tune import options_to_tune
    from kogtune.tuner.tune import tune as run

    if cluster is not None and (options.device or options.devices or options.rehearsal or compare):
        raise click.UsageError("--cluster can't go with --device, --devices, --compare or --rehearse-lanes")
    models = [replace(options, model=model, layers=layers) for model in dict.fromkeys((options.model, *more_models))]
    for later in models[1:]:  # so that a misspelt name doesn't wait for the searches before it
        resolve(replace(later, device="cpu", backend=None) if cluster else later, check_memory=False)
    results, projected = [], options.rehearsal is not None
    may_stop_early = click.get_current_context().get_parameter_source("trials") is click.core.ParameterSource.DEFAULT

    def search(variant: "Options") -> "TuneResult":
        with _progress_bar(projected) as progress:
            return run(variant, store, None if may_stop_early else trials, budget, context, progress, sites)

    def show(outcomes: list["TuneResult"]) -> None:
        results.append(_to_json(outcomes, projected))
        if not as_json:
            click.echo("\n" * (len(results) > 1), nl=False)
            _print(outcomes, projected, store, is_named=cluster is not None or len(models) > 1)

    try:
        # Ray reports a lost node on stdout, which would spoil the JSON.
        with (
            redirect_stdout(sys.stderr if as_json else sys.stdout),
            nullcontext() if cluster is None else connected(cluster) as sites,
        ):
            for model in models:
                if sites:
                    for variant in sites.options_to_tune(model, store):
                        show([search(variant)])
                    continue
                outcomes = list(map(search, options_to_tune(model, store, context, compare)))
                outcomes.sort(key=lambda outcome: -outcome.tuning.tokens_per_s)
                _tell_engines(replace(model, layers=None), outcomes[0], store)
                show(outcomes)
    except KeyboardInterrupt:
        click.echo("Interrupted. Finished trials are stored; run the same command to continue.", err=True)
        raise
    if as_json:
        print_json(results[0] | {"searches": results})


def _tell_engines(options: "Options", outcome: "TuneResult", store: "Store") -> None:
    """Have the daemon manage the model, and warn if this host's engines won't use the winner."""
    from kogtune.engine.tuning.usage_reports import write_for_tuning
    from kogtune.tuner.tune import engine_choice

    tuning = outcome.tuning
    if not options.rehearsal:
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


def _to_json(outcomes: list["TuneResult"], projected: bool) -> dict[str, object]:
    """Describe the first of one model's outcomes, which come fastest first."""
    outcome, tuning = outcomes[0], outcomes[0].tuning
    return {
        "model": tuning.model_name,
        "card": outcome.card,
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
        "confirmed": all(each.is_confirmed for each in outcomes),
        "trials": outcome.trials,
        "new_trials": outcome.new_trials,
        "backends": {each.tuning.key.backend: each.tuning.tokens_per_s for each in reversed(outcomes)},
        "compared": list(map(_summary, outcomes)),
    }


def _print(outcomes: list["TuneResult"], projected: bool, store: "Store", is_named: bool) -> None:
    outcome, tuning = outcomes[0], outcomes[0].tuning
    default = f"{tuning.default_tokens_per_s:,.1f}" if tuning.default_tokens_per_s else "failed"
    compared = (
        f"{each.tuning.key.backend} on {','.join(each.devices)}: {each.tuning.tokens_per_s:,.1f}"
        + ", projected" * projected
        for each in outcomes
    )
    print_fields(
        {
            "Model": f"{tuning.model_name} on {outcome.card}" if is_named else None,
            speed_label(projected): (
                f"{speed_at(tuning.tokens_per_s, tuning.context, tuning.key.max_batch)} (default: {default})"
            ),
            "Weights": weights_line(tuning.key.quantization, tuning.key.dtype),
            "Timed on": tuning.layers and f"{tuning.layers} of its layers",
            "Lanes": lanes_line(tuning.key.lanes, outcome.devices),
            "Config": f"{tuning.key.backend}: {settings(tuning.config)}",
            "Compared": "; ".join(compared) if len(outcomes) > 1 else None,
            "Result": _verdict(outcomes),
            "Trials": f"{outcome.trials} in all; this run: {settings(outcome.new_trials) or 'none'}",
            "Store": store.path,
        }
    )


def _verdict(outcomes: list["TuneResult"]) -> str:
    if not all(each.is_confirmed for each in outcomes):
        return "the budget ended before a winner was confirmed; run the same command to resume"
    return "a new config wins" if outcomes[0].promoted else "nothing beat the config in use by more than the noise"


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
