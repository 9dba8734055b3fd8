"""Divides attention among the CTAs. The Hopper kernel's producer and consumers both follow this.

A context is cut into splits by its own length alone, so its arithmetic never depends on the rest of the batch. A longer
one has more splits, and all the splits of a step go to the CTAs round-robin, which balances long contexts against
short ones.
"""

import triton
import triton.language as tl

from kogtune.kernels import paging
from kogtune.kernels.common.attention.pages import CachedHead, PageTables
from kogtune.kernels.compiler import record

# The newest positions are left out of the tiles. Other rows of this step may be producing them, and a position must be
# computed in the same way whether they are or not.
RECENT = tl.constexpr(paging.MAX_BATCH)


@record
class Share:
    """One split of one KV head's context: every `splits`-th tile of keys and values."""

    row: tl.tensor
    kv_head: tl.tensor
    split: tl.tensor
    splits: tl.tensor
    cached: CachedHead
    end: tl.tensor  # tiles cover the positions from `cached.oldest` up to this one
    first_tile: tl.tensor
    tiles: tl.tensor
    tile_keys: tl.constexpr

    @triton.jit
    def start(self, tile: tl.tensor) -> tl.tensor:
        """Return the first position of one of the share's tiles."""
        return (self.first_tile + tile * self.splits) * self.tile_keys

    @triton.jit
    def covers(self, positions: tl.tensor) -> tl.tensor:
        return (positions >= self.cached.oldest) & (positions < self.end)


@triton.jit
def is_by_group(plan: tl.constexpr, config: tl.constexpr, position: tl.tensor) -> tl.tensor:
    """Return whether a kernel that has attention by group uses it at this position."""
    if plan.batch_rows > 1:
        return position >= 0
    else:
        return position >= config.stream_positions


@triton.jit
def split_count(config: tl.constexpr, position: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Return a context's number of splits, or 0 for an idle row. It ignores the window, so that it never falls."""
    return tl.minimum((position + config.split_positions) // config.split_positions, most)


@triton.jit
def first_task(plan: tl.constexpr, cta: tl.tensor, dealt: tl.tensor) -> tl.tensor:
    """Return which of the next tasks is a CTA's first, after `dealt` tasks have gone round."""
    return (cta + plan.ctas - dealt % plan.ctas) % plan.ctas


@triton.jit
def first_share(tables: PageTables, dealt: tl.tensor) -> tl.tensor:
    """Like `first_task`, but from the last CTA down, because the first have the most weights and do the merges."""
    plan: tl.constexpr = tables.index.plan
    return first_task(plan, plan.ctas - 1 - tables.index.in_lane, dealt)


@triton.jit
def share_at(
    tables: PageTables, layer: tl.tensor, row: tl.tensor, position: tl.tensor, splits: tl.tensor, task: tl.tensor
) -> Share:
    """Return one of a batch row's `kv_heads * splits` shares."""
    plan: tl.constexpr = tables.index.plan
    kv_head, split = task % plan.dims.kv_heads, task // plan.dims.kv_heads
    cached = tables.head(layer, row, kv_head, position)
    end, first_tile = position + 1 - RECENT, cached.oldest // plan.tile_keys + split
    left = tl.where(end > cached.oldest, tl.cdiv(end, plan.tile_keys) - first_tile, 0)
    tiles = tl.cdiv(tl.maximum(left, 0), splits)
    return Share(row, kv_head, split, splits, cached, end, first_tile, tiles, plan.tile_keys)
