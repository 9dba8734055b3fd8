"""Streams DeltaNet's matrices through the ring, between the weights.

The ring leaves L1 little room for loads in flight, so plain loads of a matrix would take several round trips. A tile is
some of a matrix's rows. The TMA pads a small matrix with zeros.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.delta_heads import KEY_RUN, HeadDeal
from kogtune.kernels.common.sync.cta_index import CTAIndex, first_task
from kogtune.kernels.compiler import descriptor_type, record
from kogtune.kernels.hopper import ptx
from kogtune.kernels.hopper.positions import Positions
from kogtune.kernels.hopper.ring import Ring, RingShape
from kogtune.kernels.plan import DELTA_WIDTH
from kogtune.kernels.releases import reinterpret, thread_barrier

_COPY_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=3)
_IN_ORDER = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]))
_ROW_BYTES = gl.constexpr(4 * DELTA_WIDTH.value)


def descriptor_type_for(ring: RingShape) -> str:
    return descriptor_type("fp32", _box(ring), _COPY_LAYOUT)


def describe(ring: RingShape, matrices: Any) -> TensorDescriptor:
    """Return a TMA descriptor that views the pool's matrices as `[every head, value_dim, key_dim]`."""
    return TensorDescriptor.from_tensor(matrices.flatten(0, 2), _box(ring), _COPY_LAYOUT)


def _box(ring: RingShape) -> list[int]:
    return [1, ring.copy_bytes // _ROW_BYTES.value, DELTA_WIDTH.value]


@record
class StateStream:
    """The producer's view of the state pool."""

    matrices: tma.tensor_descriptor  # any descriptor, unless the plan `streams_state`
    continuing: gl.tensor  # as in `Batch`
    slots: gl.tensor  # as `Batch.state_slots`
    index: CTAIndex

    @gluon.jit
    def deal(self, positions: Positions) -> HeadDeal:
        plan: gl.constexpr = self.index.plan
        live = gl.to_tensor(0)
        for row in gl.static_range(gl.constexpr(plan.batch_rows * plan.streams_state)):
            live |= (positions.of(row) >= 0).to(gl.int32) << row
        return HeadDeal(live & ~self.continuing, self.slots, plan)

    @gluon.jit
    def stream(self, ring: Ring, cursor: gl.tensor, layer: gl.tensor, deal: HeadDeal) -> gl.tensor:
        """Copy this CTA's matrices of one layer into the ring, in the order of `run_delta_rule`."""
        rows: gl.constexpr = self.matrices.block_shape[1]
        for task in range(first_task(self.index), deal.count(), self.index.plan.ctas):
            head = deal.head(layer, task).index()
            for first in range(0, ptx.opaque(DELTA_WIDTH), rows * ring.shape.copies_per_tile):
                origins = ()
                for part in gl.static_range(gl.constexpr(ring.shape.copies_per_tile)):
                    origins += ((head, first + part * rows, 0),)  # type: ignore[assignment]
                cursor = ring.fill(cursor, self.matrices, origins)
        return cursor


@gluon.jit
def take_matrix(ring: Ring, cta: CTA) -> gl.tensor:
    """Take a matrix's tiles from the ring, and return them as one `matrix_grid`."""
    rows: gl.constexpr = ring.shape.copies_per_tile * ring.shape.copy_bytes // _ROW_BYTES
    shape: gl.constexpr = [ring.shape.stages, rows, DELTA_WIDTH // KEY_RUN, KEY_RUN]
    tiles = reinterpret(ring.memory, gl.float32, shape, _IN_ORDER)
    layout: gl.constexpr = cta.layouts.grid(rows, 1, KEY_RUN, 4)[0].type.layout
    cursor, parts = ring.consumer_cursor(), ()
    thread_barrier()  # from here the warps go on by themselves, and move the cursor
    for _ in gl.static_range(DELTA_WIDTH // rows):
        stages = ring.await_by_warp(cursor, 1, cta.stopwatch)
        parts += (tiles.index(stages[0]).load(layout),)  # type: ignore[assignment]
        cursor = ring.release_by_warp(cursor, 1)
    return gl.convert_layout(_stacked(parts, 0, len(parts)), layout, assert_trivial=True)


@gluon.jit
def _stacked(parts: gl.tuple, first: gl.constexpr, count: gl.constexpr) -> gl.tensor:
    """Lay a power of two of tensors end to end, along their first axis."""
    if count == 1:
        return parts[first]
    else:
        both = gl.join(_stacked(parts, first, count // 2), _stacked(parts, first + count // 2, count // 2))
        return both.permute(3, 0, 1, 2).reshape(2 * both.shape[0], both.shape[1], both.shape[2])
