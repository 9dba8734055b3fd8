"""What to search for each backend: its legal range, pruned by the probes, and the configs to try first."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from itertools import product
from typing import Any

from kogtune.db.records import Parameters
from kogtune.engine.backends.hopper import HopperBackend
from kogtune.engine.backends.portable import PortableBackend
from kogtune.engine.backends.torch_backend import TorchBackend
from kogtune.engine.backends.torch_config import thread_limit
from kogtune.engine.parallel.placement import Placement
from kogtune.kernels.common.parameters import WEIGHT_BYTES, cta_count_choices, may_relay
from kogtune.kernels.common.sync.routes import PAGE_WORDS
from kogtune.kernels.dimensions import power_of_two_above
from kogtune.kernels.hopper import config as hopper
from kogtune.kernels.portable import config as portable
from kogtune.probes.cpu import thread_counts
from kogtune.probes.results import Bandwidth, Latency, Locality, Measurements
from kogtune.tuner.prediction import cpu_token_times_us, exchange_costs_us
from kogtune.tuner.spreading import Reach

_HOPELESS_RATIO = 2.0  # a setting that a probe finds this much worse than the best isn't tried

Choices = Mapping[str, tuple[Any, ...]]


@dataclass(frozen=True)
class Space:
    choices: Choices  # numbers are in ascending order
    seeds: tuple[Parameters, ...]
    is_legal: Callable[[Parameters], bool]


def hopper_space(placement: Placement, probes: Measurements, context: int, reach: Reach | None = None) -> Space:
    default = asdict(HopperBackend.default_config(placement))
    choices, guess = _monokernel_start(HopperBackend.name, hopper.CHOICES, default, placement, probes, context, reach)
    choices["fold"] = choices["fold"] if default["fold"] else (False,)  # the default folds wherever that may pay
    choices |= _long_context_choices(placement, choices, default, context)
    default_tiles = dict(guess)  # with the exchange that the probes favour
    deep_streams: list[dict[str, Any]] = []
    if isinstance(probes.bandwidth, Bandwidth) and probes.bandwidth.curve:
        # Past the knee, bytes in flight buy little bandwidth and still delay the polls.
        knee, plateau = probes.bandwidth.reaches(0.95), probes.bandwidth.reaches(0.995)
        plateau = min(plateau, 3 * knee // 2)
        choices["in_flight_kib"] = tuple(kib for kib in choices["in_flight_kib"] if knee // 2 <= kib <= 2 * knee)
        choices["catch_up_kib"] = tuple(kib for kib in choices["catch_up_kib"] if knee <= kib <= 3 * knee)
        guess |= {"in_flight_kib": knee, "catch_up_kib": max(kib for kib in choices["catch_up_kib"] if kib <= plateau)}
        deep_streams += _deep_streams(default_tiles, choices, guess["catch_up_kib"])

    is_legal = partial(HopperBackend.is_legal, placement=placement)

    def made_legal(seed: dict[str, Any]) -> Parameters | None:
        """A step along one axis may need smaller copies."""
        variants = ({**seed, "copy_kib": kib} for kib in reversed(choices["copy_kib"]) if kib <= seed["copy_kib"])
        return next(filter(is_legal, variants), None)

    seeds = map(made_legal, (guess, default_tiles, default, *deep_streams, *neighbours(guess, choices)))
    return Space(choices, tuple(filter(None, seeds)), is_legal)


def _deep_streams(config: dict[str, Any], choices: Choices, plateau_kib: int) -> Iterator[dict[str, Any]]:
    """A large model polls seldom for the bytes that it reads, so the last of the bandwidth is worth the delay.

    That takes several changes at once, which single steps from the knee are slow to find.
    """
    in_flight = max(kib for kib in choices["in_flight_kib"] if kib <= plateau_kib)
    catch_up = next((kib for kib in choices["catch_up_kib"] if kib > in_flight), in_flight)
    for width in choices["tile_width"][-2:]:
        deep = config | {"tile_width": width, "in_flight_kib": in_flight, "catch_up_kib": catch_up}
        tile_kib = hopper.HopperConfig(**deep).tile_kib
        yield deep | {"ring_kib": max(kib for kib in choices["ring_kib"] if kib % tile_kib == 0)}


def _long_context_choices(placement: Placement, choices: Choices, default: Parameters, context: int) -> Choices:
    """Values on one side of the context decode the reply's end alike, so the default has one rival at most."""
    usual, starts = default["stream_positions"], choices["stream_positions"]
    last = context - 2  # the position whose step chooses the last token
    before, after = [at for at in starts if at <= last], [at for at in starts if at > last]
    if not HopperBackend.build(HopperBackend.default_config(placement), placement).plan.streamed_splits:
        return {"stream_positions": (usual,)}
    if not after:  # the context is always streamed
        return {"stream_positions": (usual,), "split_positions": (default["split_positions"],)}
    rivals = after[:1] if usual in before else before[-1:]
    return {"stream_positions": tuple(at for at in starts if at == usual or at in rivals)}


