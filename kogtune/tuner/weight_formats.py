"""Compares a model's weight formats by the memory that each needs and by its predicted speed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from kogtune.db.store import Store
from kogtune.engine.loader.memory import longest_context, needed_bytes
from kogtune.engine.loader.rounding import rounded_spec
from kogtune.engine.loader.target import Target
from kogtune.engine.model.spec import ModelSpec
from kogtune.engine.tuning.selection import Tunings
from kogtune.kernels.formats import ROUNDED_FORMATS
from kogtune.probes.identity import total_bytes
from kogtune.probes.results import Measurements, Skipped
from kogtune.tuner.prediction import predict


@dataclass(frozen=True)
class FormatEstimate:
    """`kogtune lookup --json` prints these fields."""

    quantization: str | None
    quantize: str | None  # the value of `--quantize` that makes this format from a 16-bit checkpoint
    memory_bytes: int  # for each rank: its weights, the KV cache of one sequence at the context, and working space
    max_context: int  # the longest that fits if nothing else uses the device, or 0 if the model doesn't fit
    tokens_per_s: float | None  # predicted, with the config that an engine would use


def compare_formats(target: Target, store: Store, probes: Measurements | Skipped, context: int) -> list[FormatEstimate]:
    """Estimate the model in 16 bits, in each format of `--quantize`, and in its checkpoint's own if that is another."""
    placement = target.placement
    capacity, context = total_bytes(placement.device) // placement.crowding, min(context, placement.max_context)
    estimates = []
    for spec, quantize in _formats(placement.spec):
        placed = replace(placement, spec=spec)
        if placed.sharding.problem() or target.backend.unsupported(placed):
            continue
        options = replace(target.options, quantize=quantize)
        variant = replace(target, placement=placed, options=options, candidates=(target.backend,), pool=())
        prediction = predict(variant, Tunings(variant, store).choose(context).config, probes, context)
        copied = target.backend.copied_bytes(spec, placed.device)
        estimates.append(
            FormatEstimate(
                quantization=variant.key(context).quantization,
                quantize=quantize,
                memory_bytes=needed_bytes(placed.with_smallest_pools, copied, context),
                max_context=longest_context(replace(placed, free_bytes=capacity), copied),
                tokens_per_s=None if isinstance(prediction, Skipped) else prediction.tokens_per_s,
            )
        )
    return sorted(estimates, key=lambda estimate: -estimate.memory_bytes)


def _formats(own: ModelSpec) -> Iterator[tuple[ModelSpec, str | None]]:
    plain = own.with_formats({})
    usual = [(plain, None), *((rounded_spec(plain, kind), kind) for kind in ROUNDED_FORMATS)]
    yield from usual
    if all(spec != own for spec, _ in usual):
        yield own, None
