"""Defines the Hopper monokernel, which decodes many steps in one launch.

Each CTA has a producer warp that streams tiles into its ring, and consumer warps that run the model.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from kogtune.kernels.common.attention.pages import page_tables
from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.layer_sets import has_layer, slot_of
from kogtune.kernels.common.ops.routing import is_in_team
from kogtune.kernels.common.step_state import Task, first_step, mtp_passes_in_step
from kogtune.kernels.common.steps import run_steps
from kogtune.kernels.common.stopwatch import Stopwatch
from kogtune.kernels.common.sync.cta_index import find_cta_index
from kogtune.kernels.common.sync.routes import find_routes
from kogtune.kernels.hopper.chosen import allocate_expert_channel
from kogtune.kernels.hopper.exchange import HopperExchange
from kogtune.kernels.hopper.layouts import HopperLayouts
from kogtune.kernels.hopper.positions import PositionChannel, allocate_channel
from kogtune.kernels.hopper.ring import PRODUCER_REGISTERS, Ring, allocate_ring
from kogtune.kernels.hopper.streamed_kv import CacheStream
from kogtune.kernels.hopper.streamed_state import StateStream
from kogtune.kernels.hopper.tiles import RingTiles, WeightStream
from kogtune.kernels.tiled import row_block_count


@gluon.jit
def decode(
    matrices: gl.tuple,  # a TMA descriptor for each of `HopperBuild.sources`
    keys: tma.tensor_descriptor,
    values: tma.tensor_descriptor,
    states: tma.tensor_descriptor,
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
    tiles, layouts = RingTiles(ring, channel, chosen), HopperLayouts(32 * gl.num_warps(), 32, build.batch_rows)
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
        first_step(batch, gl.constexpr(build.plan)),
        Task(gl.to_tensor(0), gl.to_tensor(0)),
        build.plan,
        build.peer_buffer,
        build.config,
        None,
    )
    weights = WeightStream(matrices, index, chosen)
    cached = CacheStream(keys, values, page_tables(cta), batch.continuing, build.config)
    held = StateStream(states, batch.continuing, batch.state_slots, index)
    streams = ring, channel, weights, cached, held, batch.drafts.depth
    gl.warp_specialize([(consume, (cta, ring)), (produce, streams)], [1], [PRODUCER_REGISTERS])


@gluon.jit
def consume(cta: CTA, ring: Ring) -> None:
    """Run the model on the consumer warps. Then stop the producer, and take the tiles that it has streamed ahead."""
    cta.tiles.start_step(cta.replacing(cta.exchange, cta.stopwatch, run_steps(cta)))
    if not cta.plan.dims.mtp:
        first: gl.constexpr = cta.plan.phases[0].matrix
        ring.discard(row_block_count(first, cta.index.in_lane) * first.tile_columns)


@gluon.jit
def produce(
    ring: Ring,
    channel: PositionChannel,
    weights: WeightStream,
    cached: CacheStream,
    held: StateStream,
    depth: gl.tensor,
) -> None:
    """Stream tiles in the order in which the consumers use them.

    A step's first matrix is streamed while the step before it ends, unless an MTP head may come first. The states,
    keys and values after it depend on which rows go on, so there the producer waits to hear from the consumers. It
    waits for them again after each router.
    """
    plan: gl.constexpr = weights.index.plan
    layers: gl.constexpr = plan.dims.model_layers
    first: gl.constexpr = plan.phases[0].matrix
    step, cursor, routed = 0, 0, 0
    if not plan.dims.mtp:
        cursor = weights.stream(ring, cursor, 0, first)
    while channel.await_step(step):
        positions = channel.positions(step)
        deals = ()
        for index in gl.static_range(len(plan.attentions)):
            deals += (cached.deal(gl.constexpr(plan.attentions[index]), positions),)  # type: ignore[assignment]
        shares = cached, deals, positions, held, held.deal(positions)
        if plan.dims.mtp:  # this follows `run_passes`
            for remaining in range(mtp_passes_in_step(depth), -1, -1):
                is_model = remaining == 1
                for half in range(gl.where(is_model, 0, 2)):
                    cursor = weights.stream(ring, cursor, half, gl.constexpr(plan.mtp_input))
                for layer in range(gl.where(is_model, 0, layers), gl.where(is_model, layers, layers + 1)):
                    cursor, routed = _stream_layer(ring, cursor, weights, shares, layer, routed)
                if is_model:
                    cursor = weights.stream(ring, cursor, 0, gl.constexpr(plan.head))
                elif depth > 0:
                    cursor = weights.stream(ring, cursor, 0, gl.constexpr(plan.mtp_head))
        else:
            # With two kinds of attention, what the compiler hoists from a batch's deals would spill.
            for layer in tl.range(layers, disable_licm=len(plan.attentions) > 1 and plan.batch_rows > 1):
                cursor, routed = _stream_layer(ring, cursor, weights, shares, layer, routed)
            cursor = weights.stream(ring, weights.stream(ring, cursor, 0, gl.constexpr(plan.head)), 0, first)
        step += 1


@gluon.jit
def _stream_layer(
    ring: Ring, cursor: gl.tensor, weights: WeightStream, shares: gl.tuple, layer: gl.tensor, routed: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """Stream a layer. Return the cursor, and the new count of the sparse layers that the launch has `routed`."""
    plan: gl.constexpr = weights.index.plan
    for at in gl.static_range(len(plan.phases)):
        if at == plan.first_routed_phase and has_layer(plan, gl.constexpr(plan.dims.experts), layer):
            if is_in_team(weights.index):
                weights.chosen.await_round(routed)
            routed += 1
        if (at > 0 or plan.dims.mtp or layer > 0) and has_layer(plan, gl.constexpr(plan.phases[at]), layer):
            cursor = _stream_phase(ring, cursor, weights, shares, gl.constexpr(plan.phases[at]), layer)
    return cursor, routed


@gluon.jit
def _stream_phase(
    ring: Ring, cursor: gl.tensor, weights: WeightStream, shares: gl.tuple, phase: gl.constexpr, layer: gl.tensor
) -> gl.tensor:
    cached, deals, positions, held, heads = shares
    if phase.op == "attend":
        plan: gl.constexpr = weights.index.plan
        deal = deals[0 if phase.attention.prefix == plan.attentions[0].prefix else 1]
        cursor = cached.stream(ring, cursor, slot_of(gl.constexpr(plan.attention_layers), layer), deal, positions)
    elif phase.op == "recur" and weights.index.plan.streams_state:
        cursor = held.stream(ring, cursor, slot_of(gl.constexpr(phase.module), layer), heads)
    elif phase.matrix is not None:
        cursor = weights.stream(ring, cursor, layer, gl.constexpr(phase.matrix))
    return cursor
