"""Streams keys and values through the ring, between the weights, and multiplies them on the tensor cores.

A tile is copied as boxes, each from one page. Past the share's end a page may hold anything, and even a weight of 0
would spread a NaN. So a box that overhangs the end is shifted back until it ends there, and the TMA gives zeros for
whatever then lies before its page. A box that is wholly outside the share is all zeros, and reads no memory.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kogtune.kernels.common.attention.pages import PAGE_SIZE, PageTables
from kogtune.kernels.common.attention.shares import Deal, Share, first_task, packed_splits
from kogtune.kernels.common.attention.softmax import NO_SCORE, WORD_RUN, Softmax
from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.parameters import WEIGHT_BYTES
from kogtune.kernels.compiler import descriptor_type, record
from kogtune.kernels.hardware import MMA_ROWS
from kogtune.kernels.hopper.positions import Positions
from kogtune.kernels.hopper.ring import Ring, RingShape
from kogtune.kernels.plan import SWIZZLE_COLUMNS, Plan

_COPY_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=2 * SWIZZLE_COLUMNS, element_bitwidth=16, rank=3)
_MOST_PARTIAL_VALUES = 4096  # 16 KiB, which is about what the largest ring leaves
_TILE_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=2 * SWIZZLE_COLUMNS, element_bitwidth=16, rank=2))


@gluon.constexpr_function
def _box_keys(tile_keys: int, copy_bytes: int) -> int:
    return min(int(PAGE_SIZE), tile_keys, copy_bytes // WEIGHT_BYTES // SWIZZLE_COLUMNS)


def box(plan: Plan, ring: RingShape) -> list[int]:
    """Return the shape of one TMA box. A swizzled tile holds its keys' first 64 columns, then their next 64."""
    return [1, _box_keys(plan.tile_keys, ring.copy_bytes), SWIZZLE_COLUMNS]


def descriptor_type_for(plan: Plan, ring: RingShape, dtype: str) -> str:
    return descriptor_type(dtype, box(plan, ring), _COPY_LAYOUT)


def describe(plan: Plan, ring: RingShape, entries: Any) -> TensorDescriptor:
    """Return a TMA descriptor that views the pool's keys or values as `[pages, PAGE_SIZE, head_dim]`."""
    pages = entries.view(-1, int(PAGE_SIZE), entries.shape[-1])
    return TensorDescriptor.from_tensor(pages, box(plan, ring), _COPY_LAYOUT)


@record
class CacheStream:
    """The producer's view of the KV pool."""

    keys: tma.tensor_descriptor
    values: tma.tensor_descriptor
    tables: PageTables
    config: gl.constexpr

    @gluon.jit
    def deal(self, positions: Positions) -> Deal:
        """Return the step's shares, which are none while the consumers attend by head."""
        plan: gl.constexpr = self.tables.index.plan
        splits = gl.cast(0, gl.int64)
        for row in gl.static_range(gl.constexpr(plan.batch_rows)):
            splits |= packed_splits(plan, self.config, row, positions.of(row))
        if plan.batch_rows == 1:
            splits = gl.where(positions.of(0) >= self.config.stream_positions, splits, 0)
        return Deal(splits, self.tables)

    @gluon.jit
    def stream(self, ring: Ring, cursor: gl.tensor, layer: gl.tensor, deal: Deal, positions: Positions) -> gl.tensor:
        """Copy this CTA's shares of one layer into the ring, in the order of `attend_by_group`."""
        plan: gl.constexpr = self.tables.index.plan
        if plan.attends_by_group:
            for task in range(first_task(self.tables.index), deal.count(), plan.ctas):
                row = deal.row(task)
                cursor = self._stream_share(ring, cursor, deal.share(task, layer, row, positions.of(row)))
        return cursor

    @gluon.jit
    def _stream_share(self, ring: Ring, cursor: gl.tensor, share: Share) -> gl.tensor:
        plan: gl.constexpr = self.tables.index.plan
        keys: gl.constexpr = self.keys.block_shape[1]
        width: gl.constexpr = self.keys.block_shape[2]
        for tile in range(share.start, share.end, share.stride):
            origins = ()
            for column in gl.static_range(0, gl.constexpr(plan.key_width), width):
                for key in gl.static_range(0, gl.constexpr(plan.tile_keys), keys):
                    start = tile + key
                    wanted = (start + keys > share.cached.oldest) & (start < share.end)
                    first = gl.where(wanted, start % PAGE_SIZE - _overhang(share, start, keys), -keys)
                    origins += ((share.cached.page(start), first, column),)  # type: ignore[assignment]
            cursor = ring.fill(ring.fill(cursor, self.keys, origins), self.values, origins)
        return cursor


