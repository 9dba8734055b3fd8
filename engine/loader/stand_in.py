"""Decides how few layers may stand in for a model in a search or a check."""

from kogtune.engine.errors import KogtuneError
from kogtune.engine.model.spec import ModelSpec

_MIN_LAYERS = 2  # one layer wouldn't time the step from one layer's weights to the next's


def can_stand_in(spec: ModelSpec, layers: int) -> bool:
    """Return whether the cut model has every matrix in every format. If not, its winner may not suit the whole."""
    dims = spec.without_mtp().dims
    if not max(_MIN_LAYERS, 2 * dims.delay.layers if dims.delay else 0) <= layers < dims.layers:
        return False
    return len(spec.with_layers(layers).dims.matrices) == len(dims.matrices)


def fewest_layers(spec: ModelSpec) -> int | None:
    """Return the size of the smallest stand-in, or None if only the whole model will do."""
    return next((count for count in range(spec.dims.layers) if can_stand_in(spec, count)), None)


def require_stand_in(spec: ModelSpec, layers: int) -> None:
    if not can_stand_in(spec, layers):
        least = fewest_layers(spec)
        advice = f"use {least} or more, and fewer than all" if least else "leave out --layers"
        raise KogtuneError(f"{layers} of this model's {spec.dims.layers} layers can't stand in for it; {advice}")
