"""Finds a layer among the `layers` of a module, or of a matrix's stack. Neither need be in every layer."""

from itertools import groupby
from typing import Any

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.sync.words import tag_of_round


@triton.constexpr_function
def _patterns(holder: Any) -> tuple[tuple[int, int, int, int], ...]:
    """Return the layers as patterns of `(first, length, period, repeats)`: equal runs of layers, evenly spaced."""
    patterns: list[tuple[int, int, int, int]] = []
    for _, entries in groupby(enumerate(holder.layers), lambda entry: entry[1] - entry[0]):
        run = [layer for _, layer in entries]
        first, length, period, repeats = patterns[-1] if patterns else (0, 0, 0, 0)
        if length == len(run) and (repeats == 1 or run[0] == first + period * repeats):
            patterns[-1] = first, length, (run[0] - first) // repeats, repeats + 1
        else:
            patterns.append((run[0], len(run), len(run), 1))
    return tuple(patterns)


@triton.constexpr_function
def is_in_every_layer(plan: Any, holder: Any) -> bool:
    return bool(len(holder.layers) == plan.dims.layers)


@triton.constexpr_function
def _is_in_mtp(plan: Any, holder: Any) -> bool:
    return plan.dims.model_layers in holder.layers


@triton.jit
def has_layer(plan: tl.constexpr, holder: tl.constexpr, layer: tl.tensor) -> tl.tensor:
    found = tl.cast(is_in_every_layer(plan, holder), tl.int1)
    if not is_in_every_layer(plan, holder):
        patterns: tl.constexpr = _patterns(holder)
        for index in tl.static_range(len(patterns)):
            found |= _is_in(layer, *patterns[index])
    return found


@triton.jit
def slot_of(holder: tl.constexpr, layer: tl.tensor) -> tl.tensor:
    """Return a layer's index among the holder's layers, which must include it."""
    patterns: tl.constexpr = _patterns(holder)
    slot, before = _place_in(layer, *patterns[0]), 0
    for index in tl.static_range(1, len(patterns)):
        before += patterns[index - 1][1] * patterns[index - 1][3]
        slot = tl.where(layer >= patterns[index][0], before + _place_in(layer, *patterns[index]), slot)
    return slot


@triton.jit
def own_tag(cta: CTA, holder: tl.constexpr, layer: tl.tensor) -> tl.tensor:
    """Return the tag of a buffer that only the holder writes. A pair's one bit can't skip the other layers' rounds."""
    rounds = cta.step.number * len(holder.layers) + slot_of(holder, layer)
    if _is_in_mtp(cta.plan, holder):  # that layer runs once in a pass, and not once in a step
        rounds += cta.step.mtp_passes() - cta.step.number
        rounds -= tl.where((layer == cta.plan.dims.model_layers) & ~cta.is_catching_up(), len(holder.layers) - 1, 0)
    return tag_of_round(rounds)


@triton.jit
def _is_in(
    layer: tl.tensor, first: tl.constexpr, length: tl.constexpr, period: tl.constexpr, repeats: tl.constexpr
) -> tl.tensor:
    offset = tl.cast(layer - first, tl.int32).to(tl.uint32)
    return (offset < period * repeats) & (offset % period < length)


@triton.jit
def _place_in(
    layer: tl.tensor, first: tl.constexpr, length: tl.constexpr, period: tl.constexpr, repeats: tl.constexpr
) -> tl.tensor:
    offset = tl.cast(layer - first, tl.int32)
    if repeats > 1:
        offset -= (offset.to(tl.uint32) // period).to(tl.int32) * (period - length)
    return offset
