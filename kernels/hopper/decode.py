"""The Hopper monokernel: one launch decodes a whole reply.

Each program is a producer warp that streams weights into its ring, and consumer warps that run the model.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from kogtune.kernels.common.program import Program
from kogtune.kernels.common.routes import find_routes
from kogtune.kernels.common.steps import run_steps
from kogtune.kernels.hopper.exchange import HopperExchange
from kogtune.kernels.hopper.layouts import HopperLayouts
from kogtune.kernels.hopper.ring import PRODUCER_REGISTERS, Ring, allocate_ring
from kogtune.kernels.hopper.tiles import RingTiles, stream_matrix


@gluon.jit
def decode(
    qkv: tma.tensor_descriptor,
    out: tma.tensor_descriptor,
    gate_up: tma.tensor_descriptor,
    down: tma.tensor_descriptor,
    head: tma.tensor_descriptor,
    model: gl.tuple,
    cache: gl.tuple,
    request: gl.tuple,
    workspace: gl.tensor,
    route_table: gl.tensor,
    timeout_ms: gl.tensor,
    build: gl.constexpr,
) -> None:
    buffers: gl.constexpr = build.plan.buffers
    ring = allocate_ring(qkv, gl.constexpr(build.ring))
    abort, counter = workspace + buffers.abort, workspace + buffers.counter
    routes = find_routes(workspace, route_table, build)
    exchange = HopperExchange(routes, abort, counter, timeout_ms, build.config)
    layouts = HopperLayouts(32 * gl.num_warps())
    program = Program(model, cache, request, RingTiles(ring), exchange, layouts, build.plan, build.config)
    sources = qkv, out, gate_up, down, head
    gl.warp_specialize(
        [(consume, (program, ring)), (stream_weights, (ring, sources, program.plan))], [1], [PRODUCER_REGISTERS]
    )


@gluon.jit
def consume(program: Program, ring: Ring) -> None:
    run_steps(program)
    if gl.program_id(0) < program.plan.busy_programs:
        ring.close()


@gluon.jit
def stream_weights(ring: Ring, sources: gl.tuple, plan: gl.constexpr) -> None:
    """Weights don't depend on the token, so the stream runs on into the next step until the ring closes."""
    qkv, out, gate_up, down, head = sources
    cursor = 0
    live = gl.program_id(0) < plan.busy_programs
    while live:
        for layer in range(plan.dims.layers):
            cursor, live = stream_matrix(ring, cursor, live, qkv, layer, gl.constexpr(plan.dims.qkv), plan)
            cursor, live = stream_matrix(ring, cursor, live, out, layer, gl.constexpr(plan.dims.out), plan)
            cursor, live = stream_matrix(ring, cursor, live, gate_up, layer, gl.constexpr(plan.dims.gate_up), plan)
            cursor, live = stream_matrix(ring, cursor, live, down, layer, gl.constexpr(plan.dims.down), plan)
        cursor, live = stream_matrix(ring, cursor, live, head, 0, gl.constexpr(plan.dims.head), plan)
