"""Whether a model fits its devices, and with how much context."""

from bisect import bisect_right
from dataclasses import replace

from kogtune.engine.cache import bytes_per_position
from kogtune.engine.errors import KogtuneError
from kogtune.engine.placement import Placement
from kogtune.engine.reference import working_bytes
from kogtune.engine.spec import DTYPE_BYTES

_LEAST_CONTEXT = 256  # a model that leaves room for less counts as too big
_HEADROOM_BYTES = 512 << 20  # for libraries' own workspaces


def fitted(name: str, placement: Placement, copied_bytes: int, may_cut: bool) -> Placement:
    """With its context cut to what fits, if that is allowed. `copied_bytes` are weights that are held twice."""
    spec, split, free, wanted = placement.spec, placement.split, placement.free_bytes, placement.max_context

    def needed(context: int) -> int:
        whole = spec.weight_bytes + copied_bytes + context * bytes_per_position(spec, DTYPE_BYTES[spec.dtype])
        return whole // split.shards + working_bytes(split, context) + _HEADROOM_BYTES // placement.crowding

    fits, device = bisect_right(range(1, wanted + 1), free, key=needed), placement.device.name
    if fits < (least := min(wanted, _LEAST_CONTEXT)):
        each = f" for each of {split.shards} shards" * (split.shards > 1)
        raise KogtuneError(
            f"{name} needs {needed(least) / 2**30:.1f} GiB{each} and {device} has {free / 2**30:.1f} GiB free; "
            "use a smaller model, a larger device, or more GPUs with --devices"
        )
    if fits < wanted and not may_cut:
        raise KogtuneError(f"{device} has memory for a context of {fits:,}, not {wanted:,}; lower --max-context")
    return replace(placement, max_context=fits)
