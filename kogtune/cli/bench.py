"""`kogtune bench`: times decoding and prints the figures."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from kogtune.cli.options import max_batch_option, with_model, with_rehearsal, with_store
from kogtune.cli.output import lanes_line, print_fields, print_json, print_tables, settings, speed_label, weights_line

if TYPE_CHECKING:
    from kogtune.db.store import Store
    from kogtune.engine.loader.target import Options
    from kogtune.report.table import Table

_TRACE_FILE = "kogtune-trace.json"
_PARTS = {"weights_us": "Waiting for weights", "peers_us": "Waiting for peers", "computing_us": "Computing"}


@click.command()
@with_model
@with_rehearsal
@click.option(
    "--prompt-tokens", type=click.IntRange(min=1), default=32, show_default=True, metavar="N", help="Prompt length."
)
@click.option(
    "--new-tokens", type=click.IntRange(min=2), default=128, show_default=True, metavar="N", help="Reply length."
)
@click.option(
    "--runs", type=click.IntRange(min=1), default=5, show_default=True, metavar="N", help="Warm runs to time."
)
@click.option(
    "--batch",
    type=click.IntRange(min=1),
    default=1,
    show_default=True,
    metavar="N",
    help="Requests to submit at once. --max-batch defaults to this, as far as its limit.",
)
@max_batch_option(default=None)
@click.option("--baseline", is_flag=True, help="Also time transformers, under torch.compile and a CUDA graph.")
@click.option(
    "--placement",
    is_flag=True,
    help="Also time the polled buffers placed near each chiplet, far from it, and unplaced.",
)
@click.option("--trace", is_flag=True, help="Also time each phase inside the kernel, and write a trace for Perfetto.")
@click.option("-o", "--output", metavar="FILE", help=f"The file for --trace.  [default: {_TRACE_FILE}]")
@with_store
def bench(
    options: "Options",
    prompt_tokens: int,
    new_tokens: int,
    runs: int,
    batch: int,
    max_batch: int | None,
    baseline: bool,
    placement: bool,
    trace: bool,
    output: str | None,
    store: "Store",
    as_json: bool,
) -> None:
    """Time MODEL's decoding.

    The speed is compared with the memory bandwidth measured in the same run.
    """
    from kogtune.bench.run import bench as run
    from kogtune.bench.workload import Workload
    from kogtune.engine.tuning.device_locks import loading
    from kogtune.kernels.paging import MAX_BATCH

    if baseline and options.rehearsal:
        raise click.UsageError("--baseline is measured on one GPU, so it can't be compared with a projection")
    if baseline and batch > 1:
        raise click.UsageError("--baseline times one request, so it can't go with --batch")
    if output is not None and not trace:
        raise click.UsageError("--output goes with --trace")
    trace_path = _checked_path(_TRACE_FILE if output is None else output, store) if trace else None
    options = replace(options, max_batch=max_batch or min(batch, MAX_BATCH))
    # Block daemon jobs for the whole run, because the bandwidth and the baseline are timed after the engine is freed.
    with loading(store.folder):
        result = run(options, store, Workload(prompt_tokens, new_tokens), runs, baseline, placement, trace_path, batch)
    if as_json:
        print_json(result)
    else:
        print_fields(_describe(result))
        if trace and "phases" in result["trace"]:
            click.echo()
            print_tables("Inside the kernel", [_breakdown(result["trace"], result["request_tokens_per_s"])])


def _checked_path(output: str, store: "Store") -> Path:
    from kogtune.engine.errors import KogtuneError
    from kogtune.outputs import output_path

    try:
        return output_path(output, store)
    except KogtuneError as error:
        raise click.UsageError(f"{error} with -o") from None


def _breakdown(trace: dict[str, Any], tokens_per_s: float) -> "Table":
    """Return the table of each phase's time in a trace."""
    from kogtune.report.table import Table

    parts = trace["phases"]["all"]
    token_us = sum(parts.values())
    rows = [
        [
            name,
            *(f"{us:,.1f}" for us in (*times.values(), sum(times.values()))),
            f"{sum(times.values()) / token_us:.1%}",
            f"{trace['weight_bytes'][name] / 1e6:,.1f}" if name in trace["weight_bytes"] else "",
        ]
        for name, times in trace["phases"].items()
    ]
    notes = [
        f"These are means over all CTAs and {trace['steps']} of the steps. "
        f"Without tracing, a token takes {1e6 / tokens_per_s:,.1f} microseconds."
    ]
    if "weights_us" in parts:
        notes.append("At a long context, the wait for weights includes the wait for streamed KV.")
    else:
        notes.append("This kernel waits for weights inside its GEMVs, so that wait counts as computing.")
    columns = "Phase", *(_PARTS[part] for part in parts), "In all", "Share", "Weights, MB"
    return Table("Microseconds a token", columns, rows, notes)


