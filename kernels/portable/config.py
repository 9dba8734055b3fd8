"""Lists the portable kernel's parameters, their legal values on a card, and a default for an untuned card."""

from dataclasses import dataclass, replace
from typing import Any

from kogtune.kernels.common.parameters import COMMON_CHOICES, NEVER, WEIGHT_BYTES, most_even_cta_count, out_of_range
from kogtune.kernels.dimensions import Dimensions, power_of_two_above
from kogtune.kernels.hardware import MMA_COLUMNS, MMA_ROWS, PAGE_WORDS

_OTHER_REGISTERS = 56  # indices, addresses and results; with fewer the kernel spills heavily
MOST_TILE_KEYS = 4  # for each thread; with more, attention on the matrix units spills
_LARGEST_KEY_TILE = 8192  # values; the keys and values together take half of an MI300X's shared memory
_ATTENTION_SCRATCH_BYTES = 16384  # for queries and weights

# Every parameter but `programs`, whose range comes from the card.
CHOICES: dict[str, tuple[Any, ...]] = {
    "tile_width": (128, 256, 512, 1024, 2048, 4096),
    "tile_rows": (4, 8, 16, 32, 64, 128),
    "tiles_ahead": (1, 2, 3, 4),
    "double_buffer": (False, True),
    "evict_first": (False, True),
    "warps": (2, 4, 8, 16),
    **COMMON_CHOICES,
    "stream_positions": (*COMMON_CHOICES["stream_positions"], NEVER),
}


@dataclass(frozen=True)
class Card:
    """A device's resources. All except `sm_count` are for one SM, or one CU on AMD."""

    sm_count: int
    registers: int
    shared_bytes: int  # the most that one CTA may have
    warp_size: int
    thread_registers: int = 255  # the most that one thread may have, on NVIDIA and AMD alike
    spills_wide_tiles: bool = False  # of more than 1,024 columns, with the installed Triton


# In the interpreter each CTA is a process, so only their number is limited.
INTERPRETER_CARD = Card(sm_count=16, registers=1 << 30, shared_bytes=1 << 30, warp_size=32, thread_registers=1 << 30)


