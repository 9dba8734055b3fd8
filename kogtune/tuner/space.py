"""Builds each backend's search space: its legal values, pruned with the probes, and the configs to try first."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import product
from typing import Any

from kogtune.db.records import Parameters
from kogtune.engine.backends.hopper import HopperBackend
from kogtune.engine.backends.monokernel import MonokernelBackend
from kogtune.engine.backends.portable import PortableBackend
from kogtune.engine.backends.torch_backend import TorchBackend
from kogtune.engine.backends.torch_config import thread_limit
from kogtune.engine.model.spec import DTYPE_BYTES
from kogtune.engine.parallel.placement import Placement
from kogtune.kernels.common.parameters import WEIGHT_BYTES, allows_two_shot, cta_count_choices
from kogtune.kernels.dimensions import power_of_two_above
from kogtune.kernels.hardware import MMA_ROWS, PAGE_WORDS
from kogtune.kernels.hopper import config as hopper
from kogtune.kernels.portable import config as portable
from kogtune.probes.cpu import thread_counts
from kogtune.probes.results import Bandwidth, Latency, Locality, Measurements
from kogtune.tuner.multi_gpu import LinkCost
from kogtune.tuner.prediction import cpu_token_times_us, exchange_costs_us

_PRUNE_RATIO = 2.0  # a setting that a probe finds this much worse than the best isn't tried

Choices = Mapping[str, tuple[Any, ...]]


@dataclass(frozen=True)
class Space:
    """The values to search for each parameter, the configs to try first (`seeds`), and the test of a legal config."""

    choices: Choices  # numbers are in ascending order
    seeds: tuple[Parameters, ...]
    is_legal: Callable[[Parameters], bool]


def hopper_space(placement: Placement, probes: Measurements, context: int, link: LinkCost | None = None) -> Space:
    """Return the Hopper kernel's space. The probed bandwidth curve limits the bytes that TMA keeps in flight."""
    default = asdict(HopperBackend.default_config(placement))
    choices, guess = _monokernel_start(HopperBackend, hopper.CHOICES, default, placement, probes, context, link)
    if HopperBackend.batch_rows(placement) == 1:
        choices |= _one_row_hopper_choices(choices, HopperBackend.default_config(placement), placement)
    else:
        choices |= _batched_hopper_choices(choices, default, placement)
    default_tiles = dict(guess)  # the default config, with the exchange settings that the probes favour
    large_model_seeds: list[dict[str, Any]] = []
    if isinstance(probes.bandwidth, Bandwidth) and probes.bandwidth.curve:
        # Past the knee of the curve, more bytes in flight add little bandwidth but still slow down the polls.
        knee, plateau = probes.bandwidth.reaches(0.95), probes.bandwidth.reaches(0.995)
        plateau = min(plateau, 3 * knee // 2)
        choices["in_flight_kib"] = tuple(kib for kib in choices["in_flight_kib"] if knee // 2 <= kib <= 2 * knee)
        choices["catch_up_kib"] = tuple(kib for kib in choices["catch_up_kib"] if knee <= kib <= 3 * knee)
        guess |= {"in_flight_kib": knee, "catch_up_kib": max(kib for kib in choices["catch_up_kib"] if kib <= plateau)}
        large_model_seeds += _full_bandwidth_seeds(default_tiles, choices, guess["catch_up_kib"])

    is_legal = partial(HopperBackend.is_legal, placement=placement)

    def made_legal(seed: dict[str, Any]) -> Parameters | None:
        """Return `seed`, with a smaller `copy_kib` if it needs one to be legal, or None if that doesn't help."""
        variants = ({**seed, "copy_kib": kib} for kib in reversed(choices["copy_kib"]) if kib <= seed["copy_kib"])
        return next(filter(is_legal, variants), None)

    seeds = map(made_legal, (guess, default_tiles, default, *large_model_seeds, *neighbours(guess, choices)))
    return Space(choices, tuple(filter(None, seeds)), is_legal)


def _full_bandwidth_seeds(config: dict[str, Any], choices: Choices, plateau_kib: int) -> Iterator[dict[str, Any]]:
    """Yield seeds for large models, with the largest ring and enough bytes in flight for the full bandwidth.

    A large model polls seldom for the bytes that it reads, so the last of the bandwidth is worth slower polls. Getting
    there takes several changes at once, which single steps from the knee are slow to find.
    """
    in_flight = max(kib for kib in choices["in_flight_kib"] if kib <= plateau_kib)
    catch_up = next((kib for kib in choices["catch_up_kib"] if kib > in_flight), in_flight)
    for width in choices["tile_width"][-2:]:
        deep = config | {"tile_width": width, "in_flight_kib": in_flight, "catch_up_kib": catch_up}
        tile_kib = hopper.HopperConfig(**deep).tile_kib
        yield deep | {"ring_kib": max(kib for kib in choices["ring_kib"] if kib % tile_kib == 0)}


def _stream_starts(starts: tuple[int, ...], usual: int, context: int) -> tuple[int, ...]:
    """Return the choices of `stream_positions` that make a difference to the timed reply.

    All values on the same side of the context decode the end of the reply in the same way, so at most one value from
    the other side is tried besides the default.
    """
    last = context - 2  # the position whose step chooses the last token
    before, after = [at for at in starts if at <= last], [at for at in starts if at > last]
    others = after[:1] if usual in before else before[-1:]
    return tuple(at for at in starts if at == usual or at in others)


def _one_row_hopper_choices(choices: Choices, default: hopper.HopperConfig, placement: Placement) -> Choices:
    """Leave out folding and preloading if they would apply to none of the model's matrices."""
    folded = HopperBackend.build(replace(default, fold=True), placement).plan
    preloaded = HopperBackend.build(replace(default, fold=False, preload=True), placement).plan
    applies = {"fold": folded.is_folded, "preload": any(matrix.preloaded for matrix in preloaded.matrices)}
    return {name: choices[name] if does else (False,) for name, does in applies.items()}


def _batched_hopper_choices(choices: Choices, default: Parameters, placement: Placement) -> Choices:
    """Return the choices that differ in the batched build, whose tiles have 16 rows and whose KV is always streamed.

    The weights' formats decide which tile widths it can run, and how much of the shared memory the ring may have.
    """
    axes = "warps", "tile_width", "ring_kib"
    tiles = (dict(zip(axes, values, strict=True)) for values in product(*(choices[axis] for axis in axes)))
    least_in_flight = dict.fromkeys(("copy_kib", "in_flight_kib", "catch_up_kib"), min(choices["in_flight_kib"]))
    legal = [tile for tile in tiles if HopperBackend.is_legal({**default, **least_in_flight, **tile}, placement)]
    return {
        **{axis: tuple(sorted({tile[axis] for tile in legal})) for axis in axes},
        **{unused: (default[unused],) for unused in ("fold", "preload", "keys_per_thread")},
    }


def portable_space(placement: Placement, probes: Measurements, context: int, link: LinkCost | None = None) -> Space:
    """Return the portable kernel's space, without the configs that keep too few bytes in flight."""
    default = PortableBackend.default_config(placement)
    choices, guess = _monokernel_start(
        PortableBackend, portable.CHOICES, asdict(default), placement, probes, context, link
    )
    if PortableBackend.batch_rows(placement) > 1:
        choices["tile_rows"] = tuple(rows for rows in choices["tile_rows"] if rows >= MMA_ROWS)
        choices["double_buffer"] = (False,)
        choices["keys_per_thread"] = tuple(it for it in choices["keys_per_thread"] if it <= portable.MOST_TILE_KEYS)
    min_in_flight = 0.0
    if isinstance(probes.bandwidth, Bandwidth) and isinstance(probes.latency, Latency):
        # By Little's law, each SM needs this many bytes in flight. The idle latency gives a low, and so safe, bound.
        latency_ns = probes.latency.curve[-1].idle_ns.median
        needed = probes.bandwidth.read_gb_per_s * latency_ns / placement.device.hardware.units
        min_in_flight = min(needed, default.in_flight_bytes)

    def is_legal(parameters: Parameters) -> bool:
        if not PortableBackend.is_legal(parameters, placement):
            return False
        return PortableBackend.config_type(**parameters).in_flight_bytes >= min_in_flight  # type: ignore[arg-type]

    # A step in one parameter halves or doubles the bytes in flight. These seeds keep the default's, in other shapes.
    axes = "warps", "tile_rows", "tile_width", "tiles_ahead"
    reshaped = (
        guess | dict(zip(axes, (warps, rows, width, ahead), strict=True))
        for warps, rows, width, ahead in product(*(choices[axis] for axis in axes))
        if rows <= 2 * warps and rows * width * ahead * WEIGHT_BYTES == default.in_flight_bytes
    )
    seeds = guess, asdict(default), *neighbours(guess, choices), *reshaped
    return Space(choices, tuple(filter(is_legal, seeds)), is_legal)


def _monokernel_start(
    backend: type[MonokernelBackend[Any]],
    legal: Choices,
    default: dict[str, Any],
    placement: Placement,
    probes: Measurements,
    context: int,
    link: LinkCost | None,
) -> tuple[dict[str, tuple[Any, ...]], dict[str, Any]]:
    """Return the legal values that can matter for this model, context and GPU, and a first guess at the best config."""
    dims = placement.sharding.lane
    ctas = cta_count_choices(dims, placement.lane_units) if placement.device.is_gpu else (default["programs"],)
    # Narrower tiles than these only add polls, and wider ones only add padding.
    narrowest = min(dims.hidden // 2, dims.experts.ffn // 2 if dims.experts else 1024, 1024, default["tile_width"])
    widest = max(power_of_two_above(max(matrix.width for matrix in dims.matrices)), default["tile_width"])
    widths = (width for width in legal["tile_width"] if narrowest <= width <= widest)
    choices, guess = {**legal, "programs": ctas}, dict(default)
    choices["tile_width"] = tuple(widths)
    # All the values from the context on mean no split, so one of them is enough.
    splits, usual = legal["split_positions"], default["split_positions"]
    unsplit = min((at for at in splits if at >= max(context, usual)), default=usual)
    choices["split_positions"] = tuple(at for at in splits if at < context or at in (usual, unsplit))
    start = default["stream_positions"]  # a batch attends by group from its first position
    is_batched = backend.batch_rows(placement) > 1
    choices["stream_positions"] = (start,) if is_batched else _stream_starts(legal["stream_positions"], start, context)
    choices["copies"] = _copies_worth_trying(probes)
    costs = {
        (protocol, copies): cost
        for copies in choices["copies"]
        for protocol, cost in exchange_costs_us(probes, backend.name, copies).items()
    }
    if costs:
        choices["protocol"] = tuple(dict.fromkeys(protocol for protocol, _ in _worth_trying(costs)))
        guess["protocol"], guess["copies"] = min(costs, key=costs.__getitem__)
    return _with_lanes({name: choices[name] for name in default}, guess, placement, link)


def _with_lanes(
    choices: Choices, guess: dict[str, Any], placement: Placement, link: LinkCost | None
) -> tuple[dict[str, tuple[Any, ...]], dict[str, Any]]:
    """Narrow `collective` and `grouped` to fit the sharding. `link` is the slowest link between its GPUs, if any."""
    sharding = placement.sharding
    collectives = choices["collective"] if allows_two_shot(sharding) else (guess["collective"],)
    if link:
        costs = link.all_reduce_costs_us(sharding)
        collectives, guess = _worth_trying(costs), guess | {"collective": min(costs, key=costs.__getitem__)}
    may_group = sharding.local_lanes > 1 and max(choices["copies"]) > 1
    return {**choices, "collective": collectives, "grouped": choices["grouped"] if may_group else (False,)}, guess


def torch_space(placement: Placement, probes: Measurements, context: int, link: LinkCost | None = None) -> Space:
    """Return the torch backend's space: the thread counts that the probes favour, and the compute dtypes."""
    spec, default = placement.spec, TorchBackend.default_config(placement)
    cores = placement.device.hardware.units
    most = min(thread_limit() or cores, cores)
    threads, best = (default.threads,) if placement.device.is_gpu else thread_counts(most), default.threads
    streamed_bytes = spec.dims.streamed_bytes(DTYPE_BYTES[spec.dtype])
    if not placement.device.is_gpu and (times := cpu_token_times_us(streamed_bytes, spec.dims, probes)):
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
    """Return the settings that cost at most `_PRUNE_RATIO` times as much as the cheapest."""
    return tuple(setting for setting, cost in costs.items() if cost <= _PRUNE_RATIO * min(costs.values()))


def _copies_worth_trying(probes: Measurements) -> tuple[int, ...]:
    """Return the choices of `copies`: 1, and the number of chiplets if a whole page can be placed near one."""
    locality = probes.locality
    if isinstance(locality, Locality) and (locality.granule_bytes or 0) >= 4 * PAGE_WORDS:
        return 1, len(locality.groups)
    return (1,)


def neighbours(config: Mapping[str, Any], choices: Choices) -> Iterator[dict[str, Any]]:
    """Yield every config, legal or not, that differs from `config` by one step in one parameter."""
    for name, values in choices.items():
        if config[name] in values:
            at = values.index(config[name])
            yield from ({**config, name: value} for value in values[max(at - 1, 0) : at + 2] if value != config[name])
