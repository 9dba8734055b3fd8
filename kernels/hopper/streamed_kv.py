"""Streams keys and values through the ring, between the weights, and multiplies them on the tensor cores.

A tile is copied as boxes, each from one page. Past the share's end a page may hold anything, and even a weight of 0
would spread a NaN, so the consumers clear those values. A box that is wholly outside the share reads no memory.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kogtune.kernels.attention_plan import SWIZZLE_COLUMNS
from kogtune.kernels.common.attention.pages import PAGE_SIZE, PageTables
from kogtune.kernels.common.attention.shares import Deal, Share, deal_shares
from kogtune.kernels.common.attention.softmax import NO_SCORE, WORD_RUN, Softmax
from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.parameters import WEIGHT_BYTES
from kogtune.kernels.common.sync.cta_index import first_task
from kogtune.kernels.compiler import descriptor_type, record
from kogtune.kernels.hardware import MMA_ROWS
from kogtune.kernels.hopper.positions import Positions
from kogtune.kernels.hopper.ring import Ring, RingShape
from kogtune.kernels.plan import Plan

_COPY_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=2 * SWIZZLE_COLUMNS, element_bitwidth=16, rank=3)
_MOST_PARTIAL_VALUES = 4096  # 16 KiB, which is about what the largest ring leaves
_QUERY_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(8, 1, 8, [1, 2, 0]))
_TILE_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=2 * SWIZZLE_COLUMNS, element_bitwidth=16, rank=2))


def box(plan: Plan, ring: RingShape) -> list[int]:
    """Return the shape of one TMA box. A swizzled tile holds its keys' first 64 columns, then their next 64."""
    tile_keys = min((it.tile_keys for it in plan.attentions if it.by_group), default=MMA_ROWS)
    return [1, min(int(PAGE_SIZE), tile_keys, ring.copy_bytes // WEIGHT_BYTES // SWIZZLE_COLUMNS), SWIZZLE_COLUMNS]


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
    continuing: gl.tensor  # as in `Batch`
    config: gl.constexpr

    @gluon.jit
    def deal(self, plan: gl.constexpr, positions: Positions) -> Deal:
        """Return the step's shares, which are none while the consumers attend by head."""
        streaming = ()
        for row in gl.static_range(gl.constexpr(plan.batch_rows)):
            position = positions.of(row)
            if plan.batch_rows == 1:
                position = gl.where(position >= self.config.stream_positions, position, -1)
            streaming += (position,)  # type: ignore[assignment]
        return deal_shares(plan, self.config, streaming, self.continuing)

    @gluon.jit
    def stream(self, ring: Ring, cursor: gl.tensor, layer: gl.tensor, deal: Deal, positions: Positions) -> gl.tensor:
        """Copy this CTA's shares of one layer into the ring, in the order of `attend_by_group`."""
        plan: gl.constexpr = deal.plan
        if plan.by_group:
            for task in range(first_task(self.tables.index), deal.count(), plan.ctas):
                row = deal.row(task)
                share = deal.share(task, self.tables, layer, row, positions.of(row))
                cursor = self._stream_share(ring, cursor, plan, share)
        return cursor

    @gluon.jit
    def _stream_share(self, ring: Ring, cursor: gl.tensor, plan: gl.constexpr, share: Share) -> gl.tensor:
        keys: gl.constexpr = self.keys.block_shape[1]
        width: gl.constexpr = self.keys.block_shape[2]
        for tile in range(share.start, share.end, share.stride):
            origins = ()
            for column in gl.static_range(0, gl.constexpr(plan.key_width), width):
                for key in gl.static_range(0, gl.constexpr(plan.tile_keys), keys):
                    start = tile + key
                    wanted = (start + keys > share.cached.oldest) & (start < share.end)
                    first = gl.where(wanted, start % PAGE_SIZE, -keys)
                    page = share.cached.page(start)
                    if plan.head_planes > 1 and column < plan.head_dim:
                        page += column // plan.plane_width * self.tables.pool_pages
                        origins += ((page, first, column % plan.plane_width),)  # type: ignore[assignment]
                    else:
                        origins += ((page, first, column),)  # type: ignore[assignment]
            cursor = ring.fill(ring.fill(cursor, self.keys, origins), self.values, origins)
        return cursor


@gluon.constexpr_function
def _slices(keys: int, width: int, heads: int, warps: int) -> int:
    """Return how many slices a tile's keys are cut into: one for each warp, if their results fit in shared memory."""
    return max(1, min(warps, keys // MMA_ROWS, _MOST_PARTIAL_VALUES // (width * heads)))


@gluon.jit
def attend(ring: Ring, cta: CTA, share: Share, query_sets: gl.tuple, row_queries: gl.constexpr) -> gl.tuple:
    """Return the softmax over a share's tiles for each set of queries.

    Each slice of a tile's keys has a softmax of its own until the end, so that warps seldom wait for each other. Scores
    are `[slices, keys, queries]`, so that few of an MMA's columns are padding. Until the end, a softmax's `total` is
    not summed over the keys.
    """
    heads: gl.constexpr = query_sets[0].shape[0]
    width: gl.constexpr = query_sets[0].shape[2]
    tile_keys: gl.constexpr = cta.attention.tile_keys
    slices: gl.constexpr = _slices(tile_keys, width, heads, gl.num_warps())
    keys: gl.constexpr = tile_keys // slices
    dtype: gl.constexpr = ring.memory.dtype
    layout: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [slices, gl.num_warps() // slices, 1], [1, 16, 8])
    left: gl.constexpr = gl.DotOperandLayout(0, layout, k_width=2)
    right: gl.constexpr = gl.DotOperandLayout(1, layout, k_width=2)
    sets: gl.constexpr = len(query_sets)
    queries = [_hold(each.to(dtype).permute(1, 2, 0), right, sets == 1) for each in query_sets]
    key = keys * _along(0, slices, layout) + _along(1, keys, layout)
    no_score = gl.full([slices, 1, heads], NO_SCORE, gl.float32, layout)
    zeros = gl.zeros([slices, keys, heads], gl.float32, layout)
    running = (Softmax(no_score, zeros, gl.zeros([slices, width, heads], gl.float32, layout)),) * sets
    cursor = ring.consumer_cursor()
    for tile in range(share.start, share.end, share.stride):
        entries = ring.await_tile(cursor, tile_keys, width, _TILE_LAYOUT, cta.stopwatch)
        tile_of_keys = entries.reshape([slices, keys, width]).load(left)
        scores = [mma_v2(tile_of_keys, _operand(held, right, sets == 1, slices), zeros) for held in queries]
        cursor, weighed = ring.release(cursor), ()
        for index in gl.static_range(sets):
            is_visible = share.is_visible(tile + key, (index * heads + _along(2, heads, layout)) // row_queries)
            visible = gl.where(is_visible, scores[index] * cta.attention.scale, float("-inf"))
            weighed += (_weigh(running[index], visible, dtype, right),)  # type: ignore[assignment]
        entries = ring.await_tile(cursor, tile_keys, width, _TILE_LAYOUT, cta.stopwatch)
        values = entries.reshape([slices, keys, width]).permute([0, 2, 1]).load(left)
        if tile + tile_keys > share.end:
            is_written = tile + keys * _along(0, slices, left) + _along(2, keys, left) < share.end
            values = gl.where(is_written, values, gl.zeros_like(values))
        running = [_add_values(pair[0], pair[1], values) for pair in weighed]  # type: ignore[var-annotated]
        cursor = ring.release(cursor)
    return [_merge_slices(cta, softmax) for softmax in running]


@gluon.jit
def _hold(queries: gl.tensor, layout: gl.constexpr, in_registers: gl.constexpr) -> Any:
    """Keep a set of queries for the loop over tiles. Several sets don't fit in registers."""
    if in_registers:
        return gl.convert_layout(queries, layout)
    else:
        return gl.allocate_shared_memory(queries.dtype, queries.shape, _QUERY_LAYOUT, queries)


@gluon.jit
def _operand(held: gl.base_value, layout: gl.constexpr, in_registers: gl.constexpr, slices: gl.constexpr) -> gl.tensor:
    queries = held if in_registers else held.load(layout)
    return queries.broadcast_to(slices, queries.shape[1], queries.shape[2])


@gluon.jit
def _weigh(running: Softmax, scores: gl.tensor, dtype: gl.constexpr, layout: gl.constexpr) -> tuple[Softmax, gl.tensor]:
    """Return the softmax with these scores in all but its weighted values, and their weights as an operand."""
    top = gl.maximum(running.top, gl.max(scores, 1, keep_dims=True))
    weights, rescale = gl.exp(scores - top).to(dtype), gl.exp(running.top - top)
    total = running.total * rescale + weights.to(gl.float32)
    return Softmax(top, total, running.weighted * rescale), gl.convert_layout(weights, layout)


@gluon.jit
def _add_values(running: Softmax, weights: gl.tensor, values: gl.tensor) -> Softmax:
    return Softmax(running.top, running.total, mma_v2(values, weights, running.weighted))


@gluon.jit
def _merge_slices(cta: CTA, running: Softmax) -> Softmax:
    total = gl.sum(running.total, 1, keep_dims=True)
    return Softmax(_by_head(cta, running.top), _by_head(cta, total), _by_head(cta, running.weighted)).merge_unfused(1)


@gluon.jit
def _along(axis: gl.constexpr, size: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    """Return the indices of one of a layout's three axes, ready to broadcast."""
    first: gl.constexpr = 1 if axis == 0 else 0
    second: gl.constexpr = 1 if axis == 2 else 2
    return (
        gl.arange(0, size, gl.SliceLayout(first, gl.SliceLayout(second, layout))).expand_dims(first).expand_dims(second)
    )


@gluon.jit
def _by_head(cta: CTA, values: gl.tensor) -> gl.tensor:
    """Turn `[slices, n, query heads]` values into `[query heads, slices, n]`, laid out as the queries were."""
    return cta.layouts.regrid(values.permute(2, 0, 1), gl.constexpr(cta.attention.key_width), WORD_RUN)
