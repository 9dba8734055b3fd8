"""Outlines a whole reply as one CTA runs it: every step, layer and phase.

`tag` numbers the rounds of the exchange, and advances once for each layer and once for the head. See sync/words.py.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.attention import attend
from kogtune.kernels.common.ops.filters import best_filtered, logits_row
from kogtune.kernels.common.ops.gemv import gemv, my_row_blocks, tile_group_at
from kogtune.kernels.common.ops.grid_argmax import HALT, grid_argmax
from kogtune.kernels.common.ops.residual import add_to_residual, embed, merge_lanes
from kogtune.kernels.common.sync.words import next_tag
from kogtune.kernels.common.tracing import in_phase
from kogtune.kernels.plan import GROUP_BLOCKS
from kogtune.kernels.sampling import noisy_scores, pack_score, unpack_id


@triton.jit
def run_steps(cta: CTA) -> None:
    """Decode tokens until an end token, the last step, a cancellation or a timeout."""
    request = cta.request
    tag, argmax_tag, reductions, step, token = 1, 1, 0, 0, 0
    running = request.steps > 0
    # Without `disable_licm` here and below, every phase's indices would be hoisted, and the kernels would spill.
    while tl.condition(running, disable_licm=True):
        position = request.start + step
        if step < request.given_count:
            token = tl.load(request.given + step)
        embed(in_phase(cta, step, "embed"), token, tag)
        for layer in tl.range(cta.plan.dims.layers, disable_licm=True):
            for index in tl.static_range(len(cta.plan.phases)):
                run_phase(cta, index, step, layer, position, tag)
            tag = next_tag(tag)
        best, cancelled = score_vocabulary(in_phase(cta, step, "head"), step, tag)
        sampling = in_phase(cta, step, "election")
        if request.filtered != 0:
            kept, reductions = best_filtered(sampling, step, reductions)
            best = best * 0 + kept
        winner = grid_argmax(sampling, tl.where(cancelled, HALT, best), step, argmax_tag)

        running = winner < HALT
        if running:
            token = unpack_id(winner)
            # On NVIDIA, `editing_ptx` turns this into `st.relaxed.sys`. On AMD it has system scope as it is.
            tl.store(request.chosen + step, token, mask=cta.is_leader(), cache_modifier=".wt")
            running = (step + 1 < request.steps) & (tl.load(request.is_end + token) == 0)
        tag, argmax_tag, step = next_tag(tag), next_tag(argmax_tag), step + 1


@triton.jit
def run_phase(
    cta: CTA, index: tl.constexpr, step: tl.tensor, layer: tl.tensor, position: tl.tensor, tag: tl.tensor
) -> None:
    """Run one phase of the layer that `describe_layer` lays out. The branch is chosen at compile time."""
    phase: tl.constexpr = cta.plan.phases[index]
    cta = in_phase(cta, step, tl.constexpr(phase.name), layer)
    if phase.op == "attend":
        attend(cta, layer, position, tag)
    elif phase.op == "add":
        add_to_residual(cta, phase, layer, tag)
    else:
        project(cta, phase, layer, tag)


@triton.jit
def project(cta: CTA, phase: tl.constexpr, layer: tl.tensor, tag: tl.tensor) -> None:
    """Run a `project` or `swiglu` phase: multiply this CTA's rows of the matrix, and publish the results."""
    matrix: tl.constexpr = phase.matrix
    for first in range(0, my_row_blocks(cta, matrix), GROUP_BLOCKS):
        group = tile_group_at(cta, matrix, first)
        values = gemv(cta, group, phase.reads, layer, tag, None)
        if phase.op == "swiglu":
            gate, up = values, cta.layouts.from_neighbour(values)  # even row blocks hold the gate; only they publish
            values = gate / (1.0 + tl.exp(-gate)) * up
        group.publish(cta, phase.writes, values, tag)
    cta.exchange.end_phase()


@triton.jit
def score_vocabulary(cta: CTA, step: tl.tensor, tag: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Run the LM head. Return this CTA's best packed candidates, and whether it saw the host cancel."""
    matrix: tl.constexpr = cta.plan.head
    sharding: tl.constexpr = cta.plan.sharding
    buffers: tl.constexpr = cta.plan.buffers
    inputs: tl.constexpr = buffers.ffn_input if cta.plan.dims.merges_lanes else buffers.layer_input
    if cta.plan.dims.merges_lanes:
        merge_lanes(cta, inputs, tag)
    request = cta.request
    # CTAs that each read the flag could disagree, so only the leader reads it, and sends HALT as its candidate.
    cancelled = cta.exchange.host_flag(request.cancel, cta.is_leader())
    best = tile_group_at(cta, matrix, 0).zeros(tl.int64)
    for first in range(0, my_row_blocks(cta, matrix), GROUP_BLOCKS):
        group = tile_group_at(cta, matrix, first)
        scores = gemv(cta, group, inputs, 0, tag, None)
        ids, real = cta.lane() * matrix.outputs + group.outputs, group.real
        if sharding.lanes * matrix.outputs > sharding.whole.vocab:
            real &= ids < sharding.whole.vocab
        if (request.keep_logits | request.filtered) != 0:
            tl.store(logits_row(cta, step) + group.outputs, scores, mask=group.real)
        if (request.temperature > 0.0) & (request.filtered == 0):
            scores = noisy_scores(request, step, ids, scores)
        best = tl.where(real, tl.maximum(best, pack_score(scores, ids)), best)
    return best, cancelled
