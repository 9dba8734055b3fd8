"""Implements a ring of tiles in shared memory, which the TMA fills.

The producer warp runs ahead of the activations, so memory stays busy through the exchanges. The producer and the
consumers each keep a cursor that counts tiles modulo twice the ring's length. It gives both the stage and the parity of
that stage's mbarriers.

The copies in flight are limited, because every poll queues behind them. But some SMs are further from memory than
others, and all CTAs wait for the slowest, so a CTA whose consumers are short of tiles is allowed more.
"""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from kogtune.kernels.common.stopwatch import MEMORY, Stopwatch
from kogtune.kernels.compiler import Constants, record
from kogtune.kernels.dimensions import ceil_div
from kogtune.kernels.hopper import ptx
from kogtune.kernels.releases import reinterpret, thread_barrier, tma_load

PRODUCER_REGISTERS = gl.constexpr(40)


@dataclass(frozen=True)
class RingShape(Constants):
    """The ring's compile-time sizes. Each stage holds one tile, which arrives in one or more TMA copies."""

    stages: int
    copies_per_tile: int
    copy_bytes: int
    in_flight: int  # the most copies in flight
    catch_up: int  # the same limit while the consumers are short of tiles
    scale_bytes: int = 0  # the room that each stage has for its tile's scales

    @property
    def copies(self) -> int:
        return self.stages * self.copies_per_tile

    @property
    def stage_bytes(self) -> int:
        return self.copies_per_tile * self.copy_bytes

    @property
    def short_lead(self) -> int:
        """The producer's lead, in tiles, up to which every tile may still be in flight, with none ready to use."""
        return ceil_div(self.catch_up, self.copies_per_tile)


