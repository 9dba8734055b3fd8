"""Finds a layer among the `layers` of a module, or of a matrix's stack. Neither need be in every layer."""

from itertools import groupby
from typing import Any

import triton
import triton.language as tl

from kogtune.kernels.common.sync.words import tag_of_round


@triton.constexpr_function
def _runs(holder: Any) -> tuple[tuple[int, int], ...]:
    """Return the `(first, count)` of each run of adjacent layers."""
    runs = (list(run) for _, run in groupby(enumerate(holder.layers), lambda entry: entry[1] - entry[0]))
    return tuple((run[0][1], len(run)) for run in runs)


@triton.constexpr_function
def is_in_every_layer(plan: Any, holder: Any) -> bool:
    return bool(len(holder.layers) == plan.dims.layers)


@triton.jit
def has_layer(plan: tl.constexpr, holder: tl.constexpr, layer: tl.tensor) -> tl.tensor:
    found = tl.cast(is_in_every_layer(plan, holder), tl.int1)
    if not is_in_every_layer(plan, holder):
        runs: tl.constexpr = _runs(holder)
        for index in tl.static_range(len(runs)):
            found |= (layer >= runs[index][0]) & (layer < runs[index][0] + runs[index][1])
    return found


@triton.jit
def slot_of(holder: tl.constexpr, layer: tl.tensor) -> tl.tensor:
    """Return a layer's index among the holder's layers, which must include it."""
    runs: tl.constexpr = _runs(holder)
    slot = tl.cast(layer - runs[0][0], tl.int32)
    for index in tl.static_range(1, len(runs)):
        slot -= tl.where(layer >= runs[index][0], runs[index][0] - runs[index - 1][0] - runs[index - 1][1], 0)
    return slot


@triton.jit
def round_of(holder: tl.constexpr, step: tl.tensor, layer: tl.tensor) -> tl.tensor:
    """Count how often the launch has run the holder before this layer of this step."""
    return step * len(holder.layers) + slot_of(holder, layer)


@triton.jit
def own_tag(holder: tl.constexpr, step: tl.tensor, layer: tl.tensor) -> tl.tensor:
    """Return the tag of a buffer that only the holder writes. A pair's one bit can't skip the other layers' rounds."""
    return tag_of_round(round_of(holder, step, layer))
