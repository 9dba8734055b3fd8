"""The monokernel: one launch decodes a whole reply.

Each program is a producer warp that streams weights into its ring, and consumer warps that run the model.
`cursor` is a side's place in the ring, and `tag` numbers the round of the exchange.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from kogtune.kernels.hopper import ptx
from kogtune.kernels.hopper.attention import attend
from kogtune.kernels.hopper.election import HALT, elect
from kogtune.kernels.hopper.exchange import Exchange, next_tag
from kogtune.kernels.hopper.product import BATCH, Operands, batch_at, multiply, my_slots, result_layout, stream_matrix
from kogtune.kernels.hopper.program import Program
from kogtune.kernels.hopper.ring import PRODUCER_REGISTERS, Ring, allocate_ring
from kogtune.kernels.sampling import gumbel_noise, rank, ranked_id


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
    timeout_ms: gl.tensor,
    build: gl.constexpr,
) -> None:
    buffers: gl.constexpr = build.plan.buffers
    ring = allocate_ring(qkv, gl.constexpr(build.ring))
    exchange = Exchange(workspace, workspace + buffers.abort, workspace + buffers.counter, timeout_ms, build.config)
    program = Program(model, cache, request, ring, exchange, build.plan, build.config)
    sources = qkv, out, gate_up, down, head
    gl.warp_specialize(
        [(run_steps, (program,)), (stream_weights, (ring, sources, program.plan))], [1], [PRODUCER_REGISTERS]
    )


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


@gluon.jit
def run_steps(program: Program) -> None:
    request = program.request
    cursor, tag, vote_tag, step, token = 0, 1, 1, 0, 0
    running = request.steps > 0
    while running:
        position = request.start + step
        if step < request.given_count:
            token = gl.load(request.given + step)
        embed(program, token, tag)
        for layer in range(program.plan.dims.layers):
            cursor = project_qkv(program, cursor, layer, tag)
            attend(program, layer, position, tag)
            cursor = project_out(program, cursor, layer, tag)
            cursor = project_gate_up(program, cursor, layer, tag)
            cursor = project_down(program, cursor, layer, tag)
            tag = next_tag(tag)
        candidates, cursor = score_vocabulary(program, cursor, step, tag)
        winner = elect(program, candidates, step, vote_tag)

        running = winner < HALT
        if running:
            token = ranked_id(winner)
            gl.store(request.chosen + step, token, mask=gl.program_id(0) == 0, cache_modifier=".wt")
            running = (step + 1 < request.steps) & (gl.load(request.is_end + token) == 0)
        tag, vote_tag, step = next_tag(tag), next_tag(vote_tag), step + 1
    if gl.program_id(0) < program.plan.busy_programs:
        program.ring.close(cursor)


@gluon.jit
def embed(program: Program, token: gl.tensor, tag: gl.tensor) -> None:
    """The owners of the residual's rows start it as the token's embedding."""
    matrix: gl.constexpr = program.plan.dims.down
    embedding = program.model.embedding + token.to(gl.int64) * program.plan.dims.head.padded_width
    for first in range(0, my_slots(program, matrix), BATCH):
        batch = batch_at(program, matrix, first)
        values = gl.load(embedding + batch.outputs, mask=batch.real, other=0.0).to(gl.float32)
        batch.publish(program, program.plan.buffers.layer_input, values, tag)
        gl.store(_residual(program) + batch.outputs, values, mask=batch.real)
    program.exchange.end_phase()


@gluon.jit
def project_qkv(program: Program, cursor: gl.tensor, layer: gl.tensor, tag: gl.tensor) -> gl.tensor:
    matrix: gl.constexpr = program.plan.dims.qkv
    gain, bias = program.model.qkv_gain + layer * matrix.width, program.model.qkv_bias + layer * matrix.rows
    for first in range(0, my_slots(program, matrix), BATCH):
        batch = batch_at(program, matrix, first)
        values, cursor = multiply(program, cursor, batch, Operands(program.plan.buffers.layer_input, gain, bias), tag)
        batch.publish(program, program.plan.buffers.qkv, values, tag)
    program.exchange.end_phase()
    return cursor


@gluon.jit
def project_out(program: Program, cursor: gl.tensor, layer: gl.tensor, tag: gl.tensor) -> gl.tensor:
    matrix: gl.constexpr = program.plan.dims.out
    operands = Operands(program.plan.buffers.attended, None, program.model.out_bias + layer * matrix.rows)
    return _add_to_residual(program, cursor, matrix, operands, tag, program.plan.buffers.ffn_input, tag)


@gluon.jit
def project_gate_up(program: Program, cursor: gl.tensor, layer: gl.tensor, tag: gl.tensor) -> gl.tensor:
    matrix: gl.constexpr = program.plan.dims.gate_up
    gain, bias = program.model.gate_up_gain + layer * matrix.width, program.model.gate_up_bias + layer * matrix.rows
    for first in range(0, my_slots(program, matrix), BATCH):
        batch = batch_at(program, matrix, first)
        gate, cursor = multiply(program, cursor, batch, Operands(program.plan.buffers.ffn_input, gain, bias), tag)
        up = ptx.from_neighbour(gate)  # even threads hold gate rows, and only they publish
        batch.publish(program, program.plan.buffers.activations, gate / (1.0 + gl.exp(-gate)) * up, tag)
    program.exchange.end_phase()
    return cursor


@gluon.jit
def project_down(program: Program, cursor: gl.tensor, layer: gl.tensor, tag: gl.tensor) -> gl.tensor:
    """Its result is the input of the next round: the next layer, or the head."""
    matrix: gl.constexpr = program.plan.dims.down
    operands = Operands(program.plan.buffers.activations, None, program.model.down_bias + layer * matrix.rows)
    return _add_to_residual(program, cursor, matrix, operands, tag, program.plan.buffers.layer_input, next_tag(tag))


@gluon.jit
def score_vocabulary(
    program: Program, cursor: gl.tensor, step: gl.tensor, tag: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """Each thread's best candidate for the next token, ranked."""
    matrix: gl.constexpr = program.plan.dims.head
    request = program.request
    operands = Operands(program.plan.buffers.layer_input, program.model.head_gain, None)
    # Programs that each read the flag could disagree, so one reads it and says so with its vote.
    cancelled = gl.load(request.cancel, mask=gl.program_id(0) == 0, other=0, volatile=True) != 0
    best = gl.zeros([gl.num_warps(), BATCH], gl.int64, result_layout(gl.num_warps()))
    for first in range(0, my_slots(program, matrix), BATCH):
        batch = batch_at(program, matrix, first)
        scores, cursor = multiply(program, cursor, batch, operands, tag)
        if request.keep_logits != 0:
            gl.store(request.logits + step.to(gl.int64) * matrix.outputs + batch.outputs, scores, mask=batch.real)
        if request.temperature > 0.0:
            scores += request.temperature * gumbel_noise(request.seed, request.start + step, batch.outputs)
        best = gl.where(batch.real, gl.maximum(best, rank(scores, batch.outputs)), best)
    return gl.where(cancelled, HALT, best), cursor


@gluon.jit
def _residual(program: Program) -> gl.tensor:
    return (program.exchange.workspace + program.plan.buffers.residual).to(gl.pointer_type(gl.float32))


@gluon.jit
def _add_to_residual(
    program: Program,
    cursor: gl.tensor,
    matrix: gl.constexpr,
    operands: Operands,
    tag: gl.tensor,
    result: gl.constexpr,
    result_tag: gl.tensor,
) -> gl.tensor:
    for first in range(0, my_slots(program, matrix), BATCH):
        batch = batch_at(program, matrix, first)
        residual = gl.load(_residual(program) + batch.outputs, mask=batch.real, other=0.0)
        update, cursor = multiply(program, cursor, batch, operands, tag)
        batch.publish(program, result, residual + update, result_tag)
        gl.store(_residual(program) + batch.outputs, residual + update, mask=batch.real)
    program.exchange.end_phase()
    return cursor
