"""Defines the Hopper monokernel, which decodes a whole reply in one launch.

Each CTA has a producer warp that streams tiles into its ring, and consumer warps that run the model.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.steps import run_steps
from kogtune.kernels.common.stopwatch import Stopwatch
from kogtune.kernels.common.sync.cta_index import CTAIndex, find_cta_index
from kogtune.kernels.common.sync.routes import find_routes
from kogtune.kernels.hopper import streamed_kv
from kogtune.kernels.hopper.exchange import HopperExchange
from kogtune.kernels.hopper.layouts import HopperLayouts
from kogtune.kernels.hopper.ring import PRODUCER_REGISTERS, Ring, allocate_ring
from kogtune.kernels.hopper.tiles import RingTiles, stream_matrix


@gluon.jit
def decode(
    matrices: gl.tuple,  # a TMA descriptor for each of `Plan.matrices`
    keys: tma.tensor_descriptor,
    values: tma.tensor_descriptor,
    model: gl.tuple,
    cache: gl.tuple,
    request: gl.tuple,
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
    tiles, layouts = RingTiles(ring), HopperLayouts(32 * gl.num_warps())
    stopwatch = Stopwatch(request.trace, build.traced, build.machine)
    cta = CTA(
        model,
        cache,
        request,
        peers,
        index,
        tiles,
        exchange,
        layouts,
        stopwatch,
        build.plan,
        build.peer_buffer,
        build.config,
    )
    cache_stream = streamed_kv.CacheStream(keys, values, model.windows, build.config.stream_positions)
    gl.warp_specialize(
        [(consume, (cta, ring)), (produce, (ring, matrices, cache_stream, index, request.start))],
        [1],
        [PRODUCER_REGISTERS],
    )


@gluon.jit
def consume(cta: CTA, ring: Ring) -> None:
    """Run the model on the consumer warps, then stop the producer if this CTA has one running."""
    run_steps(cta)
    if cta.index.in_lane < cta.plan.busy_ctas:
        ring.close()


@gluon.jit
def produce(
    ring: Ring, matrices: gl.tuple, cache_stream: streamed_kv.CacheStream, index: CTAIndex, position: gl.tensor
) -> None:
    """Stream tiles in the order in which the consumers use them.

    Tiles don't depend on the token, so the stream runs on into the next step until the ring is closed.
    """
    plan: gl.constexpr = index.plan
    cursor = 0
    live = index.in_lane < plan.busy_ctas
    while live:
        for layer in range(plan.dims.layers):
            for at in gl.static_range(len(plan.phases)):
                if plan.phases[at].op != "attend":
                    cursor, live = stream_matrix(
                        ring, index, cursor, live, matrices, layer, gl.constexpr(plan.phases[at].matrix)
                    )
                elif plan.streamed_splits > 0:
                    cursor, live = cache_stream.stream(ring, index, cursor, live, layer, position)
        cursor, live = stream_matrix(ring, index, cursor, live, matrices, 0, gl.constexpr(plan.head))
        position += 1