def portable_space(placement: Placement, probes: Measurements, context: int, reach: Reach | None = None) -> Space:
    default = PortableBackend.default_config(placement)
    choices, guess = _monokernel_start(
        PortableBackend.name, portable.CHOICES, asdict(default), placement, probes, context, reach
    )
    least_in_flight = 0.0
    if isinstance(probes.bandwidth, Bandwidth) and isinstance(probes.latency, Latency):
        # By Little's law, each SM needs this many bytes under way. Idle latency is low, so no winner is pruned.
        latency_ns = probes.latency.curve[-1].idle_ns.median
        needed = probes.bandwidth.read_gb_per_s * latency_ns / placement.device.hardware.units
        least_in_flight = min(needed, default.in_flight_bytes)

    def is_legal(parameters: Parameters) -> bool:
        if not PortableBackend.is_legal(parameters, placement):
            return False
        return PortableBackend.config_type(**parameters).in_flight_bytes >= least_in_flight  # type: ignore[arg-type]

    # One step along an axis halves or doubles the bytes in flight. These hold as many, in other shapes.
    axes = "warps", "tile_rows", "tile_width", "tiles_ahead"
    reshaped = (
        guess | dict(zip(axes, (warps, rows, width, ahead), strict=True))
        for warps, rows, width, ahead in product(*(choices[axis] for axis in axes))
        if rows <= 2 * warps and rows * width * ahead * WEIGHT_BYTES == default.in_flight_bytes
    )
    seeds = guess, asdict(default), *neighbours(guess, choices), *reshaped
    return Space(choices, tuple(filter(is_legal, seeds)), is_legal)


def _monokernel_start(
    kernel: str,
    legal: Choices,
    default: dict[str, Any],
    placement: Placement,
    probes: Measurements,
    context: int,
    reach: Reach | None,
) -> tuple[dict[str, tuple[Any, ...]], dict[str, Any]]:
    """The legal values, less those that can't matter for this model, context and card; and a first guess."""
    dims = placement.sharding.lane
    programs = cta_count_choices(dims, placement.lane_units) if placement.device.is_gpu else (default["programs"],)
    # Narrower tiles than these only multiply the polls, and wider ones are all padding.
    narrowest = min(dims.hidden // 2, 1024, default["tile_width"])
    widest = max(power_of_two_above(max(matrix.width for matrix in dims.matrices)), default["tile_width"])
    widths = (width for width in legal["tile_width"] if narrowest <= width <= widest)
    reached = context if max(programs) >= 2 * dims.heads else 0
    choices, guess = {**legal, "programs": programs}, dict(default)
    choices["tile_width"] = tuple(widths)
    choices["split_positions"] = tuple(
        at for at in legal["split_positions"] if at < reached or at == default["split_positions"]
    )
    choices["copies"] = _copies_worth_trying(probes)
    costs = {
        (protocol, copies): cost
        for copies in choices["copies"]
        for protocol, cost in exchange_costs_us(probes, kernel, copies).items()
    }
    if costs:
        choices["protocol"] = tuple(dict.fromkeys(protocol for protocol, _ in _worth_trying(costs)))
        guess["protocol"], guess["copies"] = min(costs, key=costs.__getitem__)
    return _with_lanes({name: choices[name] for name in default}, guess, placement, reach)


def _with_lanes(
    choices: Choices, guess: dict[str, Any], placement: Placement, reach: Reach | None
) -> tuple[dict[str, tuple[Any, ...]], dict[str, Any]]:
    """`reach` is that of the links between the placement's GPUs, if it has several."""
    sharding = placement.sharding
    collectives = choices["collective"] if may_relay(sharding) else (guess["collective"],)
    if reach:
        costs = reach.sum_costs_us(sharding)
        collectives, guess = _worth_trying(costs), guess | {"collective": min(costs, key=costs.__getitem__)}
    may_group = sharding.local_lanes > 1 and max(choices["copies"]) > 1
    return {**choices, "collective": collectives, "grouped": choices["grouped"] if may_group else (False,)}, guess


def torch_space(placement: Placement, probes: Measurements, context: int, reach: Reach | None = None) -> Space:
    spec, default = placement.spec, TorchBackend.default_config(placement)
    cores = placement.device.hardware.units
    most = min(thread_limit() or cores, cores)
    threads, best = (default.threads,) if placement.device.is_gpu else thread_counts(most), default.threads
    if not placement.device.is_gpu and (times := cpu_token_times_us(spec.weight_bytes, spec.dims, probes)):
        token_us = {min(count, most): sum(times[count]) for count in sorted(times, reverse=True)}
        threads = tuple(sorted(_worth_trying(token_us)))
        best = min(threads, key=token_us.__getitem__)
    dtypes = tuple(dict.fromkeys((spec.dtype, "float32")))
    guesses = ({"threads": best, "compute_dtype": dtype} for dtype in dtypes)

    def is_legal(config: Mapping[str, Any]) -> bool:
        return TorchBackend.is_legal(config, placement) and config["threads"] <= most

    return Space(
        {"threads": threads, "compute_dtype": dtypes}, tuple(filter(is_legal, (*guesses, asdict(default)))), is_legal
    )


SPACES = {HopperBackend.name: hopper_space, PortableBackend.name: portable_space, TorchBackend.name: torch_space}


def _worth_trying(costs: Mapping[Any, float]) -> tuple[Any, ...]:
    return tuple(setting for setting, cost in costs.items() if cost <= _HOPELESS_RATIO * min(costs.values()))


def _copies_worth_trying(probes: Measurements) -> tuple[int, ...]:
    """One for each chiplet too, if the probes saw some, and a page has a single home."""
    locality = probes.locality
    if isinstance(locality, Locality) and (locality.granule_bytes or 0) >= 4 * PAGE_WORDS:
        return 1, len(locality.groups)
    return (1,)


def neighbours(config: Mapping[str, Any], choices: Choices) -> Iterator[dict[str, Any]]:
    """One step along each axis, legal or not."""
    for name, values in choices.items():
        if config[name] in values:
            at = values.index(config[name])
            yield from ({**config, name: value} for value in values[max(at - 1, 0) : at + 2] if value != config[name])
