"""Divides attention among the CTAs. The Hopper kernel's producer and consumers both follow this.

A context is cut into splits by its own length alone, so its arithmetic never depends on the rest of the batch. A longer
one has more splits, and all the splits of a step go to the CTAs round-robin, which balances long contexts against
short ones.

Adjacent rows of one long sequence read its keys and values once. The first of them takes the tiles for its *followers*
too, and each follower takes only its last split, which at such lengths has just the recent positions.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.attention.pages import CachedHead, PageTables
from kogtune.kernels.common.step_state import has_row, rows_after
from kogtune.kernels.compiler import record

_EVERY_BYTE = tl.constexpr(0x0101010101010101)  # multiplying by this gives the running totals of the bytes


@record
class Share:
    """One split of one KV head's context, for `rows` adjacent rows of a sequence."""

    row: tl.tensor
    rows: tl.tensor
    kv_head: tl.tensor
    split: tl.tensor
    splits: tl.tensor
    cached: CachedHead
    # Its tiles begin at the positions in `range(start, end, stride)`, and cover those from `cached.oldest` up to `end`.
    start: tl.tensor
    end: tl.tensor
    stride: tl.tensor

    @triton.jit
    def covers(self, positions: tl.tensor) -> tl.tensor:
        return (positions >= self.cached.oldest) & (positions < self.end)

    @triton.jit
    def is_visible(self, positions: tl.tensor, ahead: tl.tensor) -> tl.tensor:
        """Return whether the row that is `ahead` of the first attends to these positions of a tile."""
        return (positions - ahead >= self.cached.window_start) & (positions - ahead <= self.end - self.rows)


@triton.jit
def split_count(plan: tl.constexpr, config: tl.constexpr, position: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Return a context's number of splits, or 0 for an idle row. It ignores the window, so that it never falls."""
    each: tl.constexpr = config.split_positions // plan.key_loads  # the widest heads take twice as long for a key
    return tl.minimum(((position + each).to(tl.uint32) // each).to(tl.int32), most)


@record
class Deal:
    """The shares of a step's rows, numbered by row, then split, then KV head."""

    taken: tl.tensor  # how many splits each row takes, as one byte of 64 bits, which saves registers
    followers: tl.tensor  # a mask of rows
    plan: tl.constexpr  # an `AttentionPlan`
    config: tl.constexpr

    @triton.jit
    def count(self) -> tl.tensor:
        return self.plan.kv_heads * _byte(self.taken * _EVERY_BYTE, self.plan.batch_rows - 1)

    @triton.jit
    def row(self, task: tl.tensor) -> tl.tensor:
        """Return the batch row that a share belongs to."""
        row = 0
        for earlier in tl.static_range(tl.constexpr(self.plan.batch_rows - 1)):
            row += (_byte(self.taken * _EVERY_BYTE, earlier) <= task // self.plan.kv_heads).to(tl.int32)
        return row

    @triton.jit
    def share(
        self, task: tl.tensor, tables: PageTables, layer: tl.tensor, row: tl.tensor, position: tl.tensor
    ) -> Share:
        plan: tl.constexpr = self.plan
        kv_head, splits = task % plan.kv_heads, split_count(plan, self.config, position, plan.group_splits)
        split = task // plan.kv_heads + splits - _byte(self.taken * _EVERY_BYTE, row)
        cached, rows, tiled_splits = tables.head(plan, layer, row, kv_head, position), 1, splits
        if plan.shared_rows > 1:
            tiled_splits -= (splits >= plan.sharing_splits).to(tl.int32)
            rows += tl.where(split < tiled_splits, rows_after(self.followers, row), 0)
        end, tile = position + rows - 1 - plan.recent, split
        if tables.index.plan.dims.windowed:  # a tile stays in its split as the window moves, so that rows can share it
            tile += (cached.oldest // plan.tile_keys + tiled_splits - 1 - split) // tiled_splits * tiled_splits
        end = tl.where((end > cached.oldest) & (split < tiled_splits), end, 0)
        start, stride = tile * plan.tile_keys, tiled_splits * plan.tile_keys
        return Share(row, rows, kv_head, split, splits, cached, start, end, stride)


@triton.jit
def deal_shares(plan: tl.constexpr, config: tl.constexpr, positions: tl.tuple, continuing: tl.tensor) -> Deal:
    """Deal a step's shares. An idle row's position is -1, and `continuing` is `Batch.continuing`."""
    taken, followers, run, before = tl.cast(0, tl.int64), 0, 0, 0
    for row in tl.static_range(len(positions)):
        splits = split_count(plan, config, positions[row], plan.group_splits)
        if plan.shared_rows > 1:
            can_share = has_row(continuing, row) & (splits == before) & (splits >= plan.sharing_splits)
            follows = can_share & (run < plan.shared_rows)
            followers, run, before = followers | follows.to(tl.int32) << row, tl.where(follows, run + 1, 1), splits
            splits = tl.where(follows, 1, splits)
        taken |= splits.to(tl.int64) << 8 * row
    return Deal(taken, followers, plan, config)


@triton.jit
def _byte(packed: tl.tensor, index: tl.tensor) -> tl.tensor:
    return (packed >> 8 * index).to(tl.int32) & 255
