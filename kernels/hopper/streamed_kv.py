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
from kogtune.kernels.common.attention.shares import Deal, Share, split_count
from kogtune.kernels.common.attention.softmax import NO_SCORE, WORD_RUN, Softmax
from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.parameters import WEIGHT_BYTES
from kogtune.kernels.compiler import descriptor_type, record
from kogtune.kernels.hopper.ring import Ring, RingShape
from kogtune.kernels.plan import SWIZZLE_COLUMNS, Plan

_COPY_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=2 * SWIZZLE_COLUMNS, element_bitwidth=16, rank=3)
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
    def stream(self, ring: Ring, cursor: gl.tensor, layer: gl.tensor, positions: gl.tensor) -> gl.tensor:
        """Copy this CTA's shares of one layer into the ring, in the order of `attend_by_group`."""
        plan: gl.constexpr = self.tables.index.plan
        if plan.attends_by_group:
            rows = gl.arange(0, plan.batch_rows, positions.type.layout)
            splits = split_count(self.config, positions, plan.group_splits)
            if plan.batch_rows == 1:
                splits = gl.where(positions >= self.config.stream_positions, splits, 0)
            deal = Deal(gl.sum(splits.to(gl.int64) << 8 * rows, 0), self.tables)
            for task in range(deal.first(), deal.count(), plan.ctas):
                row = deal.row(task)
                position = gl.max(gl.where(rows == row, positions, -1), 0)
                cursor = self._stream_share(ring, cursor, deal.share(task, layer, row, position))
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
            cursor = ring.fill_from(ring.fill_from(cursor, self.keys, origins), self.values, origins)
        return cursor


@gluon.jit
def _overhang(share: Share, start: gl.tensor, keys: gl.constexpr) -> gl.tensor:
    """Return how far the box from position `start` would reach past the share's end."""
    return gl.maximum(start + keys - share.end, 0)


@gluon.jit
def attend(ring: Ring, cta: CTA, share: Share, queries: gl.tensor) -> Softmax:
    """Return the softmax over a share's tiles.

    Scores are `[keys, query heads]`, so that few of an MMA's columns are padding. The warps split a tile by keys for
    the scores, and by columns for the values.
    """
    keys: gl.constexpr = cta.plan.tile_keys
    heads: gl.constexpr = queries.shape[0]
    width: gl.constexpr = queries.shape[2]
    box_keys: gl.constexpr = _box_keys(keys, gl.constexpr(ring.shape.copy_bytes))
    dtype: gl.constexpr = ring.memory.dtype
    layout: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [gl.num_warps(), 1], [16, 8])
    left: gl.constexpr = gl.DotOperandLayout(0, layout, k_width=2)
    right: gl.constexpr = gl.DotOperandLayout(1, layout, k_width=2)
    queries = gl.convert_layout(queries.to(dtype).reshape(heads, width).permute(1, 0), right)
    key = gl.arange(0, keys, gl.SliceLayout(1, layout))[:, None]
    top = gl.full([1, heads], NO_SCORE, gl.float32, layout)
    totals = gl.zeros([keys, heads], gl.float32, layout)  # summed across warps only at the end
    weighted = gl.zeros([width, heads], gl.float32, layout)
    cursor = ring.consumer_cursor()
    for tile in range(share.start, share.end, share.stride):
        entries = ring.await_tile(cursor, keys, width, _TILE_LAYOUT, cta.stopwatch).load(left)
        scores = mma_v2(entries, queries, gl.zeros_like(totals)) * cta.plan.dims.head_dim**-0.5
        cursor = ring.release(cursor)
        start = tile + key // box_keys * box_keys
        position = tile + key - _overhang(share, start, box_keys)
        scores = gl.where(position >= gl.maximum(start, share.cached.oldest), scores, float("-inf"))
        before, top = top, gl.maximum(top, gl.max(scores, 0, keep_dims=True))
        weights, rescale = gl.exp(scores - top).to(dtype), gl.exp(before - top)
        totals = totals * rescale + weights.to(gl.float32)
        weights = gl.convert_layout(weights, right)
        values = ring.await_tile(cursor, keys, width, _TILE_LAYOUT, cta.stopwatch).permute([1, 0]).load(left)
        weighted = mma_v2(values, weights, weighted * rescale)
        cursor = ring.release(cursor)
    total = gl.sum(totals, 0, keep_dims=True)
    return Softmax(_by_head(cta, top, width), _by_head(cta, total, width), _by_head(cta, weighted, width))


@gluon.jit
def _by_head(cta: CTA, values: gl.tensor, width: gl.constexpr) -> gl.tensor:
    """Turn `[n, query heads]` values into `[query heads, 1, n]`, laid out as the queries were."""
    return cta.layouts.regrid(values.permute(1, 0).reshape(values.shape[1], 1, values.shape[0]), width, WORD_RUN)
