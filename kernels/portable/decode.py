"""Defines the portable monokernel, which decodes many steps in one launch."""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.step_state import Task, first_step
from kogtune.kernels.common.steps import run_steps
from kogtune.kernels.common.stopwatch import Stopwatch
from kogtune.kernels.common.sync.cta_index import find_cta_index
from kogtune.kernels.common.sync.routes import find_routes
from kogtune.kernels.portable.exchange import PortableExchange
from kogtune.kernels.portable.layouts import PortableLayouts
from kogtune.kernels.portable.tiles import RegisterTiles


@triton.jit
def decode(
    model: tl.tuple,
    cache: tl.tuple,
    batch: tl.tuple,
    workspace: tl.tensor,
    route_table: tl.tensor,
    timeout_ms: tl.tensor,
    peers: tl.tuple,
    build: tl.constexpr,
) -> None:
    buffers: tl.constexpr = build.plan.buffers
    config: tl.constexpr = build.config
    index, routes = find_cta_index(find_routes(workspace, route_table, build), peers.buffer, build)
    abort, counter = workspace + buffers.abort, routes.unrouted(buffers.counter)
    exchange = PortableExchange(routes, abort, counter, index.in_lane, timeout_ms, config, build.machine, build.threads)
    tiles, layouts = RegisterTiles(index.in_lane, build), PortableLayouts(build.threads, build.machine.warp_size)
    stopwatch = Stopwatch(batch.trace, build.traced, build.machine)
    run_steps(
        CTA(
            model,
            cache,
            batch,
            peers,
            index,
            tiles,
            exchange,
            layouts,
            stopwatch,
            first_step(batch, tl.constexpr(build.plan)),
            Task(tl.cast(0, tl.int32), tl.cast(0, tl.int32)),
            build.plan,
            build.peer_buffer,
            config,
            None,
        )
    )
