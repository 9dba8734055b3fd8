"""Plans how one lane's attention is divided among its CTAs and their threads."""

from dataclasses import dataclass

from kogtune.kernels.attention import Attention
from kogtune.kernels.dimensions import power_of_two_above
from kogtune.kernels.hardware import GROUP_WORDS, MMA_COLUMNS, MMA_ROWS

SWIZZLE_COLUMNS = 64  # the TMA lays keys out for the tensor cores in runs of 128 bytes
_MAX_QUERY_SETS = 4
_WARP_COLUMNS = 256  # a warp loads this much of a key at once
_MAX_QUERY_VALUES = 4096  # in all the sets together; with more, a warp's queries and sums wouldn't fit in registers
_WIDEST_EARLY = 128
_MAX_HEAD_SPLITS = 16
_MAX_GROUP_SPLITS = 31  # a batch's total must fit a byte


@dataclass(frozen=True, kw_only=True)
class AttentionPlan(Attention):
    """One shape of attention, for one config."""

    ctas: int
    batch_rows: int
    has_ring: bool
    tile_values: int  # the size of a tile of keys or values
    # The workspace offsets of its inputs, its outputs and its splits' results.
    reads: int = 0
    writes: int = 0
    partials: int = 0

    @property
    def padded_head_dim(self) -> int:
        return power_of_two_above(self.head_dim)

    @property
    def key_loads(self) -> int:
        """The loads that a warp needs for one key. A thread holds that many times fewer keys at once."""
        return max(self.padded_head_dim // _WARP_COLUMNS, 1)

    @property
    def head_splits(self) -> int:
        """The most CTAs that may share one query head's context (split-KV), in attention by head."""
        return max(1, min(self.ctas // self.heads, _MAX_HEAD_SPLITS))

    @property
    def key_width(self) -> int:
        """The width of a tile of keys or values."""
        return max(self.padded_head_dim, SWIZZLE_COLUMNS)

    @property
    def tile_keys(self) -> int:
        keys = self.tile_values // self.key_width
        return keys if self.has_ring else max(keys, MMA_ROWS)

    @property
    def by_group(self) -> bool:
        """Whether the kernel has attention by group. A batch always uses it, and one row only for a long context."""
        return self.tile_keys >= MMA_ROWS

    @property
    def recent(self) -> int:
        """How many positions before a row's own are left out of its tiles.

        Other rows of a batch's step may be producing them, and a position must be computed in the same way whether
        they are or not.
        """
        return self.batch_rows if self.batch_rows > 1 else 0

    @property
    def loads_early(self) -> bool:
        """Whether attention by group has registers to load keys and values ahead of their use."""
        return self.key_width <= _WIDEST_EARLY

    @property
    def polls_together(self) -> bool:
        """Whether it waits for its queries, key and value at once. In plain Triton, many or wide ones would spill."""
        return self.has_ring or self.padded_group * self.key_width <= MMA_COLUMNS * _WIDEST_EARLY

    @property
    def group_splits(self) -> int:
        """The most CTAs that may share one KV head's context, in attention by group. It is at least `head_splits`."""
        return max(1, min(self.ctas // self.kv_heads, _MAX_GROUP_SPLITS))

    @property
    def most_splits(self) -> int:
        return self.group_splits if self.by_group else self.head_splits

    @property
    def padded_group(self) -> int:
        return max(power_of_two_above(self.group), MMA_COLUMNS)

    @property
    def row_queries(self) -> int:
        """The columns that each row takes when several attend to the same tiles."""
        return power_of_two_above(self.group)

    @property
    def query_sets(self) -> int:
        """How many sets of `padded_group` queries may share a tile. Tiles in registers leave room for only one."""
        room = _MAX_QUERY_VALUES // (self.padded_group * self.key_width) if self.has_ring else 1
        return max(1, min(self.batch_rows * self.row_queries // self.padded_group, room, _MAX_QUERY_SETS))

    @property
    def shared_rows(self) -> int:
        """The most rows of one sequence that share a read of its keys and values."""
        rows = min(self.query_sets * self.padded_group // self.row_queries, self.batch_rows)
        return rows if self.group_splits >= self.sharing_splits else 1

    @property
    def sharing_splits(self) -> int:
        """The fewest splits at which rows share. Below it, their own shares take a CTA at most two turns."""
        return max(2 * self.ctas // (self.batch_rows * self.kv_heads) + 1, 2)

    @property
    def partial_words(self) -> int:
        """The size of a split's result: its weighted values, then four words for its top score and total weight."""
        return self.head_dim + GROUP_WORDS

    @property
    def all_partial_words(self) -> int:
        return self.batch_rows * self.heads * self.most_splits * self.partial_words