@record
class Ring:
    memory: gl.shared_memory_descriptor  # viewed in the shape of whichever tile is being copied or read
    scales: gl.shared_memory_descriptor  # likewise
    landed: gl.shared_memory_descriptor  # the "full" mbarriers, one for each copy
    freed: gl.shared_memory_descriptor  # the "empty" mbarriers, one for each stage
    progress: gl.shared_memory_descriptor  # the consumer's cursor
    shape: gl.constexpr

    @gluon.jit
    def fill(
        self,
        cursor: gl.tensor,
        source: tma.tensor_descriptor,
        origins: gl.tuple,
        scales: tma.tensor_descriptor | None = None,
        scales_origin: gl.tuple | None = None,
    ) -> gl.tensor:
        """Fill the next stage with a TMA box from each origin, and return the next cursor. The producer calls this.

        A copy is one box of weights, or several boxes of the KV pool, whose pages may lie anywhere. A box of scales
        travels with the first copy.
        """
        shape: gl.constexpr = self.shape
        box: gl.constexpr = source.block_shape
        count: gl.constexpr = len(origins)
        per_copy: gl.constexpr = count // shape.copies_per_tile
        boxes = reinterpret(self.memory, source.dtype, [shape.stages * count, box[0], box[1], box[2]], source.layout)
        stage, parity = self._locate(cursor)
        # A new barrier counts its previous phase as complete, so no wait blocks on the first lap.
        mbarrier.wait(self.freed.index(stage), parity ^ 1)
        # This orders the stage's reads before the TMA's write. On the consumers, it would wait for their polls too.
        fence_async_shared()
        in_flight = gl.where(self._lead(cursor) <= shape.short_lead, shape.catch_up, shape.in_flight)
        for part in gl.static_range(gl.constexpr(shape.copies_per_tile)):
            self._await_copy(cursor * shape.copies_per_tile + part + 2 * shape.copies - in_flight)
            landed = self.landed.index(stage * shape.copies_per_tile + part)
            if scales is not None and part == 0:
                mbarrier.expect(landed, shape.copy_bytes + scales.block_type.nbytes)
                scales_box: gl.constexpr = scales.block_shape
                room = self.scales_of(stage, scales.dtype, scales_box, gl.constexpr(scales.layout))
                tma_load(scales, scales_origin, landed, room)
            else:
                mbarrier.expect(landed, shape.copy_bytes)
            for at in gl.static_range(part * per_copy, (part + 1) * per_copy):
                tma_load(source, origins[at], landed, boxes.index(stage * count + at))
        return self.advance(cursor)

    @gluon.jit
    def consumer_cursor(self) -> gl.tensor:
        return gl.max(self.progress.load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)

    @gluon.jit
    def scales_of(
        self, stage: gl.tensor, dtype: gl.constexpr, shape: gl.constexpr, layout: gl.constexpr
    ) -> gl.shared_memory_descriptor:
        """View the start of a stage's room for scales in a shape of three axes."""
        views: gl.constexpr = 8 * self.shape.scale_bytes // (shape[0] * shape[1] * shape[2] * dtype.primitive_bitwidth)
        every = reinterpret(self.scales, dtype, [self.shape.stages * views, shape[0], shape[1], shape[2]], layout)
        return every.index(stage * views)

    @gluon.jit
    def await_tile(
        self, cursor: gl.tensor, rows: gl.constexpr, width: gl.constexpr, layout: gl.constexpr, stopwatch: Stopwatch
    ) -> gl.shared_memory_descriptor:
        """Wait for the tile of 16-bit values at the cursor to land, and return it. The consumers call this."""
        since = stopwatch.now()
        stage = self.await_stage(cursor)
        stopwatch.add(MEMORY, since)
        return self.tile(stage, rows, width, layout)

    @gluon.jit
    def tile(
        self, stage: gl.tensor, rows: gl.constexpr, width: gl.constexpr, layout: gl.constexpr
    ) -> gl.shared_memory_descriptor:
        return reinterpret(self.memory, self.memory.dtype, [self.shape.stages, rows, width], layout).index(stage)

    @gluon.jit
    def await_stage(self, cursor: gl.tensor) -> gl.tensor:
        stage, parity = self._locate(cursor)
        for part in gl.static_range(gl.constexpr(self.shape.copies_per_tile)):
            mbarrier.wait(self.landed.index(stage * self.shape.copies_per_tile + part), parity)
        return stage

    @gluon.jit
    def release(self, cursor: gl.tensor) -> gl.tensor:
        """Hand a tile's stage back to the producer, and return the next cursor. The consumers call this.

        `progress` advances just before the stage is free, which saves a barrier. That is safe because the producer uses
        the value only to limit its copies in flight. Triton puts a barrier between this store and a slower warp's
        `consumer_cursor`.
        """
        following = self.advance(cursor)
        self.progress.store(_one_word(following))
        thread_barrier()  # one thread arrives for all the warps, once they have read the tile
        mbarrier.arrive(self.freed.index(self._locate(cursor)[0]), count=gl.num_warps())
        return following

    @gluon.jit
    def await_by_warp(self, cursor: gl.tensor, tiles: gl.constexpr, stopwatch: Stopwatch) -> gl.tuple:
        """Wait for the next tiles to land, and return their stages. No warp waits for another.

        Warps that drift apart hide each other's latency. The CTA must meet at a barrier after it has read the cursor,
        and again before it next does.
        """
        since, stages = stopwatch.now(), ()
        ptx.warps_apart(True)
        for _ in gl.static_range(tiles):
            stages += (self.await_stage(cursor),)  # type: ignore[assignment]
            cursor = self.advance(cursor)
        ptx.warps_apart(False)
        stopwatch.add(MEMORY, since)
        return stages

    @gluon.jit
    def release_by_warp(self, cursor: gl.tensor, tiles: gl.constexpr) -> gl.tensor:
        """Release the tiles of `await_by_warp`, and return the next cursor. A stage is free once every warp has."""
        ptx.warps_apart(True)
        for _ in gl.static_range(tiles):
            mbarrier.arrive(self.freed.index(self._locate(cursor)[0]))
            cursor = self.advance(cursor)
        self.progress.store(_one_word(cursor))
        ptx.warps_apart(False)
        return cursor

    @gluon.jit
    def discard(self, tiles: gl.tensor) -> None:
        """Wait for the next tiles, and release them unread. The consumers call this."""
        cursor = self.consumer_cursor()
        for _ in range(tiles):
            self.await_stage(cursor)
            cursor = self.release(cursor)

    @gluon.jit
    def _lead(self, cursor: gl.tensor) -> gl.tensor:
        """Return how many tiles the producer's cursor is ahead of the consumers'."""
        consumer = self.consumer_cursor()
        return gl.where(cursor >= consumer, cursor, cursor + 2 * self.shape.stages) - consumer

    @gluon.jit
    def _await_copy(self, copy: gl.tensor) -> None:
        copy = copy.to(gl.uint32) % (2 * self.shape.copies)
        index, parity = (copy % self.shape.copies).to(gl.int32), (copy // self.shape.copies).to(gl.int32)
        mbarrier.wait(self.landed.index(index), parity)

    @gluon.jit
    def _locate(self, cursor: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
        parity = (cursor >= self.shape.stages).to(gl.int32)
        return cursor - parity * self.shape.stages, parity

    @gluon.jit
    def advance(self, cursor: gl.tensor) -> gl.tensor:
        return gl.where(cursor == 2 * self.shape.stages - 1, 0, cursor + 1)


@gluon.jit
def _one_word(value: gl.tensor) -> gl.tensor:
    return gl.full([1], value, gl.int32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def allocate_ring(source: tma.tensor_descriptor, shape: gl.constexpr) -> Ring:
    box: gl.constexpr = source.block_shape
    boxes: gl.constexpr = shape.copies * shape.copy_bytes // source.block_type.nbytes
    memory = gl.allocate_shared_memory(source.dtype, [boxes, box[0], box[1], box[2]], source.layout)
    scales = memory  # a ring with no room for scales never views them
    if shape.scale_bytes > 0:
        plain: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=2)
        scales = gl.allocate_shared_memory(gl.int32, [shape.stages, shape.scale_bytes // 128, 32], plain)
    landed = gl.allocate_shared_memory(gl.int64, [shape.copies, 1], mbarrier.MBarrierLayout())
    freed = gl.allocate_shared_memory(gl.int64, [shape.stages, 1], mbarrier.MBarrierLayout())
    for copy in range(shape.copies):
        mbarrier.init(landed.index(copy), count=1)
    for stage in range(shape.stages):
        mbarrier.init(freed.index(stage), count=gl.num_warps())
    progress = gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0]), _one_word(0))
    fence_async_shared()  # the TMA must see the mbarriers initialised
    return Ring(memory, scales, landed, freed, progress, shape)
