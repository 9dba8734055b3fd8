"""The kernels that the GPU probes time. They use the monokernels' own ring and exchanges."""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.compiler import CompiledKernel
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from kogtune.kernels.common.program import Exchange, Layouts
from kogtune.kernels.common.words import TAG_MASK, next_tag
from kogtune.kernels.compiler import Constants, compile_for, compile_for_hopper
from kogtune.kernels.hopper.exchange import HopperExchange
from kogtune.kernels.hopper.layouts import HopperLayouts
from kogtune.kernels.hopper.ring import PRODUCER_REGISTERS, Ring, RingShape, allocate_ring
from kogtune.kernels.portable.exchange import PortableExchange
from kogtune.kernels.portable.layouts import PortableLayouts
from kogtune.kernels.portable.vendor import Machine

WARPS = tl.constexpr(8)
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
    return RingShape(6, WARPS.value, tile_width=2048, copies_per_tile=4, segment=256, in_flight=copies, catch_up=copies)


def compile_stream(shape: RingShape) -> CompiledKernel:
    """The weight stream with no model behind it."""
    signature = {"source": shape.descriptor_type("bf16"), "tiles": "i32", "shape": shape}
    return compile_for_hopper(_stream, signature, WARPS.value, evict_first=True)


@dataclass(frozen=True)
class ExchangeBuild(Constants):
    protocol: str
    programs: int  # a power of two
    words: int  # a power of two
    machine: Machine | None = None  # for the portable kernel's exchange; None for the Hopper kernel's
    backoff_ns: int = 0


@triton.jit
def _run_rounds(exchange: "Exchange", layouts: "Layouts", rounds: tl.tensor, build: tl.constexpr) -> None:
    share: tl.constexpr = build.words // build.programs
    mine = tl.program_id(0) * share + layouts.columns(share)
    everyone = layouts.columns(tl.constexpr(build.words))
    tag, heard = 1, 0
    for turn in range(rounds):
        buffer = HEADER_WORDS + turn % 2 * build.words
        exchange.publish(buffer + mine, heard & ~TAG_MASK, tag, mine >= 0)
        exchange.end_phase()
        heard = tl.max(exchange.settle(buffer + everyone, exchange.peek(buffer + everyone, tag, everyone >= 0), tag), 0)
        tag = next_tag(tag)


@gluon.jit
def _hopper_exchange(workspace: gl.tensor, rounds: gl.tensor, timeout_ms: gl.tensor, build: gl.constexpr) -> None:
    exchange = HopperExchange(workspace, workspace, workspace + HEADER_WORDS // 2, timeout_ms, build)
    _run_rounds(exchange, HopperLayouts(32 * WARPS), rounds, build)


@triton.jit
def _portable_exchange(workspace: tl.tensor, rounds: tl.tensor, timeout_ms: tl.tensor, build: tl.constexpr) -> None:
    threads: tl.constexpr = build.machine.warp_size * WARPS
    counter = workspace + HEADER_WORDS // 2
    exchange = PortableExchange(workspace, workspace, counter, timeout_ms, build, build.machine, threads)
    _run_rounds(exchange, PortableLayouts(threads), rounds, build)


def compile_exchange(build: ExchangeBuild) -> CompiledKernel:
    """Rounds in which every program publishes its share of a vector, then reads all of it."""
    signature = {"workspace": "*i32", "rounds": "i32", "timeout_ms": "i32", "build": build}
    if machine := build.machine:
        return compile_for(machine.target, _portable_exchange, signature, WARPS.value, **machine.compile_options)
    return compile_for_hopper(_hopper_exchange, signature, WARPS.value)