@gluon.jit
def _overhang(share: Share, start: gl.tensor, keys: gl.constexpr) -> gl.tensor:
    """Return how far the box from position `start` would reach past the share's end."""
    return gl.maximum(start + keys - share.end, 0)


@gluon.constexpr_function
def _slices(keys: int, width: int, heads: int, warps: int) -> int:
    """Return how many slices a tile's keys are cut into: one for each warp, if their results fit in shared memory."""
    return max(1, min(warps, keys // MMA_ROWS, _MOST_PARTIAL_VALUES // (width * heads)))


@gluon.jit
def attend(ring: Ring, cta: CTA, share: Share, queries: gl.tensor) -> Softmax:
    """Return the softmax over a share's tiles.

    Each slice of a tile's keys has a softmax of its own until the end, so that warps seldom wait for each other. Scores
    are `[slices, keys, query heads]`, so that few of an MMA's columns are padding.
    """
    heads: gl.constexpr = queries.shape[0]
    width: gl.constexpr = queries.shape[2]
    tile_keys: gl.constexpr = cta.plan.tile_keys
    slices: gl.constexpr = _slices(tile_keys, width, heads, gl.num_warps())
    keys: gl.constexpr = tile_keys // slices
    box_keys: gl.constexpr = _box_keys(tile_keys, gl.constexpr(ring.shape.copy_bytes))
    dtype: gl.constexpr = ring.memory.dtype
    layout: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [slices, gl.num_warps() // slices, 1], [1, 16, 8])
    left: gl.constexpr = gl.DotOperandLayout(0, layout, k_width=2)
    right: gl.constexpr = gl.DotOperandLayout(1, layout, k_width=2)
    queries = gl.convert_layout(queries.to(dtype).permute(1, 2, 0), right).broadcast_to(slices, width, heads)
    key = gl.arange(0, keys, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :][:, :, None]
    key += keys * gl.arange(0, slices, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None, None]
    top = gl.full([slices, 1, heads], NO_SCORE, gl.float32, layout)
    totals = gl.zeros([slices, keys, heads], gl.float32, layout)  # summed across threads only at the end
    weighted = gl.zeros([slices, width, heads], gl.float32, layout)
    cursor = ring.consumer_cursor()
    for tile in range(share.start, share.end, share.stride):
        entries = ring.await_tile(cursor, tile_keys, width, _TILE_LAYOUT, cta.stopwatch)
        scores = mma_v2(entries.reshape([slices, keys, width]).load(left), queries, gl.zeros_like(totals))
        cursor = ring.release(cursor)
        start = tile + key // box_keys * box_keys
        real = tile + key - _overhang(share, start, box_keys) >= gl.maximum(start, share.cached.oldest)
        scores = gl.where(real, scores * cta.plan.dims.attention_scale, float("-inf"))
        before, top = top, gl.maximum(top, gl.max(scores, 1, keep_dims=True))
        weights, rescale = gl.exp(scores - top).to(dtype), gl.exp(before - top)
        totals = totals * rescale + weights.to(gl.float32)
        weights = gl.convert_layout(weights, right)
        entries = ring.await_tile(cursor, tile_keys, width, _TILE_LAYOUT, cta.stopwatch)
        values = entries.reshape([slices, keys, width]).permute([0, 2, 1]).load(left)
        weighted = mma_v2(values, weights, weighted * rescale)
        cursor = ring.release(cursor)
    total = gl.sum(totals, 1, keep_dims=True)
    return Softmax(_by_head(cta, top), _by_head(cta, total), _by_head(cta, weighted)).merge_along(1)


@gluon.jit
def _by_head(cta: CTA, values: gl.tensor) -> gl.tensor:
    """Turn `[slices, n, query heads]` values into `[query heads, slices, n]`, laid out as the queries were."""
    return cta.layouts.regrid(values.permute(2, 0, 1), gl.constexpr(cta.plan.key_width), WORD_RUN)
