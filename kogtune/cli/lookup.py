"""`kogtune lookup`: shows the config that an engine would use, and its measured and predicted speed."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from kogtune.cli.options import with_max_batch, with_model, with_store
from kogtune.cli.output import lanes_line, print_fields, print_json, print_table, settings, speed_at, weights_line

if TYPE_CHECKING:
    from kogtune.db.records import Tuning
    from kogtune.db.store import Store
    from kogtune.engine.loader.target import Options, Target
    from kogtune.probes.results import Skipped
    from kogtune.report.table import Table
    from kogtune.tuner.prediction import Prediction
    from kogtune.tuner.weight_formats import FormatEstimate

_LIMITS = {"stream": "memory bandwidth", "sync": "synchronisation"}


@click.command()
@with_model
@with_max_batch()
@click.option(
    "--context", type=click.IntRange(min=1), default=1, metavar="N", help="Tokens of prompt and reply together."
)
@with_store
def lookup(options: "Options", context: int, store: "Store", as_json: bool) -> None:
    """Show which config an engine would use for MODEL, and why.

    This also shows the measured speed, the speed that the probes predict, and the memory and speed of each weight
    format. It loads no weights.
    """
    from kogtune.engine.loader.target import resolve
    from kogtune.engine.tuning.selection import Tunings
    from kogtune.probing import stored
    from kogtune.tuner.prediction import predict
    from kogtune.tuner.weight_formats import compare_formats

    tunings = Tunings(resolve(options, check_memory=False), store)
    target, choice = tunings.target, tunings.choose(context)
    key, backend, config = target.key(context), target.backend.name, asdict(choice.config)
    probes = stored(target.placement.device, store)
    prediction = predict(target, choice.config, probes, context)
    formats = compare_formats(target, store, probes, context)
    if as_json:
        found = {"source": choice.source, "reason": choice.reason, "backend": backend, "config": config}
        placed = {"devices": target.placement.addresses, "max_batch": target.placement.max_batch}
        estimated = {"prediction": asdict(prediction), "formats": list(map(asdict, formats))}
        print_json(found | placed | {"quantization": key.quantization} | estimated)
        return
    reached = min(context, target.placement.max_context)
    print_fields(
        {
            "Source": choice.source,
            "Reason": choice.reason,
            "Weights": weights_line(key.quantization, key.dtype),
            "Lanes": lanes_line(target.placement.lanes_key, target.placement.addresses),
            "Config": f"{backend}: {settings(config)}",
            "Measured": choice.tuning and _measured(choice.tuning, is_here=choice.source == "tuned"),
            "Predicted": _describe(prediction, reached, target),
        }
    )
    print_table(_formats_table(formats, reached, target))


def _formats_table(formats: "list[FormatEstimate]", context: int, target: "Target") -> "Table":
    from kogtune.report.table import NO_FIGURE, Table

    def row(estimate: "FormatEstimate") -> list[str]:
        unrounded = "this checkpoint" if estimate.quantization else "a 16-bit checkpoint"
        return [
            estimate.quantization or target.placement.spec.dtype,
            f"--quantize {estimate.quantize}" if estimate.quantize else unrounded,
            f"{estimate.memory_bytes / 2**30:.1f}",
            f"{estimate.max_context:,}" if estimate.max_context else "doesn't fit",
            f"{estimate.tokens_per_s:,.0f}" if estimate.tokens_per_s else NO_FIGURE,
        ]

    memory = "GiB for each rank" if target.placement.sharding.ranks > 1 else "GiB"
    columns = "Weights", "From", memory, "Longest context", "Predicted tokens/s"
    notes = ["The speeds are predictions, and rounding costs accuracy."]
    return Table(f"Weight formats, at context {context:,}", columns, list(map(row, formats)), notes, labels=2)


def _describe(prediction: "Prediction | Skipped", context: int, target: "Target") -> str:
    from kogtune.probes.results import Skipped

    if isinstance(prediction, Skipped):
        return f"no prediction: {prediction.reason}"
    unit = "step" if target.tuned_batch > 1 else "token"
    routing = f", waiting for routers {prediction.routing_us:,.0f}" if prediction.routing_us else ""
    stalls = f", stalls {prediction.stall_us:,.0f}" if prediction.stall_us else ""
    caveat = "" if target.placement.device.is_hopper else "; a projection, checked only on Hopper"
    return (
        f"{speed_at(prediction.tokens_per_s, context, target.tuned_batch)}, limited by {_LIMITS[prediction.limit]} "
        f"(microseconds per {unit}: weights {prediction.stream_us:,.0f}, KV cache {prediction.attention_us:,.0f}, "
        f"sync {prediction.sync_us:,.0f}{routing}{stalls}){caveat}"
    )


def _measured(tuning: "Tuning", is_here: bool) -> str:
    layers = f" on {tuning.layers} of its layers" if tuning.layers else ""
    elsewhere = "" if is_here else " under other conditions (see Reason)"
    return (
        f"{speed_at(tuning.tokens_per_s, tuning.context, tuning.key.max_batch)}{layers}, when it was tuned{elsewhere}"
    )
