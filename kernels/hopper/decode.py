"""Defines the Hopper monokernel, which decodes many steps in one launch.

Each CTA has a producer warp that streams tiles into its ring, and consumer warps that run the model.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from kogtune.kernels.common.attention.pages import page_tables
from kogtune.kernels.common.cta import CTA, Task, first_step
from kogtune.kernels.common.layer_sets import has_layer, round_of
from kogtune.kernels.common.ops.routing import is_in_team
from kogtune.kernels.common.steps import run_steps
from kogtune.kernels.common.stopwatch import Stopwatch
from kogtune.kernels.common.sync.cta_index import find_cta_index
from kogtune.kernels.common.sync.routes import find_routes
from kogtune.kernels.hopper import streamed_kv
from kogtune.kernels.hopper.chosen import allocate_expert_channel
from kogtune.kernels.hopper.exchange import HopperExchange
from kogtune.kernels.hopper.layouts import HopperLayouts
from kogtune.kernels.hopper.positions import PositionChannel, allocate_channel
from kogtune.kernels.hopper.ring import PRODUCER_REGISTERS, Ring, allocate_ring
from kogtune.kernels.hopper.tiles import RingTiles, WeightStream
from kogtune.kernels.tiled import row_block_count


@gluon.jit
def decode(
    matrices: gl.tuple,  # a TMA descriptor for each of `HopperBuild.sources`
    keys: tma.tensor_descriptor,
    values: tma.tensor_descriptor,
    model: gl.tuple,
    cache: gl.tuple,
    batch: gl.tuple,
    workspace: gl.tensor,
    route_table: gl.tensor,
    timeout_ms: gl.tensor,
    peers: gl.tuple,
    build: gl.constexpr,
) -> None:
    buffers: gl.constexpr = build.plan.buffers
    ring = allocate_ring(keys, gl.constexpr(build.ring))  # swizzled tiles need the strictest alignment
    index, routes = find_cta_index(find_routes(workspace, route_table, build), peers.buffer, build)
    abort, counter = workspace + buffers.abort, routes.unrouted(buffers.counter)
    exchange = HopperExchange(routes, abort, counter, index.in_lane, timeout_ms, build.config)
    channel = allocate_channel(gl.constexpr(build.batch_rows))
    chosen = allocate_expert_channel(gl.constexpr(build.plan))
    tiles, layouts = RingTiles(ring, channel, chosen), HopperLayouts(32 * gl.num_warps(), build.batch_rows)
    stopwatch = Stopwatch(batch.trace, build.traced, build.machine)
    cta = CTA(
        model,
        cache,
        batch,
        peers,
        index,
        tiles,
        exchange,
        layouts,
        stopwatch,
        first_step(batch),
        Task(gl.to_tensor(0), gl.to_tensor(0)),
        build.plan,
        build.peer_buffer,
        build.config,
    )
    weights = WeightStream(matrices, index, chosen)
    cached = streamed_kv.CacheStream(keys, values, page_tables(cta), batch.continuing, build.config)
    gl.warp_specialize([(consume, (cta, ring)), (produce, (ring, channel, weights, cached))], [1], [PRODUCER_REGISTERS])


@gluon.jit
def consume(cta: CTA, ring: Ring) -> None:
    """Run the model on the consumer warps. Then stop the producer, and take the tiles that it has streamed ahead."""
    cta.tiles.start_step(cta.replacing(cta.exchange, cta.stopwatch, run_steps(cta)))
    first: gl.constexpr = cta.plan.phases[0].matrix
    ring.discard(row_block_count(first, cta.index.in_lane) * first.tile_columns)


@gluon.jit
def produce(ring: Ring, channel: PositionChannel, weights: WeightStream, cached: streamed_kv.CacheStream) -> None:
    """Stream tiles in the order in which the consumers use them.

    A step's first matrix is streamed while the step before it ends. The keys and values after it depend on which rows
    go on, so there the producer waits to hear from the consumers. It waits for them again after each router.
    """
    plan: gl.constexpr = weights.index.plan
    first: gl.constexpr = plan.phases[0].matrix
    step, cursor = 0, 0
    cursor = weights.stream(ring, cursor, 0, first)
    while channel.await_step(step):
        positions = channel.positions(step)
        deal = cached.deal(positions)
        for layer in range(plan.dims.layers):
            for at in gl.static_range(len(plan.phases)):
                if plan.phases[at].op == "attend":
                    cursor = cached.stream(ring, cursor, layer, deal, positions)
                elif plan.phases[at].matrix is not None and (at > 0 or layer > 0):
                    cursor = _stream_phase(ring, cursor, weights, gl.constexpr(plan.phases[at]), step, layer)
        cursor = weights.stream(ring, cursor, 0, gl.constexpr(plan.head))
        step, cursor = step + 1, weights.stream(ring, cursor, 0, first)


@gluon.jit
def _stream_phase(
    ring: Ring, cursor: gl.tensor, weights: WeightStream, phase: gl.constexpr, step: gl.tensor, layer: gl.tensor
) -> gl.tensor:
    if has_layer(weights.index.plan, phase, layer):
        cursor = weights.stream(ring, cursor, layer, gl.constexpr(phase.matrix))
        if phase.op == "route" and is_in_team(weights.index):
            weights.chosen.await_round(round_of(gl.constexpr(phase.module), step, layer))
    return cursor
