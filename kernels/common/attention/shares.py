"""Divides attention among the CTAs. The Hopper kernel's producer and consumers both follow this.

A context is cut into splits by its own length alone, so its arithmetic never depends on the rest of the batch. A longer
one has more splits, and all the splits of a step go to the CTAs round-robin, which balances long contexts against
short ones.
"""

import triton
import triton.language as tl

from kogtune.kernels import paging
from kogtune.kernels.common.attention.pages import CachedHead, PageTables
from kogtune.kernels.common.sync.cta_index import CTAIndex
from kogtune.kernels.compiler import record

# A row's own position and this many before it are left out of the tiles. Other rows of the step may be producing
# them, and a position must be computed in the same way whether they are or not.
RECENT = tl.constexpr(paging.MAX_BATCH)
_EVERY_BYTE = tl.constexpr(0x0101010101010101)  # multiplying by this gives the running totals of the bytes


@record
class Share:
    """One split of one KV head's context: every `splits`-th tile of keys and values."""

    row: tl.tensor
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
def split_count(config: tl.constexpr, position: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Return a context's number of splits, or 0 for an idle row. It ignores the window, so that it never falls."""
    return tl.minimum(((position + config.split_positions).to(tl.uint32) // config.split_positions).to(tl.int32), most)


@triton.jit
def packed_splits(plan: tl.constexpr, config: tl.constexpr, row: tl.constexpr, position: tl.tensor) -> tl.tensor:
    """Return a batch row's byte of `Deal.splits`."""
    return split_count(config, position, plan.group_splits).to(tl.int64) << 8 * row


@triton.jit
def first_task(index: CTAIndex) -> tl.tensor:
    """Return a CTA's first split. The last CTAs are dealt first, as they have the fewest weights, and so are early."""
    return index.plan.ctas - 1 - index.in_lane


@record
class Deal:
    """The shares of a step's rows, numbered by row, then split, then KV head."""

    splits: tl.tensor  # each row's number of splits, as one byte of 64 bits, which saves registers
    tables: PageTables

    @triton.jit
    def count(self) -> tl.tensor:
        plan: tl.constexpr = self.tables.index.plan
        return plan.dims.kv_heads * _byte(self.splits * _EVERY_BYTE, plan.batch_rows - 1)

    @triton.jit
    def row(self, task: tl.tensor) -> tl.tensor:
        """Return the batch row that a share belongs to."""
        plan: tl.constexpr = self.tables.index.plan
        row = 0
        for earlier in tl.static_range(tl.constexpr(plan.batch_rows - 1)):
            row += (_byte(self.splits * _EVERY_BYTE, earlier) <= task // plan.dims.kv_heads).to(tl.int32)
        return row

    @triton.jit
    def share(self, task: tl.tensor, layer: tl.tensor, row: tl.tensor, position: tl.tensor) -> Share:
        plan: tl.constexpr = self.tables.index.plan
        kv_head, splits = task % plan.dims.kv_heads, _byte(self.splits, row)
        split = task // plan.dims.kv_heads + splits - _byte(self.splits * _EVERY_BYTE, row)
        cached = self.tables.head(layer, row, kv_head, position)
        end = tl.where(position - RECENT > cached.oldest, position - RECENT, 0)
        start = (cached.oldest // plan.tile_keys + split) * plan.tile_keys
        return Share(row, kv_head, split, splits, cached, start, end, splits * plan.tile_keys)


@triton.jit
def _byte(packed: tl.tensor, index: tl.tensor) -> tl.tensor:
    return (packed >> 8 * index).to(tl.int32) & 255
