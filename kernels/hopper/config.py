"""Lists the Hopper kernel's parameters, their legal values and their defaults."""

from dataclasses import dataclass, replace
from typing import Any

from kogtune.kernels.common.parameters import COMMON_CHOICES, WEIGHT_BYTES, most_even_cta_count, out_of_range
from kogtune.kernels.dimensions import Dimensions
from kogtune.kernels.hardware import MMA_ROWS

HOPPER_SHARED_KIB = 227
_SCRATCH_KIB = 19  # the shared memory that the ring must leave for layout conversions

# Every parameter but `programs`, whose range comes from the card.
CHOICES: dict[str, tuple[Any, ...]] = {
    "tile_width": (256, 512, 1024, 2048),
    "ring_kib": (64, 96, 128, 160, 192, 208),
    "copy_kib": (4, 8, 16, 32),
    "in_flight_kib": (8, 16, 24, 32, 40, 48, 64, 96, 128),
    "catch_up_kib": (8, 16, 24, 32, 40, 48, 64, 96, 128),
    "evict_first": (False, True),
    "warps": (4, 8, 16),
    **COMMON_CHOICES,
    "fold": (False, True),
    "preload": (False, True),
}


@dataclass(frozen=True)
class HopperConfig:
    """The parameters that the tuner searches. Their names and values are stored, so they must not change."""

    # Tile
    tile_width: int  # columns in a tile, which has a row for each warp; a batch's tile has as many values in 16 rows
    ring_kib: int  # shared memory for tiles that wait to be multiplied
    copy_kib: int  # a tile arrives in TMA copies of this size
    in_flight_kib: int  # copies in flight at once; more than memory needs only delays the polls
    catch_up_kib: int  # the same limit, for a CTA that has run out of tiles
    evict_first: bool  # tiles are evicted from L2 first, which keeps the exchange and the other KV entries there
    # Lane
    programs: int  # CTAs per lane
    warps: int
    keys_per_thread: int  # the keys that each thread of attention has in flight
    split_positions: int  # a head's context gets another CTA for every this many positions
    # Barrier
    protocol: str
    backoff_ns: int  # sleep between polls
    copies: int = 1  # copies of the polled buffers: one for all CTAs, or one near each chiplet
    fold: bool = False  # a matrix that would leave tiles partly empty gets taller, narrower ones
    stream_positions: int = 256  # from this position on, keys and values come through the ring
    preload: bool = False  # a small matrix's tiles move into registers while the CTA waits for its inputs
    # Several lanes
    collective: str = "one-shot"  # an all-reduce sends to every lane, or ("two-shot") to one that sends back
    grouped: bool = False  # each lane's CTAs are on one chiplet, as far as they fit

    @property
    def tile_kib(self) -> int:
        return self.warps * self.tile_width * WEIGHT_BYTES // 1024

    def problem(self, sm_count: int, batched: bool = False) -> str | None:
        """Return why this config can't run on `sm_count` SMs, or None if it can."""
        if problem := out_of_range(self, CHOICES, sm_count):
            return problem
        if self.ring_kib % self.tile_kib or self.ring_kib < 2 * self.tile_kib:
            return f"a ring of {self.ring_kib} KiB is not two or more whole tiles of {self.tile_kib} KiB"
        if self.copy_kib > self.tile_kib:
            return f"a copy of {self.copy_kib} KiB is larger than a tile"
        if self.in_flight_kib % self.copy_kib or self.catch_up_kib % self.copy_kib:
            return "in_flight_kib and catch_up_kib must be whole copies"
        if not self.in_flight_kib <= self.catch_up_kib <= self.ring_kib:
            return "catch_up_kib must lie between in_flight_kib and ring_kib"
        if self.in_flight_kib < self.catch_up_kib > self.ring_kib - 2 * self.tile_kib:
            return "catch_up_kib must equal in_flight_kib, or leave two tiles of the ring free"
        if self.warps == 16 and (self.tile_width > 1024 or self.keys_per_thread > 4):
            return "16 warps leave too few registers for this tile width or these keys per thread"
        if batched and (self.warps == 16 or self.tile_width < 1024 or self.fold):
            return "a batch or a quantised model needs 4 or 8 warps, a tile_width of at least 1024, and no folding"
        if batched and self.preload:
            return "a batch or a quantised model can't preload"
        return None

    def scale_bytes(self, dims: Dimensions) -> int:
        """Return the most bytes of group scales that come with one tile."""
        formats = (matrix.format for matrix in dims.matrices if matrix.format and matrix.format.group)
        bits = 8 * 1024 * self.tile_kib
        return max((bits // it.bits // it.group * it.scale_entries * it.scale_bytes for it in formats), default=0)

    def format_problem(self, dims: Dimensions, shared_kib: int = HOPPER_SHARED_KIB) -> str | None:
        """Return why a lane's tiles and their scales don't fit an SM with this config, or None if they do."""
        if self.tile_width > 1024 and any(packed.format.bits == 4 for packed in dims.packed):
            return "4-bit weights need a tile_width of 1024, or a tile's inputs wouldn't fit in registers"
        if self.ring_kib > shared_kib - _SCRATCH_KIB:
            return f"a ring of {self.ring_kib} KiB is too large for an SM with {shared_kib} KiB of shared memory"
        if self.ring_kib + self.ring_kib // self.tile_kib * self.scale_bytes(dims) / 1024 > shared_kib - _SCRATCH_KIB:
            return f"a ring of {self.ring_kib} KiB leaves no shared memory for its tiles' scales"
        return None


def default_config(
    dims: Dimensions, sm_count: int, batched: bool = False, shared_kib: int = HOPPER_SHARED_KIB
) -> HopperConfig:
    """Return a rule of thumb. A batch waits longer for attention, so it gets the largest ring and fewer splits."""
    config = HopperConfig(
        tile_width=1024 if batched or dims.hidden <= 1024 else 2048,
        ring_kib=208 if batched else 192,
        copy_kib=16,
        in_flight_kib=32,
        catch_up_kib=48,
        evict_first=True,
        programs=most_even_cta_count(dims, sm_count, tile_rows=MMA_ROWS if batched else 8),
        warps=8,
        keys_per_thread=8,
        split_positions=512 if batched else 256,
        protocol="tagged",
        backoff_ns=0,
    )
    if shared_kib < HOPPER_SHARED_KIB:  # a short ring needs small tiles, and has no room to catch up
        config = replace(config, tile_width=1024, catch_up_kib=config.in_flight_kib)
    smaller = (replace(config, ring_kib=kib) for kib in reversed(CHOICES["ring_kib"]) if kib <= config.ring_kib)
    return next(it for it in smaller if it.format_problem(dims, shared_kib) is None)