def _describe(result: dict[str, Any]) -> dict[str, object]:
    """Return the labelled lines that summarise a bench result."""

    def line(template: str, needs: str = "model") -> str | None:
        """Fill `template` from the result, or return None if the result has no value for `needs`."""
        return template.format_map(result | gigabytes) if result[needs] else None

    gigabytes = {name.replace("bytes", "gb"): (value or 0) / 1e9 for name, value in result.items() if "bytes" in name}
    speed, runs, baseline = result["tokens_per_s"], result["runs"], result["baseline"]
    limit = " (max_batch {max_batch})" * (result["max_batch"] != result["batch"])
    if baseline and "tokens_per_s" in baseline:
        ratio = speed / baseline["tokens_per_s"]
        baseline = f"{baseline['tokens_per_s']:,.1f} tokens/s ({baseline['method']}); kogtune is {ratio:.2f} times that"
    elif baseline:
        baseline = baseline["reason"]
    if placement := result["placement"]:
        placement = placement.get("reason") or ", ".join(f"{name} {rate:,.1f}" for name, rate in placement.items())
    return {
        "Model": f"{result['model']}, {result['dtype']}{', random weights' * result['random_weights']}",
        "Weights": weights_line(result["quantization"], result["dtype"]),
        "Request": line("{prompt_tokens:,} tokens in, {new_tokens:,} out, batch {batch}" + limit + ", greedy"),
        "Device": result["device"] + (line(", driver {driver}", "driver") or ""),
        "Lanes": lanes_line(result["lanes"], result["devices"]),
        "Conditions": settings(result["conditions"]) or None,
        "Config": f"{result['backend']}, {result['config_source']}: {settings(result['config'])}",
        speed_label(result["projection"]): (
            f"{speed:,.1f} tokens/s (median of {len(runs)}: {min(runs):,.1f} to {max(runs):,.1f})"
        ),
        "Each request": line("{request_tokens_per_s:,.1f} tokens/s") if result["batch"] > 1 else None,
        "Experts": line("{experts_per_step:.3g} of each layer's {experts} are read in a step", "experts"),
        "Read": line("{gb_per_token:.3f} GB a token" + " by this GPU" * result["projection"]),
        "Ceiling": line("{ceiling_fraction:.1%} of {ceiling_gb_per_s:,.1f} GB/s", "ceiling_fraction") or "not measured",
        "First token": line(
            "{first_token_ms:,.1f} ms ({cold_first_token_ms:,.0f} ms for the first request)", "first_token_ms"
        ),
        "Startup": line(
            "{ready_s:.2f} s with loading, of which lookup {lookup_ms:.0f} ms and mapping {mapping_ms:.0f} ms"
        ),
        "GPU memory": line(
            "{peak_gpu_gb:.3f} GB at peak; weights {weight_gb:.3f}, cache {cache_gb:.3f}", "peak_gpu_bytes"
        ),
        "Baseline": baseline,
        "Placement": placement and "projected: " * result["projection"] + placement,
        "Trace": result["trace"] and (result["trace"].get("reason") or result["trace"]["path"]),
    }
