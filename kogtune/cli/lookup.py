"""`kogtune lookup`: shows the config that an engine would use, and its measured and predicted speed."""

from dataclasses import asdict
from typing import TYPE_CHECKING

import click

from kogtune.cli.options import with_max_batch, with_model, with_store
from kogtune.cli.output import lanes_line, print_fields, print_json, settings, speed_at, weights_line

if TYPE_CHECKING:
    from kogtune.db.records import Tuning
    from kogtune.db.store import Store
    from kogtune.engine.loader.target import Options, Target
    from kogtune.probes.results import Skipped
    from kogtune.tuner.prediction import Prediction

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

    This also shows the measured speed, and the speed that the probes predict. It loads no weights.
    """
    from kogtune.engine.loader.target import resolve
    from kogtune.engine.tuning.selection import Tunings
    from kogtune.probing import stored
    from kogtune.tuner.prediction import predict

    tunings = Tunings(resolve(options, check_memory=False), store)
    target, choice = tunings.target, tunings.choose(context)
    key, backend, config = target.key(context), target.backend.name, asdict(choice.config)
    prediction = predict(target, choice.config, stored(target.placement.device, store), context)
    if as_json:
        found = {"source": choice.source, "reason": choice.reason, "backend": backend, "config": config}
        placed = {"devices": target.placement.addresses, "max_batch": target.placement.max_batch}
        print_json(found | placed | {"quantization": key.quantization, "prediction": asdict(prediction)})
        return
    print_fields(
        {
            "Source": choice.source,
            "Reason": choice.reason,
            "Weights": weights_line(key.quantization, key.dtype),
            "Lanes": lanes_line(target.placement.lanes_key, target.placement.addresses),
            "Config": f"{backend}: {settings(config)}",
            "Measured": choice.tuning and _measured(choice.tuning, is_here=choice.source == "tuned"),
            "Predicted": _describe(prediction, min(context, target.placement.max_context), target),
        }
    )


def _describe(prediction: "Prediction | Skipped", context: int, target: "Target") -> str:
    from kogtune.probes.results import Skipped

    if isinstance(prediction, Skipped):
        return f"no prediction: {prediction.reason}"
    unit = "step" if target.tuned_batch > 1 else "token"
    routing = f", waiting for routers {prediction.routing_us:,.0f}" if prediction.routing_us else ""
    if target.placement.spec.dims.experts:
        caveat = "; a projection, fitted to only one mixture of experts"
    elif target.placement.spec.dims.packed:
        caveat = "; a projection, not fitted to quantised weights"
    elif target.tuned_batch > 1:
        caveat = "; a projection, not fitted to the batched kernel"
    else:
        caveat = "" if target.placement.device.is_hopper else "; a projection, checked only on Hopper"
    return (
        f"{speed_at(prediction.tokens_per_s, context, target.tuned_batch)}, limited by {_LIMITS[prediction.limit]} "
        f"(microseconds per {unit}: weights {prediction.stream_us:,.0f}, KV cache {prediction.attention_us:,.0f}, "
        f"sync {prediction.sync_us:,.0f}{routing}){caveat}"
    )


def _measured(tuning: "Tuning", is_here: bool) -> str:
    layers = f" on {tuning.layers} of its layers" if tuning.layers else ""
    elsewhere = "" if is_here else " under other conditions (see Reason)"
    return (
        f"{speed_at(tuning.tokens_per_s, tuning.context, tuning.key.max_batch)}{layers}, when it was tuned{elsewhere}"
    )