@dataclass(frozen=True)
class PortableConfig:
    """The parameters that the tuner searches. Their names and values are stored, so they must not change."""

    # Tile
    tile_width: int
    tile_rows: int
    tiles_ahead: int  # tiles that a CTA holds in registers or is loading into them
    evict_first: bool  # weights leave the caches first, which keeps the KV entries and the exchange there
    # Lane
    programs: int  # CTAs per lane
    warps: int
    keys_per_thread: int  # the keys that each thread of attention has in flight
    split_positions: int  # a head's context gets another CTA for every this many positions
    # Barrier
    protocol: str
    backoff_ns: int  # sleep between polls
    copies: int = 1  # copies of the polled buffers: one for all CTAs, or one near each chiplet
    stream_positions: int = 1024  # from this position on, one row attends on the matrix units, as a batch does
    double_buffer: bool = False  # half of the tiles load while the other half are multiplied
    # Several lanes
    collective: str = "one-shot"  # an all-reduce sends to every lane, or ("two-shot") to one that sends back
    grouped: bool = False  # each lane's CTAs are on one chiplet, as far as they fit

    @property
    def in_flight_bytes(self) -> int:
        tiles = self.tiles_ahead + self.tiles_ahead % 2 * self.double_buffer  # its halves are rounded up
        return tiles * self.tile_rows * self.tile_width * WEIGHT_BYTES

    def problem(self, card: Card, batched: bool = False) -> str | None:
        """Return why this config can't run on a card, or None if it can."""
        if problem := out_of_range(self, CHOICES, card.sm_count):
            return problem
        threads = self.warps * card.warp_size
        if threads > self.tile_width or self.warps > self.tile_rows:
            return "a tile must have a row for each warp, and a column for each thread"
        if self.double_buffer and (batched or self.tiles_ahead == 1):
            return "double buffering needs one row, and at least two tiles ahead"
        if batched and (self.tile_rows < MMA_ROWS or self.tile_width > 2 * PAGE_WORDS):
            return f"a batch needs tiles of at least {MMA_ROWS} rows and at most {2 * PAGE_WORDS} columns"
        needed, available = self._registers(card, batched), min(card.registers // threads, card.thread_registers)
        if needed > available:
            return f"a thread would need about {needed} registers, and has {available}"
        if (shared := self.shared_bytes(card, batched)) > card.shared_bytes:
            return f"a CTA may need {shared:,} bytes of shared memory, and has {card.shared_bytes:,}"
        return None

    def key_tile_values(self, warp_size: int) -> int:
        """Return the size of a tile of keys on the matrix units. A load takes 8 values, and two tiles are held."""
        return min(8 * min(self.keys_per_thread, MOST_TILE_KEYS) * self.warps * warp_size, _LARGEST_KEY_TILE)

    def shared_bytes(self, card: Card, batched: bool = False) -> int:
        """Estimate the shared memory through which Triton moves keys and values, inputs, or the warps' products.

        On AMD, a batch's tiles pass through it too, on their way to the matrix cores.
        """
        attention = 2 * WEIGHT_BYTES * self.key_tile_values(card.warp_size) + _ATTENTION_SCRATCH_BYTES
        products = 4 * self.warps * card.warp_size * self.tile_rows
        tile = (self.tile_rows + 2 * MMA_COLUMNS) * self.tile_width * WEIGHT_BYTES if batched else 4 * self.tile_width
        return max(attention, products, tile)

    def _registers(self, card: Card, batched: bool) -> int:
        """Estimate a thread's registers. Each warp holds a GEMV's fp32 inputs, and attention reuses the space."""
        threads = self.warps * card.warp_size
        inputs = 3 * MMA_COLUMNS * self.tile_width // threads if batched else self.tile_width // card.warp_size
        return max(self.in_flight_bytes // 4 // threads + inputs, 12 * self.keys_per_thread) + _OTHER_REGISTERS


def default_config(dims: Dimensions, card: Card, batched: bool = False) -> PortableConfig:
    """Return a config with tiles as wide as the model's rows or its experts', cut down until it fits the card."""
    rows = MMA_ROWS if batched else 8
    ctas = most_even_cta_count(dims, card.sm_count, rows)
    columns = min(dims.hidden, dims.experts.ffn) if dims.experts else dims.hidden
    widest = min(max(power_of_two_above(columns), 8 * card.warp_size), 16384 // rows)
    most_ahead = 2
    # These builds would spill otherwise. A narrower tile holds fewer of its inputs in registers.
    if dims.delay or dims.sinks:
        widest = min(widest, 1024)
    elif dims.deltanet and dims.experts and not batched:
        most_ahead = 1
    elif (dims.widest_head > 128 or card.spills_wide_tiles) and widest > 1024 and card.warp_size == 32:
        widest, most_ahead = 1024, 4
    wanted = PortableConfig(
        tile_width=widest,
        tile_rows=rows,
        tiles_ahead=most_ahead,
        evict_first=True,
        programs=ctas,
        warps=8,
        keys_per_thread=4,
        split_positions=256,
        protocol="tagged",
        backoff_ns=0,
        stream_positions=1024 if dims.widest_head <= 128 else NEVER,  # with wider heads it would spill
    )
    would_spill = dims.widest_head > 256 and card.warp_size == 64  # AMD gives a thread more registers with fewer warps
    smaller = [
        replace(wanted, warps=warps, tile_width=width, tiles_ahead=ahead, keys_per_thread=keys)
        for warps in ((4, 2) if would_spill else (8, 4, 2))
        for width in reversed(CHOICES["tile_width"])
        for ahead in range(most_ahead, 0, -1)
        for keys in (4, 2)
        if width <= widest
    ]
    return next((config for config in smaller if config.problem(card, batched) is None), smaller[-1])


def interpreter_config(dims: Dimensions, cores: int, lanes: int = 1, batched: bool = False) -> PortableConfig:
    """Return a config that gives every CTA a few large tiles, as the interpreter's cost is mostly per operation."""
    ctas = max(min(max(cores, 3), 8) // lanes, 1)
    return replace(
        default_config(dims, INTERPRETER_CARD),
        tile_width=min(max(power_of_two_above(dims.hidden), 128), 1024),
        tile_rows=min(max(power_of_two_above(dims.hidden // ctas + 1) // 2, MMA_ROWS if batched else 4), 128),
        tiles_ahead=1,
        programs=ctas,
        warps=2,
        stream_positions=1024,
    )
