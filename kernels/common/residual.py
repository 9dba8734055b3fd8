"""The residual: how it starts, what each module adds to it, and how the lanes' residuals meet before the head.

Each program owns some rows of its lane's residual. It keeps them at full precision, and publishes them as words.
"""

import triton
import triton.language as tl

from kogtune.kernels.common import collectives
from kogtune.kernels.common.mail import EMBEDDING, MERGE, MODULES
from kogtune.kernels.common.product import Batch, Operands, batch_at, multiply, my_slots
from kogtune.kernels.common.program import Program
from kogtune.kernels.common.words import earlier_tag, to_values
from kogtune.kernels.plan import BATCH

ATTENTION, FFN = tl.constexpr(0), tl.constexpr(1)  # the modules of a layer


@triton.jit
def embed(program: Program, token: tl.tensor, tag: tl.tensor) -> None:
    """With several shards, the lane that has the token's row sends it, and the others send zeros."""
    matrix: tl.constexpr = program.plan.down
    shards: tl.constexpr = program.plan.split.shards
    vocab: tl.constexpr = program.plan.dims.vocab
    row, held = token, True
    if shards > 1:
        row, held = token - program.peers.first_lane * vocab, token // vocab == program.lane()
    embedding = program.model.embedding + row.to(tl.int64) * program.plan.head.padded_width
    for first in range(0, my_slots(program, matrix), BATCH):
        batch = batch_at(program, matrix, first)
        values = tl.load(embedding + batch.outputs, mask=batch.real & held, other=0.0).to(tl.float32)
        if shards > 1:
            values = collectives.all_reduce(program, EMBEDDING, batch, values, tag)
        batch.publish(program, program.plan.buffers.layer_input, values, tag)
        tl.store(_kept(program) + batch.outputs, values, mask=batch.real)
    program.exchange.end_phase()


@triton.jit
def add_module(
    program: Program,
    module: tl.constexpr,
    operands: Operands,
    layer: tl.tensor,
    tag: tl.tensor,
    result: tl.constexpr,
    result_tag: tl.tensor,
) -> None:
    """Multiply by a module's last matrix, and publish the new residual in the buffer `result`."""
    matrix: tl.constexpr = program.plan.out if module == ATTENTION else program.plan.down
    for first in range(0, my_slots(program, matrix), BATCH):
        batch = batch_at(program, matrix, first)
        if program.plan.split.lanes == 1:
            residual = multiply(program, batch, operands, layer, tag, _kept(program))
        else:
            residual = tl.load(_kept(program) + batch.outputs, mask=batch.real, other=0.0)
            if program.plan.dims.delay is None:
                output = multiply(program, batch, operands, layer, tag, None)
                residual += collectives.all_reduce(program, MODULES + module, batch, output, tag)
            else:
                residual += _delayed_update(program, module, batch, operands, layer, tag)
        batch.publish(program, result, residual, result_tag)
        tl.store(_kept(program) + batch.outputs, residual, mask=batch.real)
    program.exchange.end_phase()


@triton.jit
def merge_lanes(program: Program, result: tl.constexpr, tag: tl.tensor) -> None:
    """Publish the head's input, for a Laneformer whose head reads all the lanes."""
    matrix: tl.constexpr = program.plan.down
    for first in range(0, my_slots(program, matrix), BATCH):
        batch = batch_at(program, matrix, first)
        values = tl.load(_kept(program) + batch.outputs, mask=batch.real, other=0.0)
        if program.plan.dims.delay.head == "mean of norms":
            values *= _inverse_rms(program, tag) / program.plan.split.lanes
        batch.publish(program, result, collectives.all_reduce(program, MERGE, batch, values, tag), tag)
    program.exchange.end_phase()


@triton.jit
def _delayed_update(
    program: Program, module: tl.constexpr, batch: Batch, operands: Operands, layer: tl.tensor, tag: tl.tensor
) -> tl.tensor:
    """Laneformer's rule: this lane's output, and the other lanes' from `delay.layers` ago."""
    delay: tl.constexpr = program.plan.dims.delay
    talks: tl.constexpr = delay.attention if module == ATTENTION else delay.ffn
    slot = MODULES + 2 * layer + module
    # A lane that hears nothing stands in for the others, as if their outputs were independent of its own.
    late, weight = batch.zeros(tl.float32), program.plan.split.lanes**0.5
    if talks and layer >= delay.layers:  # these words came long ago, and are read while the inputs are on their way
        late = collectives.sum_of_others(program, slot - 2 * delay.layers, batch, earlier_tag(tag, delay.layers))
        weight = 1.0
    output = multiply(program, batch, operands, layer, tag, None)
    update = weight * output + late
    if delay.early and layer < delay.layers:
        update = collectives.all_reduce(program, slot, batch, output, tag)  # the words stay, to be heard again
    elif talks and layer + delay.layers < program.plan.dims.layers:
        collectives.send(program, slot, batch, output, tag)
    return update


@triton.jit
def _inverse_rms(program: Program, tag: tl.tensor) -> tl.tensor:
    """Of this lane's whole residual, after the last layer."""
    hidden: tl.constexpr = program.plan.dims.hidden
    columns = program.layouts.columns(tl.constexpr(program.plan.padded_hidden))
    offsets = program.plan.buffers.layer_input + columns
    values = to_values(program.exchange.settle(offsets, program.exchange.peek(offsets, tag, columns < hidden), tag))
    return tl.rsqrt(tl.sum(values * values, 0) / hidden + program.model.norm_eps)


@triton.jit
def _kept(program: Program) -> tl.tensor:
    return program.exchange.routes.unrouted(program.plan.buffers.residual).to(tl.pointer_type(tl.float32))
