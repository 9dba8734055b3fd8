"""The Hopper kernel's parameters and their legal range."""

from dataclasses import asdict, dataclass
from typing import Any

from kogtune.kernels.dimensions import Dimensions, ceil_div, power_of_two_above
from kogtune.kernels.sampling import MAX_VOCAB

WEIGHT_BYTES = 2
MAX_HEAD_DIM = 256  # a warp holds one key, eight values to a thread
MAX_LAYERS = 250  # a program with rows in the head alone waits out a whole step, in which no tag may repeat

# Every parameter but `programs`, whose range comes from the card.
CHOICES: dict[str, tuple[Any, ...]] = {
    "tile_width": (256, 512, 1024, 2048),
    "ring_kib": (64, 96, 128, 160, 192, 208),  # an SM has 227 KiB; layout conversions need the rest
    "copy_kib": (4, 8, 16, 32),
    "in_flight_kib": (8, 16, 24, 32, 40, 48, 64, 96, 128),
    "catch_up_kib": (8, 16, 24, 32, 40, 48, 64, 96, 128),
    "evict_first": (False, True),
    "warps": (4, 8, 16),
    "keys_per_thread": (2, 4, 8),
    "split_positions": (64, 128, 256, 512, 1024, 2048),
    "protocol": ("tagged", "counter"),
    "backoff_ns": (0, 32, 128),
}


@dataclass(frozen=True)
class HopperConfig:
    # Tile
    tile_width: int  # columns in a tile; it has one row for each warp
    ring_kib: int  # shared memory for tiles that wait to be multiplied
    copy_kib: int  # a tile arrives in bulk copies of this size
    in_flight_kib: int  # copies under way at once; more than memory needs only delays the polls
    catch_up_kib: int  # the same, for a program that has run out of tiles
    evict_first: bool  # the stream leaves L2 to the KV cache and the exchange
    # Lane
    programs: int
    warps: int
    keys_per_thread: int  # attention's loads under way at once
    split_positions: int  # a head's context is shared with one more program for each this many positions
    # Barrier
    protocol: str
    backoff_ns: int  # sleep between polls

    @property
    def tile_kib(self) -> int:
        return self.warps * self.tile_width * WEIGHT_BYTES // 1024

    def problem(self, sm_count: int) -> str | None:
        """Why this config can't run on a card, or None if it can."""
        for name, value in asdict(self).items():
            legal = CHOICES.get(name)
            if legal and (value not in legal or type(value) is not type(legal[0])):
                return f"{name} is {value!r}, not one of {legal}"
        if type(self.programs) is not int or not 1 <= self.programs <= sm_count:
            return f"{self.programs!r} programs can't all be resident on {sm_count} SMs"
        if self.ring_kib % self.tile_kib or self.ring_kib < 2 * self.tile_kib:
            return f"a ring of {self.ring_kib} KiB is not two or more whole tiles of {self.tile_kib} KiB"
        if self.copy_kib > self.tile_kib:
            return f"a copy of {self.copy_kib} KiB is larger than a tile"
        if self.in_flight_kib % self.copy_kib or self.catch_up_kib % self.copy_kib:
            return "in_flight_kib and catch_up_kib must be whole copies"
        if not self.in_flight_kib <= self.catch_up_kib <= self.ring_kib:
            return "catch_up_kib must lie between in_flight_kib and ring_kib"
        if self.in_flight_kib < self.catch_up_kib > self.ring_kib - 2 * self.tile_kib:
            return "the ring is too small ever to stop catching up"
        if self.warps == 16 and (self.tile_width > 1024 or self.keys_per_thread > 4):
            return "16 warps leave too few registers for this tile width or these keys per thread"
        return None


def unsupported(dims: Dimensions) -> str | None:
    """Why the kernel can't run a model with any config, or None if it can."""
    if dims.head_dim % 8 or dims.head_dim > MAX_HEAD_DIM:
        return f"its heads are {dims.head_dim} wide, not a multiple of 8 up to {MAX_HEAD_DIM}"
    if dims.layers > MAX_LAYERS:
        return f"it has more than {MAX_LAYERS} layers"
    if dims.vocab > MAX_VOCAB:
        return f"its vocabulary is larger than {MAX_VOCAB:,}"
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
        programs=min(program_choices(dims, sm_count), key=lambda count: _longest_share(dims, count, 8)),
        warps=8,
        keys_per_thread=8,
        split_positions=256,
        protocol="tagged",
        backoff_ns=0,
    )


def program_choices(dims: Dimensions, sm_count: int) -> tuple[int, ...]:
    """Counts worth trying: every SM, or a few less if that deals the rows more evenly."""
    even = power_of_two_above(sm_count + 1) // 2
    fewest_for_hidden = ceil_div(ceil_div(dims.hidden, 8), ceil_div(dims.hidden, 8 * sm_count))
    counts = {sm_count, even, fewest_for_hidden, sm_count // 8 * 8}
    return tuple(sorted(count for count in counts if 2 * count > sm_count))


def _longest_share(dims: Dimensions, programs: int, tile_rows: int) -> int:
    """The weights of one layer that the busiest program reads."""
    layer = dims.matrices[:-1]
    return sum(ceil_div(matrix.outputs, tile_rows * programs) * matrix.parts * matrix.width for matrix in layer)
