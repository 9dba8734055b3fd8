"""Measure read bandwidth with plain loads, and on Hopper also with the monokernel's TMA ring."""

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from kogtune.kernels.hopper.config import CHOICES
from kogtune.kernels.hopper.ring import PRODUCER_REGISTERS, Ring, RingShape, allocate_ring
from kogtune.kernels.hopper.sources import Source
from kogtune.kernels.tiled import Tiled
from kogtune.probes.gpu.harness import Gpu, Kernel
from kogtune.probes.results import Bandwidth, Figure

_BUFFER_BYTES = 4 << 30  # large enough that L2 holds only about 1%
_PASSES = 4  # back to back, so that a launch's ramp-up is a small part of the time
_PLAIN_READS = ((4, 8192, 8), (2, 16384, 16), (64, 4096, 8))  # CTAs per SM, words per load, warps
_RING_WARPS = 8
_TILE = Tiled(_RING_WARPS, 2048, tile_rows=_RING_WARPS, tile_width=2048, ctas=1)  # a matrix of one tile
_COPIES_PER_TILE = 4
_SOURCE = Source.of_weights(_TILE, "bf16", _COPIES_PER_TILE)


def kernels(gpu: Gpu) -> list[Kernel]:
    plain = [_plain_kernel(block_words, warps) for _, block_words, warps in _PLAIN_READS]
    return plain + [_ring_kernel(shape) for shape in _ring_shapes(gpu).values()]


def measure(gpu: Gpu) -> Bandwidth:
    size = gpu.affordable_bytes(_BUFFER_BYTES)
    words = torch.randint(-(2**31), 2**31, (size // 4,), dtype=torch.int32, device=gpu.address)

    def rate(read: Callable[[], object]) -> Figure:
        return gpu.figure(size * _PASSES / us / 1e3 for us in gpu.time_us(lambda: [read() for _ in range(_PASSES)]))

    def plain_rate(ctas_per_sm: int, block_words: int, warps: int) -> Figure:
        sink = gpu.zeros(gpu.units * ctas_per_sm)
        launch = gpu.launcher(_plain_kernel(block_words, warps), len(sink))
        return rate(partial(launch, words, sink, len(words) // block_words))

    def ring_rate(shape: RingShape) -> Figure:
        rows = size // 2 // _TILE.width
        source = _SOURCE.describe(words.view(torch.bfloat16), rows * _TILE.width)
        return rate(partial(gpu.launcher(_ring_kernel(shape), gpu.units), source, rows // _TILE.rows))

    plain = [plain_rate(*setting) for setting in _PLAIN_READS]
    return Bandwidth.of("in_flight_kib", {kib: ring_rate(shape) for kib, shape in _ring_shapes(gpu).items()}, plain)


def _plain_kernel(block_words: int, warps: int) -> Kernel:
    return Kernel(read_blocks, {"words": "*i32", "sink": "*i32", "blocks": "i32", "block_words": block_words}, warps)


def _ring_shapes(gpu: Gpu) -> dict[int, RingShape]:
    """Return a ring shape for each number of KiB in flight. The ring is 192 KiB, filled by TMA copies of 8 KiB."""
    shape = partial(RingShape, stages=6, copies_per_tile=_COPIES_PER_TILE, copy_bytes=8192)
    amounts = CHOICES["in_flight_kib"] if gpu.device.is_hopper else ()
    return {kib: shape(in_flight=kib // 8, catch_up=kib // 8) for kib in amounts}


def _ring_kernel(shape: RingShape) -> Kernel:
    signature = {"source": _SOURCE.type, "tiles": "i32", "shape": shape}
    return Kernel(_stream, signature, _RING_WARPS, evict_first=True)


@triton.jit
def read_blocks(words: tl.tensor, sink: tl.tensor, blocks: tl.tensor, block_words: tl.constexpr) -> None:
    """Read every block once. The XOR is stored so that the compiler can't remove the loads."""
    digest = tl.zeros([block_words], tl.int32)
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        offsets = tl.cast(block, tl.int64) * block_words + tl.arange(0, block_words)
        digest ^= tl.load(words + offsets, eviction_policy="evict_first")
    tl.store(sink + tl.program_id(0), tl.xor_sum(digest))


@gluon.jit
def _stream(source: tma.tensor_descriptor, tiles: gl.tensor, shape: gl.constexpr) -> None:
    ring = allocate_ring(source, shape)
    gl.warp_specialize([(_discard, (ring, tiles)), (_fill, (ring, source, tiles))], [1], [PRODUCER_REGISTERS])


@gluon.jit
def _fill(ring: Ring, source: tma.tensor_descriptor, tiles: gl.tensor) -> None:
    cursor = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        origins = ()
        for part in gl.static_range(gl.constexpr(ring.shape.copies_per_tile)):
            origins += (((tile * ring.shape.copies_per_tile + part) * source.block_shape[0], 0, 0),)  # type: ignore[assignment]
        cursor = ring.fill(cursor, source, origins)


@gluon.jit
def _discard(ring: Ring, tiles: gl.tensor) -> None:
    ring.discard(gl.cdiv(tiles - gl.program_id(0), gl.num_programs(0)))
