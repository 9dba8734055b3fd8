"""Computes attention over a long context: keys and values come through the ring, and tensor cores multiply them.

A KV head's tiles go to CTAs round-robin. Each CTA serves all of that head's queries, so an entry is read only once.

The producer can be one step ahead of its consumers for each stage of the ring, and those steps' entries may not be
written yet. So it streams only the older positions, and leaves the newest to common/ops/attention.py.

Tiles are counted back from the newest streamed position. The last tile's overhang gets a weight of 0, so it must be
finite. It is: the TMA gives zeros before position 0, and otherwise it holds entries from before the window.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.attention import oldest_position, receive_heads
from kogtune.kernels.common.ops.softmax import NO_SCORE, WORD_RUN, Softmax, publish_split
from kogtune.kernels.common.sync.cta_index import CTAIndex
from kogtune.kernels.compiler import descriptor_type, record
from kogtune.kernels.hopper.ring import Ring, RingShape
from kogtune.kernels.plan import MMA_ROWS, SWIZZLE_COLUMNS, Plan

_COPY_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=2 * SWIZZLE_COLUMNS, element_bitwidth=16, rank=3)
_TILE_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=2 * SWIZZLE_COLUMNS, element_bitwidth=16, rank=2))


def box(plan: Plan, ring: RingShape) -> list[int]:
    """Return the shape of one TMA copy. A swizzled tile holds its keys' first 64 columns, then their next 64."""
    width = max(plan.key_width // ring.copies_per_tile, SWIZZLE_COLUMNS)
    return [1, plan.tile_keys * plan.key_width // ring.copies_per_tile // width, width]


def descriptor_type_for(plan: Plan, ring: RingShape, dtype: str) -> str:
    return descriptor_type(dtype, box(plan, ring), _COPY_LAYOUT)


def describe(plan: Plan, ring: RingShape, entries: Any) -> TensorDescriptor:
    """Return a TMA descriptor that views the cache's keys or values as `[layers x KV heads, capacity, head_dim]`."""
    return TensorDescriptor.from_tensor(entries.flatten(0, 1), box(plan, ring), _COPY_LAYOUT)


@gluon.jit
def _streamed_end(ring: Ring, position: gl.tensor) -> gl.tensor:
    """Return the position at which streaming ends. The producer and the consumers must agree on it."""
    return position - ring.shape.stages


@record
class Share:
    """The KV tiles that one CTA takes in one layer. The producer and the consumers each compute it."""

    kv_head: gl.tensor
    split: gl.tensor  # splits with tiles count from 1, because split 0 takes the newest positions
    tiles: gl.tensor  # how many; zero or less means none
    newest: gl.tensor  # the first position of its first tile
    stride: gl.constexpr

    @gluon.jit
    def start(self, tile: gl.tensor) -> gl.tensor:
        return self.newest - tile * self.stride


@gluon.jit
def _share(index: CTAIndex, oldest: gl.tensor, end: gl.tensor) -> Share:
    """Return a CTA's share. The lowest CTAs get tiles last, as they also take the newest positions and merge splits."""
    splits: gl.constexpr = index.plan.streamed_splits
    keys: gl.constexpr = index.plan.tile_keys
    split = splits - index.in_lane // index.plan.dims.kv_heads
    tiles = gl.where(split >= 1, gl.cdiv(end - (split - 1) * keys - oldest, splits * keys), 0)
    return Share(index.in_lane % index.plan.dims.kv_heads, split, tiles, end - split * keys, splits * keys)


@record
class CacheStream:
    """The producer's view of the KV cache."""

    keys: tma.tensor_descriptor
    values: tma.tensor_descriptor
    windows: gl.tensor
    stream_positions: gl.constexpr

    @gluon.jit
    def stream(
        self, ring: Ring, index: CTAIndex, cursor: gl.tensor, live: gl.tensor, layer: gl.tensor, position: gl.tensor
    ) -> tuple[gl.tensor, gl.tensor]:
        """Copy this CTA's tiles of one layer's keys and values into the ring, if the context is long enough."""
        if position >= self.stream_positions:
            plan: gl.constexpr = index.plan
            rows: gl.constexpr = self.keys.block_shape[1]
            width: gl.constexpr = self.keys.block_shape[2]
            down: gl.constexpr = plan.tile_keys // rows
            share = _share(index, oldest_position(plan, self.windows, layer, position), _streamed_end(ring, position))
            slab = index.stack_index(layer) * plan.dims.kv_heads + share.kv_head
            for tile in range(share.tiles):
                origins = ()
                for part in gl.static_range(gl.constexpr(ring.shape.copies_per_tile)):
                    origins += ((slab, share.start(tile) + part % down * rows, part // down * width),)  # type: ignore[assignment]
                cursor, live = ring.fill_from(cursor, live, self.keys, origins)
                cursor, live = ring.fill_from(cursor, live, self.values, origins)
        return cursor, live


@gluon.jit
def attend(
    ring: Ring,
    cta: CTA,
    layer: gl.tensor,
    position: gl.tensor,
    oldest: gl.tensor,
    splits: gl.tensor,
    tag: gl.tensor,
) -> gl.tensor:
    """Attend to the streamed positions, and return the first position that is left for plain loads.

    This publishes splits 1 to `splits`, which must include every split that has tiles.
    """
    plan: gl.constexpr = cta.plan
    width: gl.constexpr = plan.key_width
    layout: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [1, gl.num_warps()], [16, 8])
    end = _streamed_end(ring, position)
    share = _share(cta.index, oldest, end)
    if (share.split >= 1) & (share.split <= splits):
        first_head = share.kv_head * plan.dims.group
        row, _, word = cta.layouts.grid(MMA_ROWS, 1, width, WORD_RUN)
        queries = receive_heads(cta, layer, position, first_head + row, row < plan.dims.group, word, tag)
        softmax = _absorb_tiles(ring, cta, share, queries.reshape([MMA_ROWS, width]), oldest, layout)
        head = gl.arange(0, MMA_ROWS, gl.SliceLayout(1, layout))[:, None]
        dim = gl.arange(0, width, gl.SliceLayout(0, layout))[None, :]
        publish_split(cta, first_head + head, share.split, dim, head < plan.dims.group, softmax, tag)
    return gl.maximum(end, oldest)


@gluon.jit
def _absorb_tiles(
    ring: Ring, cta: CTA, share: Share, queries: gl.tensor, oldest: gl.tensor, layout: gl.constexpr
) -> Softmax:
    """Return the softmax over this CTA's tiles. Warps split a tile by keys for scores, and by columns for values."""
    keys: gl.constexpr = cta.plan.tile_keys
    width: gl.constexpr = cta.plan.key_width
    dtype: gl.constexpr = ring.memory.dtype
    left: gl.constexpr = gl.DotOperandLayout(0, layout, k_width=2)
    right: gl.constexpr = gl.DotOperandLayout(1, layout, k_width=2)
    queries = gl.convert_layout(queries.to(dtype), left)
    key = gl.arange(0, keys, gl.SliceLayout(0, layout))[None, :]
    top = gl.full([MMA_ROWS, 1], NO_SCORE, gl.float32, layout)
    totals = gl.zeros([MMA_ROWS, keys], gl.float32, layout)  # summed across warps only at the end
    weighted = gl.zeros([MMA_ROWS, width], gl.float32, layout)
    cursor = ring.consumer_cursor()
    for tile in range(share.tiles):
        entries = ring.await_tile(cursor, keys, width, _TILE_LAYOUT, cta.stopwatch).permute([1, 0]).load(right)
        scores = mma_v2(queries, entries, gl.zeros_like(totals)) * cta.plan.dims.head_dim**-0.5
        cursor = ring.release(cursor)
        scores = gl.where(share.start(tile) + key >= oldest, scores, float("-inf"))
        before, top = top, gl.maximum(top, gl.max(scores, 1, keep_dims=True))
        weights, rescale = gl.exp(scores - top).to(dtype), gl.exp(before - top)
        totals = totals * rescale + weights.to(gl.float32)
        weights = gl.convert_layout(weights, left)
        entries = ring.await_tile(cursor, keys, width, _TILE_LAYOUT, cta.stopwatch).load(right)
        weighted = mma_v2(weights, entries, weighted * rescale)
        cursor = ring.release(cursor)
    return Softmax(top, gl.sum(totals, 1, keep_dims=True), weighted).relative_to(top)
