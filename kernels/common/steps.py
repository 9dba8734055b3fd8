"""The outline of a reply: every step, layer and phase, as one program sees them. `tag` numbers the rounds."""

import triton
import triton.language as tl

from kogtune.kernels.common.attention import attend
from kogtune.kernels.common.election import HALT, elect
from kogtune.kernels.common.filters import best_filtered, logits_row
from kogtune.kernels.common.product import Operands, batch_at, multiply, my_slots
from kogtune.kernels.common.program import Program
from kogtune.kernels.common.residual import ATTENTION, FFN, add_module, embed, merge_lanes
from kogtune.kernels.common.tracing import in_phase
from kogtune.kernels.common.words import next_tag
from kogtune.kernels.plan import BATCH
from kogtune.kernels.sampling import noisy_scores, rank, ranked_id


@triton.jit
def run_steps(program: Program) -> None:
    request = program.request
    tag, vote_tag, tallies, step, token = 1, 1, 0, 0, 0
    running = request.steps > 0
    # Hoisting every phase's indices out of this loop, or the next, would make the kernels spill.
    while tl.condition(running, disable_licm=True):
        position = request.start + step
        if step < request.given_count:
            token = tl.load(request.given + step)
        embed(in_phase(program, step, "embed"), token, tag)
        for layer in tl.range(program.plan.dims.layers, disable_licm=True):
            project_qkv(in_phase(program, step, "qkv", layer), layer, tag)
            attend(in_phase(program, step, "attention", layer), layer, position, tag)
            project_out(in_phase(program, step, "out", layer), layer, tag)
            project_gate_up(in_phase(program, step, "gate and up", layer), layer, tag)
            project_down(in_phase(program, step, "down", layer), layer, tag)
            tag = next_tag(tag)
        best, cancelled = score_vocabulary(in_phase(program, step, "head"), step, tag)
        voter = in_phase(program, step, "election")
        if request.filtered != 0:
            kept, tallies = best_filtered(voter, step, tallies)
            best = best * 0 + kept
        winner = elect(voter, tl.where(cancelled, HALT, best), step, vote_tag)

        running = winner < HALT
        if running:
            token = ranked_id(winner)
            tl.store(request.chosen + step, token, mask=program.leads(), cache_modifier=".wt")
            running = (step + 1 < request.steps) & (tl.load(request.is_end + token) == 0)
        tag, vote_tag, step = next_tag(tag), next_tag(vote_tag), step + 1


@triton.jit
def project_qkv(program: Program, layer: tl.tensor, tag: tl.tensor) -> None:
    matrix: tl.constexpr = program.plan.qkv
    model = program.model
    operands = Operands(program.plan.buffers.layer_input, model.qkv, model.qkv_gain, model.qkv_bias)
    for first in range(0, my_slots(program, matrix), BATCH):
        batch = batch_at(program, matrix, first)
        batch.publish(program, program.plan.buffers.qkv, multiply(program, batch, operands, layer, tag, None), tag)
    program.exchange.end_phase()


@triton.jit
def project_out(program: Program, layer: tl.tensor, tag: tl.tensor) -> None:
    operands = Operands(program.plan.buffers.attended, program.model.out, None, program.model.out_bias)
    add_module(program, ATTENTION, operands, layer, tag, program.plan.buffers.ffn_input, tag)


@triton.jit
def project_gate_up(program: Program, layer: tl.tensor, tag: tl.tensor) -> None:
    matrix: tl.constexpr = program.plan.gate_up
    model = program.model
    operands = Operands(program.plan.buffers.ffn_input, model.gate_up, model.gate_up_gain, model.gate_up_bias)
    for first in range(0, my_slots(program, matrix), BATCH):
        batch = batch_at(program, matrix, first)
        gate = multiply(program, batch, operands, layer, tag, None)
        up = program.layouts.from_neighbour(gate)  # even slots hold gate rows, and only they are published
        batch.publish(program, program.plan.buffers.activations, gate / (1.0 + tl.exp(-gate)) * up, tag)
    program.exchange.end_phase()


@triton.jit
def project_down(program: Program, layer: tl.tensor, tag: tl.tensor) -> None:
    """Its result is the input of the next round: the next layer, or the head."""
    operands = Operands(program.plan.buffers.activations, program.model.down, None, program.model.down_bias)
    add_module(program, FFN, operands, layer, tag, program.plan.buffers.layer_input, next_tag(tag))


@triton.jit
def score_vocabulary(program: Program, step: tl.tensor, tag: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's best candidates for the next token, ranked, and whether it saw the host cancel."""
    matrix: tl.constexpr = program.plan.head
    split: tl.constexpr = program.plan.split
    buffers: tl.constexpr = program.plan.buffers
    inputs: tl.constexpr = buffers.ffn_input if program.plan.dims.merges_lanes else buffers.layer_input
    if program.plan.dims.merges_lanes:
        merge_lanes(program, inputs, tag)
    request = program.request
    operands = Operands(inputs, program.model.head, program.model.head_gain, None)
    # Programs that each read the flag could disagree, so one reads it and says so with its vote.
    cancelled = program.exchange.host_flag(request.cancel, program.leads())
    best = batch_at(program, matrix, 0).zeros(tl.int64)
    for first in range(0, my_slots(program, matrix), BATCH):
        batch = batch_at(program, matrix, first)
        scores = multiply(program, batch, operands, 0, tag, None)
        ids, real = program.lane() * matrix.outputs + batch.outputs, batch.real
        if split.lanes * matrix.outputs > split.whole.vocab:
            real &= ids < split.whole.vocab
        if (request.keep_logits | request.filtered) != 0:
            tl.store(logits_row(program, step) + batch.outputs, scores, mask=batch.real)
        if (request.temperature > 0.0) & (request.filtered == 0):
            scores = noisy_scores(request, step, ids, scores)
        best = tl.where(real, tl.maximum(best, rank(scores, ids)), best)
    return best, cancelled
