"""Whether a model fits its devices, and with how much context."""

from bisect import bisect_right
from dataclasses import replace
from functools import partial

from kogtune.engine.errors import KogtuneError
from kogtune.engine.kvcache.cache import bytes_per_position
from kogtune.engine.model.spec import DTYPE_BYTES
from kogtune.engine.parallel.placement import Placement
from kogtune.engine.reference.transformer import working_bytes

_LEAST_CONTEXT = 256  # a model that leaves room for less counts as too big
_HEADROOM_BYTES = 512 << 20  # for libraries' own workspaces


def needed_bytes(placement: Placement, copied_bytes: int, context: int) -> int:
    """For each shard."""
    spec = placement.spec
    whole = spec.weight_bytes + copied_bytes + context * bytes_per_position(spec, DTYPE_BYTES[spec.dtype])
    return whole // placement.sharding.ranks + spare_bytes(placement, context)


def spare_bytes(placement: Placement, context: int) -> int:
    """The part of that which is allocated only when a request needs it."""
    return working_bytes(placement.sharding, context) + _HEADROOM_BYTES // placement.crowding


def fitted(name: str, placement: Placement, copied_bytes: int, may_cut: bool) -> Placement:
    """With its context cut to what fits, if that is allowed. `copied_bytes` are weights that are held twice."""
    sharding, free, wanted = placement.sharding, placement.free_bytes, placement.max_context
    needed = partial(needed_bytes, placement, copied_bytes)
    fits, device = bisect_right(range(1, wanted + 1), free, key=needed), placement.device.name
    if fits < (least := min(wanted, _LEAST_CONTEXT)):
        each = f" for each of {sharding.ranks} shards" * (sharding.ranks > 1)
        raise KogtuneError(
            f"{name} needs {needed(least) / 2**30:.1f} GiB{each} and {device} has {free / 2**30:.1f} GiB free; "
            "use a smaller model, a larger device, or more GPUs with --devices"
        )
    if fits < wanted and not may_cut:
        raise KogtuneError(f"{device} has memory for a context of {fits:,}, not {wanted:,}; lower --max-context")
    return replace(placement, max_context=fits)
