"""The portable monokernel: one launch decodes a whole reply."""

import triton
import triton.language as tl

from kogtune.kernels.common.program import Program
from kogtune.kernels.common.routes import find_routes
from kogtune.kernels.common.steps import run_steps
from kogtune.kernels.portable.exchange import PortableExchange
from kogtune.kernels.portable.layouts import PortableLayouts
from kogtune.kernels.portable.tiles import RegisterTiles


@triton.jit
def decode(
    model: tl.tuple,
    cache: tl.tuple,
    request: tl.tuple,
    workspace: tl.tensor,
    route_table: tl.tensor,
    timeout_ms: tl.tensor,
    build: tl.constexpr,
) -> None:
    buffers: tl.constexpr = build.plan.buffers
    abort, counter = workspace + buffers.abort, workspace + buffers.counter
    routes = find_routes(workspace, route_table, build)
    exchange = PortableExchange(routes, abort, counter, timeout_ms, build.config, build.machine, build.threads)
    layouts = PortableLayouts(build.threads)
    run_steps(Program(model, cache, request, RegisterTiles(build), exchange, layouts, build.plan, build.config))
