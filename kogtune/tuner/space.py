"""What to search for each backend: its legal range, pruned by the probes, and the configs to try first."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from kogtune.db.records import Parameters
from kogtune.engine.backends.base import Placement
from kogtune.engine.backends.hopper import HopperBackend
from kogtune.engine.backends.plain import TorchBackend
from kogtune.kernels.dimensions import power_of_two_above
from kogtune.kernels.hopper.config import CHOICES, program_choices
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
    dims, default = placement.spec.dims, asdict(HopperBackend.default_config(placement))
    widest = power_of_two_above(max(matrix.width for matrix in dims.matrices))
    programs = program_choices(dims, placement.device.hardware.units)
    can_split = max(programs) >= 2 * dims.heads
    choices = CHOICES | {
        "programs": programs,
        # Narrower tiles than these multiply the exchanges, and wider ones are all padding.
        "tile_width": tuple(
            width
            for width in CHOICES["tile_width"]
            if min(dims.hidden, 2048) <= 2 * width <= 2 * max(widest, 256)
        ),
        # Thresholds that the trials never reach can't be told apart.
        "split_positions": tuple(
            positions
            for positions in CHOICES["split_positions"]
            if (can_split and positions < context) or positions == default["split_positions"]
        ),
    }
    guess = dict(default)
    if isinstance(probes.bandwidth, Bandwidth) and probes.bandwidth.curve:
        knee = probes.bandwidth.knee()
        choices["in_flight_kib"] = tuple(
            kib for kib in CHOICES["in_flight_kib"] if 3 * knee <= 4 * kib <= 8 * knee
        )
        guess |= {
            "in_flight_kib": knee,
            "copy_kib": default["copy_kib"] if knee % default["copy_kib"] == 0 else 8,
        }
    if not isinstance(probes.sync, Skipped):
        costs = _exchange_costs(probes.sync, dims.hidden)
        choices["protocol"] = tuple(
            name for name, cost in costs.items() if cost <= _HOPELESS_RATIO * min(costs.values())
        )
        guess["protocol"] = min(costs, key=costs.__getitem__)
    is_legal = partial(HopperBackend.is_legal, placement=placement)
    return Space(choices, tuple(filter(is_legal, (guess, default, *_neighbours(guess, choices)))), is_legal)


def torch_space(placement: Placement, probes: Measurements, context: int) -> Space:
    spec, default = placement.spec, TorchBackend.default_config(placement)
    threads = (
        (default.threads,) if placement.device.is_gpu else thread_counts(placement.device.hardware.units)
    )
    best = default.threads
    if (
        not placement.device.is_gpu
        and isinstance(probes.bandwidth, Bandwidth)
        and not isinstance(probes.sync, Skipped)
    ):
        rates = dict(probes.bandwidth.curve)
        operations = _PARALLEL_OPERATIONS_PER_LAYER * spec.dims.layers
        token_us = {
            cost.participants: spec.weight_bytes / rates[cost.participants] / 1e3
            + operations * cost.latency_us
            for cost in probes.sync
        }
        threads = tuple(
            count for count, time in token_us.items() if time <= _HOPELESS_RATIO * min(token_us.values())
        )
        best = min(threads, key=token_us.__getitem__)
    dtypes = tuple(dict.fromkeys((spec.dtype, "float32")))
    guesses = ({"threads": best, "compute_dtype": dtype} for dtype in dtypes)
    is_legal = partial(TorchBackend.is_legal, placement=placement)
    return Space(
        {"threads": threads, "compute_dtype": dtypes},
        tuple(filter(is_legal, (*guesses, asdict(default)))),
        is_legal,
    )


SPACES = {HopperBackend.name: hopper_space, TorchBackend.name: torch_space}


def _exchange_costs(measured: tuple[SyncCost, ...], words: int) -> dict[str, float]:
    """Each protocol's cost at the measured payload nearest to `words`."""
    nearest = min((cost.words for cost in measured), key=lambda payload: abs(payload - words))
    return {cost.protocol: cost.latency_us for cost in measured if cost.words == nearest}


def _neighbours(config: Parameters, choices: Choices) -> Iterator[Parameters]:
    """One step along each axis, which shows the sampler early what each parameter does."""
    for name, values in choices.items():
        if config[name] in values:
            at = values.index(config[name])
            yield from (
                {**config, name: value} for value in values[max(at - 1, 0) : at + 2] if value != config[name]
            )
