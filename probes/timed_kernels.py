"""The kernels that the GPU probes time. The Gluon ones are built from the monokernel's own ring and exchange."""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.compiler import CompiledKernel
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from kogtune.kernels.compiler import Constants, compile_for_hopper
from kogtune.kernels.hopper.exchange import Exchange, next_tag
from kogtune.kernels.hopper.ring import PRODUCER_REGISTERS, Ring, RingShape, allocate_ring

WARPS = 8
HEADER_WORDS = gl.constexpr(128)  # the abort flag and the counter, each on a line of its own


@triton.jit
def nothing() -> None:
    pass


@triton.jit
def read_blocks(words: tl.tensor, sink: tl.tensor, blocks: tl.tensor, block_words: tl.constexpr) -> None:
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
    cursor, live = 0, True
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        cursor, live = ring.fill(cursor, live, source, tile * ring.shape.tile_rows, 0)


@gluon.jit
def _discard(ring: Ring, tiles: gl.tensor) -> None:
    cursor = 0
    for _ in range(gl.program_id(0), tiles, gl.num_programs(0)):
        ring.await_tile(cursor)
        cursor = ring.release(cursor)


def stream_shape(in_flight_kib: int) -> RingShape:
    """A ring of 192 KiB, in copies of 8."""
    copies = in_flight_kib // 8
    return RingShape(6, WARPS, tile_width=2048, copies_per_tile=4, segment=256, in_flight=copies, catch_up=copies)


def compile_stream(shape: RingShape) -> CompiledKernel:
    """The weight stream with no model behind it."""
    signature = {"source": shape.descriptor_type("bf16"), "tiles": "i32", "shape": shape}
    return compile_for_hopper(_stream, signature, WARPS, evict_first=True)


@dataclass(frozen=True)
class ExchangeBuild(Constants):
    protocol: str
    programs: int  # a power of two
    words: int  # a power of two
    backoff_ns: int = 0


@gluon.jit
def _exchange(workspace: gl.tensor, rounds: gl.tensor, timeout_ms: gl.tensor, build: gl.constexpr) -> None:
    exchange = Exchange(workspace, workspace, workspace + HEADER_WORDS // 2, timeout_ms, build)
    share: gl.constexpr = build.words // build.programs
    mine = gl.program_id(0) * share + gl.arange(0, share, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    everyone = gl.arange(0, build.words, gl.BlockedLayout([4], [32], [gl.num_warps()], [0]))
    tag, heard = 1, 0
    for turn in range(rounds):
        buffer = HEADER_WORDS + turn % 2 * build.words
        exchange.publish(buffer + mine, heard & -256, tag, mine >= 0)
        exchange.end_phase()
        heard = gl.max(exchange.receive(buffer + everyone, tag, everyone >= 0), 0)
        tag = next_tag(tag)


def compile_exchange(build: ExchangeBuild) -> CompiledKernel:
    """Rounds in which every program publishes its share of a vector, then reads all of it."""
    signature = {"workspace": "*i32", "rounds": "i32", "timeout_ms": "i32", "build": build}
    return compile_for_hopper(_exchange, signature, WARPS)
