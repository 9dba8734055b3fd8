"""What to search for each backend: its legal range, pruned by the probes, and the configs to try first."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, fields
from functools import partial
from typing import Any

from kogtune.db.records import Parameters
from kogtune.engine.backends.base import Placement
from kogtune.engine.backends.hopper import HopperBackend
from kogtune.engine.backends.plain import TorchBackend
from kogtune.kernels.dimensions import power_of_two_above
from kogtune.kernels.common.parameters import program_choices
from kogtune.kernels.hopper.config import CHOICES, HopperConfig
from kogtune.probes.cpu import thread_counts
from kogtune.probes.results import Bandwidth, Measurements, Skipped, SyncCost

_HOPELESS_RATIO = 2.0  # a setting that a probe finds this much worse than the best isn't tried
_PARALLEL_OPERATIONS_PER_LAYER = 5  # four products and attention

Choices = Mapping[str, tuple[Any, ...]]


@dataclass(frozen=True)
class Space:
    choices: Choices  # numbers are in ascending order
    seeds: tuple[Parameters, ...]
    is_legal: Callable[[Parameters], bool]


def hopper_space(placement: Placement, probes: Measurements, context: int) -> Space:
    default = asdict(HopperBackend.default_config(placement))
    choices, guess = _hopper_choices(placement, context, default["split_positions"]), dict(default)
    if isinstance(probes.bandwidth, Bandwidth) and probes.bandwidth.curve:
        # Past the knee, bytes in flight buy little bandwidth and still delay the polls.
        knee, plateau = probes.bandwidth.reaches(0.95), probes.bandwidth.reaches(0.995)
        plateau = min(plateau, 3 * knee // 2)
        choices["in_flight_kib"] = tuple(kib for kib in CHOICES["in_flight_kib"] if knee // 2 <= kib <= 3 * knee // 2)
        choices["catch_up_kib"] = tuple(kib for kib in CHOICES["catch_up_kib"] if knee <= kib <= 2 * knee)
        guess |= {"in_flight_kib": knee, "catch_up_kib": max(kib for kib in choices["catch_up_kib"] if kib <= plateau)}
    if not isinstance(probes.sync, Skipped):
        costs = _exchange_costs(probes.sync, placement.spec.dims.hidden)
        choices["protocol"] = _worth_trying(costs)
        guess["protocol"] = min(costs, key=costs.__getitem__)

    is_legal = partial(HopperBackend.is_legal, placement=placement)

    def made_legal(seed: dict[str, Any]) -> Parameters | None:
        """A step along one axis may need smaller copies."""
        variants = ({**seed, "copy_kib": kib} for kib in reversed(CHOICES["copy_kib"]) if kib <= seed["copy_kib"])
        return next(filter(is_legal, variants), None)

    seeds = map(made_legal, (guess, default, *neighbours(guess, choices)))
    return Space(choices, tuple(filter(None, seeds)), is_legal)


def _hopper_choices(placement: Placement, context: int, default_split: int) -> dict[str, tuple[Any, ...]]:
    """The legal values, less those that can't matter for this model and context."""
    dims = placement.spec.dims
    programs = program_choices(dims, placement.device.hardware.units)
    # Narrower tiles than these only multiply the polls, and wider ones are all padding.
    narrowest = min(dims.hidden // 2, 1024)
    widest = max(power_of_two_above(max(matrix.width for matrix in dims.matrices)), 256)
    reached = context if max(programs) >= 2 * dims.heads else 0
    choices = CHOICES | {
        "programs": programs,
        "tile_width": tuple(width for width in CHOICES["tile_width"] if narrowest <= width <= widest),
        "split_positions": tuple(at for at in CHOICES["split_positions"] if at < reached or at == default_split),
    }
    return {field.name: choices[field.name] for field in fields(HopperConfig)}


def torch_space(placement: Placement, probes: Measurements, context: int) -> Space:
    spec, default = placement.spec, TorchBackend.default_config(placement)
    threads = (default.threads,) if placement.device.is_gpu else thread_counts(placement.device.hardware.units)
    best = default.threads
    if not placement.device.is_gpu and isinstance(probes.bandwidth, Bandwidth) and not isinstance(probes.sync, Skipped):
        rates = dict(probes.bandwidth.curve)
        operations = _PARALLEL_OPERATIONS_PER_LAYER * spec.dims.layers
        token_us = {
            cost.participants: spec.weight_bytes / rates[cost.participants] / 1e3 + operations * cost.latency_us
            for cost in probes.sync
        }
        threads = _worth_trying(token_us)
        best = min(threads, key=token_us.__getitem__)
    dtypes = tuple(dict.fromkeys((spec.dtype, "float32")))
    guesses = ({"threads": best, "compute_dtype": dtype} for dtype in dtypes)
    is_legal = partial(TorchBackend.is_legal, placement=placement)
    return Space(
        {"threads": threads, "compute_dtype": dtypes}, tuple(filter(is_legal, (*guesses, asdict(default)))), is_legal
    )


SPACES = {HopperBackend.name: hopper_space, TorchBackend.name: torch_space}


def _worth_trying(costs: Mapping[Any, float]) -> tuple[Any, ...]:
    return tuple(setting for setting, cost in costs.items() if cost <= _HOPELESS_RATIO * min(costs.values()))


def _exchange_costs(measured: tuple[SyncCost, ...], words: int) -> dict[str, float]:
    """Each protocol's cost at the measured payload nearest to `words`."""
    nearest = min((cost.words for cost in measured), key=lambda payload: abs(payload - words))
    return {cost.protocol: cost.latency_us for cost in measured if cost.words == nearest}


def neighbours(config: Mapping[str, Any], choices: Choices) -> Iterator[dict[str, Any]]:
    """One step along each axis, legal or not."""
    for name, values in choices.items():
        if config[name] in values:
            at = values.index(config[name])
            yield from ({**config, name: value} for value in values[max(at - 1, 0) : at + 2] if value != config[name])
