"""Lists the parameters that both kernels have, with the checks and heuristics that they share."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

from kogtune.kernels.dimensions import Dimensions, ceil_div, power_of_two_above
from kogtune.kernels.layer import Matrix
from kogtune.kernels.sharding import ShardingPlan

WEIGHT_BYTES = 2
NEVER = 2**30  # a value of `stream_positions` that leaves attention by group out of a one-row build

COMMON_CHOICES: dict[str, tuple[Any, ...]] = {
    "keys_per_thread": (2, 4, 8),
    "split_positions": (64, 128, 256, 512, 1024, 2048),
    "stream_positions": (128, 256, 512, 1024, 2048),
    "protocol": ("tagged", "counter"),
    "backoff_ns": (0, 32, 128),
    "copies": (1, 2, 3, 4, 5, 6, 7, 8),
    "collective": ("one-shot", "two-shot"),
    "grouped": (False, True),
}


def out_of_range(config: Any, choices: Mapping[str, tuple[Any, ...]], sm_count: int) -> str | None:
    """Return a message about the first parameter that is out of range, or None. `sm_count` bounds `programs`."""
    for name, value in asdict(config).items():
        legal = choices.get(name)
        if legal and (value not in legal or type(value) is not type(legal[0])):
            return f"{name} is {value!r}, not one of {legal}"
    if type(config.programs) is not int or not 1 <= config.programs <= sm_count:
        return f"programs is {config.programs!r}, but that many CTAs can't all be resident on {sm_count} SMs"
    return None


def allows_two_shot(sharding: ShardingPlan) -> bool:
    """Return whether the all-reduce may be two-shot.

    A delayed sum needs every lane's own words, and a rehearsal has no peer to send the result back.
    """
    return sharding.ranks > 1 and sharding.whole.delay is None and not sharding.rehearsed


def lane_problem(config: Any, sharding: ShardingPlan) -> str | None:
    """Return a message about a parameter that doesn't apply to these lanes, or None."""
    if config.collective == "two-shot" and not allows_two_shot(sharding):
        return "two-shot sums need an ordinary model on several devices"
    if config.grouped and 1 in (sharding.local_lanes, config.copies):
        return "grouping needs several lanes in one launch, and a copy of the buffers for each chiplet"
    return None


def unplaced(config: Any) -> Any:
    """Return the config without the features that need a map of the chiplets."""
    return replace(config, copies=1, grouped=False)


def cta_count_choices(dims: Dimensions, sm_count: int) -> tuple[int, ...]:
    """Return the CTA counts worth trying: one for every SM, or a few less if that divides the rows more evenly."""
    even = power_of_two_above(sm_count + 1) // 2
    fewest_for_hidden = ceil_div(ceil_div(dims.hidden, 8), ceil_div(dims.hidden, 8 * sm_count))
    counts = {sm_count, even, fewest_for_hidden, sm_count // 8 * 8}
    return tuple(sorted(count for count in counts if 2 * count > sm_count))


def most_even_cta_count(dims: Dimensions, sm_count: int, tile_rows: int) -> int:
    """Return the smallest CTA count that minimises the bytes of a layer that the busiest CTA reads."""

    def share(matrix: Matrix, ctas: int) -> int:
        experts = dims.experts.top_k if dims.experts and matrix.routed else 1
        teams = min(experts, ctas)
        blocks = ceil_div(experts, teams) * ceil_div(matrix.outputs, tile_rows * (ctas // teams))
        return blocks * matrix.parts * matrix.width

    def longest_share(ctas: int) -> int:
        return sum(share(matrix, ctas) for matrix in dealt)

    dealt: list[Matrix] = []
    for matrix in dims.layer.matrices:
        if matrix.shares_norm and not matrix.routed:  # its row blocks follow those of the matrix before it
            dealt[-1] = replace(dealt[-1], outputs=dealt[-1].outputs + matrix.outputs)
        else:
            dealt.append(matrix)

    return min(cta_count_choices(dims, sm_count), key=longest_share)
