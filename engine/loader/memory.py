"""Estimates a model's memory use, and fits its context to the free memory."""

from bisect import bisect_right
from dataclasses import replace
from functools import partial

from kogtune.engine.errors import KogtuneError
from kogtune.engine.kvcache.cache import bytes_per_position
from kogtune.engine.model.spec import DTYPE_BYTES
from kogtune.engine.parallel.placement import Placement
from kogtune.engine.reference.transformer import working_bytes

_MIN_CONTEXT = 256  # a model that leaves room for fewer tokens is refused as too big
_HEADROOM_BYTES = 512 << 20  # for libraries' own workspaces


def needed_bytes(placement: Placement, copied_bytes: int, context: int) -> int:
    """Return the memory that each rank needs for its weights, KV cache and working space.

    `copied_bytes` counts the weights that the backend holds a second time.
    """
    spec = placement.spec
    whole = spec.weight_bytes + copied_bytes + context * bytes_per_position(spec, DTYPE_BYTES[spec.dtype])
    return whole // placement.sharding.ranks + spare_bytes(placement, context)


def spare_bytes(placement: Placement, context: int) -> int:
    """Return the part of `needed_bytes` that is allocated only when a request needs it."""
    return working_bytes(placement.sharding, context) + _HEADROOM_BYTES // placement.crowding


def fit_context(name: str, placement: Placement, copied_bytes: int, may_cut: bool) -> Placement:
    """Return the placement with its context cut to what fits in memory.

    Raise if the model is too big, or if the context needs cutting and `may_cut` is false.
    """
    sharding, free, wanted = placement.sharding, placement.free_bytes, placement.max_context
    needed = partial(needed_bytes, placement, copied_bytes)
    fits, device = bisect_right(range(1, wanted + 1), free, key=needed), placement.device.name
    if fits < (least := min(wanted, _MIN_CONTEXT)):
        each = f" for each of {sharding.ranks} ranks" * (sharding.ranks > 1)
        raise KogtuneError(
            f"{name} needs {needed(least) / 2**30:.1f} GiB{each} and {device} has {free / 2**30:.1f} GiB free; "
            "use a smaller model, a larger device, or more GPUs with --devices"
        )
    if fits < wanted and not may_cut:
        raise KogtuneError(f"{device} has memory for a context of {fits:,}, not {wanted:,}; lower --max-context")
    return replace(placement, max_context=fits)
