"""`kogtune bench`: times decoding and prints the figures."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from kogtune.cli.options import max_batch_option, with_model, with_rehearsal, with_speculation, with_store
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
@with_speculation()
@click.option(
    "--prompts",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Time replies to these prompts, of up to --new-tokens: one on each line, or JSON in a .json or .jsonl file.",
)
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
    prompts: Path | None,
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
    if prompts:
        return _bench_prompts(options, prompts, new_tokens, runs, store, as_json)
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


def _bench_prompts(options: "Options", path: Path, new_tokens: int, runs: int, store: "Store", as_json: bool) -> None:
    from kogtune.bench.prompts import read_prompts
    from kogtune.bench.replies import bench_prompts
    from kogtune.engine.tuning.device_locks import loading

    for name in ("prompt_tokens", "batch", "baseline", "placement", "trace", "rehearse_lanes"):
        if click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT:
            raise click.UsageError(f"--{name.replace('_', '-')} is for a random prompt, so it can't go with --prompts")
    prompts = read_prompts(path)
    with loading(store.folder):
        result = bench_prompts(options, store, prompts, new_tokens, runs)
    if as_json:
        print_json(result)
        return
    loops = "; {loops} left out for looping" * bool(result["loops"])
    replies = "{prompts}, greedy, of up to {new_tokens:,} tokens; {reply_tokens:,} tokens timed" + loops
    speed = "{tokens_per_s:,.1f} tokens/s" if result["tokens_per_s"] else "not measured"
    lines = {"Replies": replies.format_map(result), "Speed": speed.format_map(result), "Drafts": _drafts_line(result)}
    print_fields(_describe_model(result) | _describe_setup(result) | lines)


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
    request = line("{prompt_tokens:,} tokens in, {new_tokens:,} out, batch {batch}" + limit + ", greedy")
    return {
        **_describe_model(result),
        "Request": request,
        **_describe_setup(result),
        speed_label(result["projection"]): (
            f"{speed:,.1f} tokens/s (median of {len(runs)}: {min(runs):,.1f} to {max(runs):,.1f})"
        ),
        "Each request": line("{request_tokens_per_s:,.1f} tokens/s") if result["batch"] > 1 else None,
        "Drafts": _drafts_line(result),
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


def _describe_model(result: dict[str, Any]) -> dict[str, object]:
    return {
        "Model": f"{result['model']}, {result['dtype']}{', random weights' * result['random_weights']}",
        "Weights": weights_line(result["quantization"], result["dtype"]),
    }


def _describe_setup(result: dict[str, Any]) -> dict[str, object]:
    return {
        "Device": result["device"] + (f", driver {result['driver']}" if result["driver"] else ""),
        "Lanes": lanes_line(result["lanes"], result["devices"]),
        "Conditions": settings(result.get("conditions", {})) or None,
        "Config": f"{result['backend']}, {result['config_source']}: {settings(result['config'])}",
    }


def _drafts_line(result: dict[str, Any]) -> str | None:
    if not (drafts := result["drafts"]):
        return None
    if "speedup" in drafts:
        line = "{speedup:.2f} times the {plain_tokens_per_s:,.1f} tokens/s without; {tokens_per_step:.2f} tokens a step"
        line += ", {acceptance:.0%} accepted" * (drafts["acceptance"] is not None)
        line += "; {changed_replies} replies CHANGED" * bool(drafts["changed_replies"])
    elif "step_ms" in drafts:
        line = (
            "a step with {drafted} takes {step_ms:.3f} ms, or {plain_steps:.3f} plain steps; the speed is without them"
        )
    else:
        line = "not timed, as {reason}"
    return f"{result['speculate']}: {line.format_map(drafts)}"
