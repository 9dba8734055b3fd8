"""The Hopper kernel's parameters and their legal range."""

from dataclasses import dataclass
from typing import Any

from kogtune.kernels.common.parameters import COMMON_CHOICES, WEIGHT_BYTES, most_even_cta_count, out_of_range
from kogtune.kernels.dimensions import Dimensions

# Every parameter but `programs`, whose range comes from the card.
CHOICES: dict[str, tuple[Any, ...]] = {
    "tile_width": (256, 512, 1024, 2048),
    "ring_kib": (64, 96, 128, 160, 192, 208),  # an SM has 227 KiB; layout conversions need the rest
    "copy_kib": (4, 8, 16, 32),
    "in_flight_kib": (8, 16, 24, 32, 40, 48, 64, 96, 128),
    "catch_up_kib": (8, 16, 24, 32, 40, 48, 64, 96, 128),
    "evict_first": (False, True),
    "warps": (4, 8, 16),
    **COMMON_CHOICES,
    "fold": (False, True),
    "stream_positions": (128, 256, 512, 1024, 2048),  # all above the most stages that a ring can have
}


@dataclass(frozen=True)
class HopperConfig:
    # Tile
    tile_width: int  # columns in a tile; it has one row for each warp
    ring_kib: int  # shared memory for tiles that wait to be multiplied
    copy_kib: int  # a tile arrives in bulk copies of this size
    in_flight_kib: int  # copies under way at once; more than memory needs only delays the polls
    catch_up_kib: int  # the same, for a program that has run out of tiles
    evict_first: bool  # what comes through the ring leaves L2 to the exchange and the other KV entries
    # Lane
    programs: int  # in each lane
    warps: int
    keys_per_thread: int  # attention's loads under way at once
    split_positions: int  # until it is streamed, a head's context gets one more program for each this many positions
    # Barrier
    protocol: str
    backoff_ns: int  # sleep between polls
    copies: int = 1  # of the polled buffers: one for all programs, or one near each chiplet
    fold: bool = False  # a matrix that would leave tiles part empty gets taller, narrower ones
    stream_positions: int = 256  # from this position on, keys and values come through the ring
    # Several lanes
    collective: str = "one-shot"  # a blocking sum's words go to every lane, or ("two-shot") to one that sends it back
    grouped: bool = False  # a lane's programs sit on one chiplet, as far as they fit

    @property
    def tile_kib(self) -> int:
        return self.warps * self.tile_width * WEIGHT_BYTES // 1024

    def problem(self, sm_count: int) -> str | None:
        """Why this config can't run on a card, or None if it can."""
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
        return None


def default_config(dims: Dimensions, sm_count: int) -> HopperConfig:
    tile_width = 1024 if dims.hidden <= 1024 else 2048
    return HopperConfig(
        tile_width=tile_width,
        ring_kib=192,
        copy_kib=16,
        in_flight_kib=32,
        catch_up_kib=48,
        evict_first=True,
        programs=most_even_cta_count(dims, sm_count, tile_rows=8),
        warps=8,
        keys_per_thread=8,
        split_positions=256,
        protocol="tagged",
        backoff_ns=0,
    )
