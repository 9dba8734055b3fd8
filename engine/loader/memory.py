"""Estimates a model's memory use, and fits its context and its KV pool to the free memory."""

from bisect import bisect_right
from dataclasses import replace
from functools import partial

from kogtune.engine.errors import KogtuneError
from kogtune.engine.loader.rounding import rounded_spec
from kogtune.engine.parallel.placement import Placement
from kogtune.engine.reference.transformer import working_bytes
from kogtune.kernels.formats import ROUNDED_FORMATS

_MIN_CONTEXT = 256  # a model that leaves room for fewer tokens is refused as too big
_HEADROOM_BYTES = 512 << 20  # for libraries' own workspaces
# A batch's KV pool grows by at most this share of the memory that one context leaves free. The daemon tunes in the rest
# of a GPU's memory, and every other program needs the host's.
_GPU_POOL_SHARE, _CPU_POOL_SHARE = 0.5, 0.125


def rank_weight_bytes(placement: Placement) -> int:
    """Return the bytes of a rank's weights. They are counted by lane, as cutting a matrix may give it more scales."""
    spec, lane = placement.spec, placement.sharding.lane
    return placement.sharding.local_lanes * replace(spec, dims=lane).weight_bytes


def needed_bytes(placement: Placement, copied_bytes: int, context: int) -> int:
    """Return the memory that each rank needs for its weights, KV pool and working space.

    `copied_bytes` counts the weights that the backend holds a second time. The first rank also holds any draft model.
    """
    placement = replace(placement, max_context=context)
    shared_out = copied_bytes + placement.cache_bytes(placement.spec.dtype)
    drafts = rank_weight_bytes(draft) + draft.cache_bytes(draft.spec.dtype) if (draft := placement.draft) else 0
    own = rank_weight_bytes(placement) + shared_out // placement.sharding.ranks
    return own + drafts + spare_bytes(placement, context)


def spare_bytes(placement: Placement, context: int) -> int:
    """Return the part of `needed_bytes` that is allocated only when a request needs it."""
    drafts = working_bytes(draft.sharding, context) if (draft := placement.draft) else 0
    return working_bytes(placement.sharding, context) + drafts + _HEADROOM_BYTES // placement.crowding


def longest_context(placement: Placement, copied_bytes: int) -> int:
    """Return the longest context that fits in the free memory, up to the placement's. It is 0 for too big a model."""
    needed = partial(needed_bytes, placement.with_smallest_pools, copied_bytes)
    fits = bisect_right(range(1, placement.max_context + 1), placement.free_bytes, key=needed)
    return fits if fits >= min(placement.max_context, _MIN_CONTEXT) else 0


def fit_context(name: str, placement: Placement, copied_bytes: int, may_cut: bool) -> Placement:
    """Return the placement with its context and its KV pool cut to what fits in memory. The context comes first.

    Snapshots of the state may take half of the room that the pool has to grow in.

    Raise if the model is too big, or if the context needs cutting and `may_cut` is false.
    """
    sharding, free, wanted = placement.sharding, placement.free_bytes, placement.max_context
    alone = placement.with_smallest_pools
    needed = partial(needed_bytes, alone, copied_bytes)
    fits, device = longest_context(placement, copied_bytes), placement.device.name
    if not fits:
        least = min(wanted, _MIN_CONTEXT)
        each = f" for each of {sharding.ranks} ranks" * (sharding.ranks > 1)
        rounding = _rounding_advice(alone, copied_bytes, least if may_cut else wanted)
        raise KogtuneError(
            f"{name} needs {needed(least) / 2**30:.1f} GiB{each} and {device} has {free / 2**30:.1f} GiB free; "
            f"use a smaller model, a larger device, or more GPUs with --devices{rounding}"
        )
    if fits < wanted and not may_cut:
        rounding = _rounding_advice(alone, copied_bytes, wanted)
        raise KogtuneError(
            f"{device} has memory for a context of {fits:,}, not {wanted:,}; lower --max-context{rounding}"
        )
    share = _GPU_POOL_SHARE if placement.device.is_gpu else _CPU_POOL_SHARE
    page_bytes = placement.page_bytes(placement.spec.dtype)
    page_bytes += sharding.ranks * draft.page_bytes(draft.spec.dtype) if (draft := placement.draft) else 0
    room, smallest = int(share * (free - needed(fits))) * sharding.ranks, replace(alone, max_context=fits)
    slot_bytes = placement.slot_bytes(placement.spec.dtype)
    more_slots = min(placement.state_slots - smallest.state_slots, room // 2 // max(slot_bytes, 1))
    more_pages = (room - more_slots * slot_bytes) // page_bytes
    slots = smallest.state_slots + more_slots
    return replace(smallest, max_pool_pages=smallest.pool_pages + more_pages, max_state_slots=slots)


def _rounding_advice(placement: Placement, copied_bytes: int, context: int) -> str:
    """Return the end of an error that names the most accurate format with room for `context`, or "" if none has."""
    spec = placement.spec
    for kind in ROUNDED_FORMATS:
        rounded = replace(placement, spec=rounded_spec(spec.with_formats({}), kind))
        if (needed := needed_bytes(rounded, copied_bytes, context)) <= placement.free_bytes:
            model = "the 16-bit model" if spec.dims.packed else "it"
            return f"; with --quantize {kind}, {model} would fit in {needed / 2**30:.1f} GiB"
    return ""
