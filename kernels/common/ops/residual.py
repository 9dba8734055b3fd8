"""Maintains the residual: starts it from the embedding, adds each module's output, and merges lanes for the head.

Each CTA owns some rows of its lane's residual. It keeps them in full fp32, and publishes them for the next matrix.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops import collectives
from kogtune.kernels.common.ops.branches import keep_branch, normed_branches
from kogtune.kernels.common.ops.experts import combine
from kogtune.kernels.common.ops.linear import linear
from kogtune.kernels.common.ops.norm import inverse_rms, publish_residual, writers_weights
from kogtune.kernels.common.ops.tile_group import TileGroup, my_row_blocks, own_rows, tile_group_at
from kogtune.kernels.common.step_state import of_row
from kogtune.kernels.common.sync.peer_buffer import EMBEDDING, MERGE, MODULES
from kogtune.kernels.common.sync.words import earlier_tag, next_tag

_FFN = tl.constexpr(1)  # a value of `PlannedPhase.module_number`


@triton.jit
def embed(cta: CTA, tokens: tl.tuple, tag: tl.tensor) -> None:
    """Start the residual from each token's embedding."""
    matrix: tl.constexpr = cta.plan.residual
    for first in range(0, my_row_blocks(cta, matrix), matrix.group_blocks):
        group = tile_group_at(cta, matrix, first)
        norm_weights = writers_weights(cta, group, 0)
        values = embedding_of(cta, group, tokens, tag)
        publish_residual(cta, group, cta.plan.buffers.layer_input, values, norm_weights, tag)
        tl.store(_residual(cta, group), values, mask=group.real)
    cta.exchange.end_phase()


@triton.jit
def embedding_of(cta: CTA, group: TileGroup, tokens: tl.tuple, tag: tl.tensor) -> tl.tensor:
    """Return a tile group's part of each token's embedding. With several ranks, those without its row send zeros."""
    ranks: tl.constexpr = cta.plan.sharding.ranks
    vocab: tl.constexpr = cta.plan.dims.vocab
    token = of_row(tokens, group.batch_row)
    row, held = token, True
    if ranks > 1:
        row, held = token - cta.peers.first_lane * vocab, token // vocab == cta.lane()
    embedding = cta.model.embedding + row.to(tl.int64) * cta.plan.head.padded_width
    values = tl.load(embedding + group.outputs, mask=group.real & held, other=0.0).to(tl.float32)
    if cta.plan.dims.multipliers.embedding != 1:
        values *= cta.plan.dims.multipliers.embedding
    if ranks > 1:
        values = collectives.all_reduce(cta, EMBEDDING, group, values, tag)
    return values


@triton.jit
def add_to_residual(
    cta: CTA, phase: tl.constexpr, layer: tl.tensor, reads_tag: tl.tensor, tag: tl.tensor, pass_tag: tl.tensor
) -> None:
    """Run a module's last phase: compute its output, add that to the residual, and publish the residual."""
    matrix: tl.constexpr = phase.matrix if phase.op == "add" else cta.plan.residual
    norms: tl.constexpr = cta.plan.dims.layer_norms
    norm = norms * (layer + 1) if phase.module_number == _FFN else norms * layer + 1  # the next module's first
    result, result_tag = phase.writes, tag
    is_scaled: tl.constexpr = cta.plan.dims.layer_scales and phase.module_number == _FFN
    if phase.module_number == _FFN:  # its result is the input of the next layer, or of the head
        is_last = layer >= cta.plan.dims.model_layers - 1
        if cta.plan.dims.mtp:
            norm = tl.where(layer == cta.plan.dims.model_layers - 1, cta.plan.head.first_norm, norm)
        result = tl.where(is_last, cta.plan.buffers.head_input, result)
        result_tag = tl.where(is_last, pass_tag, next_tag(tag))
    for first in range(0, my_row_blocks(cta, matrix), matrix.group_blocks):
        group = tile_group_at(cta, matrix, first)
        norm_weights = writers_weights(cta, group, norm)
        further = _further_weights(cta, phase, group, layer)
        if is_scaled:
            scale = tl.load(cta.model.vectors.layer_scales + layer)
        if cta.plan.sharding.lanes == 1 or phase.op == "norm":
            residual = _output(cta, phase, group, layer, reads_tag, _residual(cta, group))
        else:
            residual = tl.load(_residual(cta, group), mask=group.real, other=0.0)
            if cta.plan.dims.delay is None:
                output = _output(cta, phase, group, layer, reads_tag, None)
                residual += collectives.all_reduce(cta, MODULES + phase.module_number, group, output, tag)
            else:
                residual += _delayed_update(cta, phase, group, layer, tag)
        if is_scaled:
            residual *= scale
        publish_residual(cta, group, result, residual, norm_weights, result_tag)
        for index in tl.static_range(len(further)):
            publish_residual(cta, group, cta.plan.further_inputs[index].reads, residual, further[index], tag)
        tl.store(_residual(cta, group), residual, mask=group.real)
    cta.exchange.end_phase()


@triton.jit
def make_branch(cta: CTA, phase: tl.constexpr, layer: tl.tensor, module_tag: tl.tensor, tag: tl.tensor) -> None:
    """Run a phase whose output is normed before it is added. A norm needs the sum over all ranks."""
    matrix: tl.constexpr = phase.matrix if phase.op == "add" else cta.plan.residual
    branch: tl.constexpr = phase.writes_branch
    for first in range(0, my_row_blocks(cta, matrix), matrix.group_blocks):
        group = tile_group_at(cta, matrix, first)
        output = _output(cta, phase, group, layer, module_tag, None)
        if cta.plan.sharding.lanes > 1 and phase.op != "norm":
            output = collectives.all_reduce(cta, MODULES + branch.norm, group, output, tag)
        keep_branch(cta, group, branch, output, module_tag)
    cta.exchange.end_phase()


@triton.jit
def merge_lanes(cta: CTA, tag: tl.tensor) -> None:
    """Publish the head's input, for a Laneformer whose head reads all the lanes."""
    matrix: tl.constexpr = cta.plan.residual
    for first in range(0, my_row_blocks(cta, matrix), matrix.group_blocks):
        group = tile_group_at(cta, matrix, first)
        norm_weights = writers_weights(cta, group, cta.plan.head.first_norm)
        values = tl.load(_residual(cta, group), mask=group.real, other=0.0)
        if cta.plan.dims.delay.head == "mean of norms":
            values *= inverse_rms(cta, cta.plan.buffers.head_input, tag) / cta.plan.sharding.lanes
        merged = collectives.all_reduce(cta, MERGE, group, values, tag)
        publish_residual(cta, group, cta.plan.buffers.merged, merged, norm_weights, tag)
    cta.exchange.end_phase()


@triton.jit
def _output(
    cta: CTA, phase: tl.constexpr, group: TileGroup, layer: tl.tensor, tag: tl.tensor, addend: tl.tensor | None
) -> tl.tensor:
    """Return this lane's output of a module, plus the values that `addend` points to."""
    if phase.op == "add":
        return linear(cta, group, phase.reads, layer, tag, addend)
    else:
        if addend is not None:
            added = tl.load(addend, mask=group.real, other=0.0)
        if phase.op == "norm":
            output = normed_branches(cta, group, phase, layer, tag)
        else:
            output = combine(cta, group, phase.reads, tag)
        return output if addend is None else added + output


@triton.jit
def _further_weights(cta: CTA, phase: tl.constexpr, group: TileGroup, layer: tl.tensor) -> tl.tuple:
    """Return the `writers_weights` of each of `Plan.further_inputs`, if those come next."""
    plan: tl.constexpr = cta.plan
    weights = ()
    for index in tl.static_range(0 if phase.module_number == _FFN else len(plan.further_inputs)):
        norm = plan.dims.layer_norms * layer + plan.further_inputs[index].matrix.first_norm
        weights += (writers_weights(cta, group, norm),)  # type: ignore[assignment]
    return weights


@triton.jit
def _delayed_update(cta: CTA, phase: tl.constexpr, group: TileGroup, layer: tl.tensor, tag: tl.tensor) -> tl.tensor:
    """Return what a Laneformer lane adds to its residual: its output, and the others' from `delay.layers` ago."""
    delay: tl.constexpr = cta.plan.dims.delay
    sends: tl.constexpr = delay.ffn if phase.module_number == _FFN else delay.attention
    slot = MODULES + 2 * layer + phase.module_number
    # A lane that receives nothing scales its own output by sqrt(lanes), as if all outputs were independent.
    late, weight = group.zeros(tl.float32), cta.plan.sharding.lanes**0.5
    if sends and layer >= delay.layers:  # these words are old, so read them while the inputs are on their way
        late = collectives.sum_of_others(cta, slot - 2 * delay.layers, group, earlier_tag(tag, delay.layers))
        weight = 1.0
    output = linear(cta, group, phase.reads, layer, tag, None)
    update = weight * output + late
    if delay.early and layer < delay.layers:
        update = collectives.all_reduce(cta, slot, group, output, tag)  # the words stay, for the delayed sum
    elif sends and layer + delay.layers < cta.plan.dims.layers:
        collectives.send(cta, slot, group, output, tag)
    return update


@triton.jit
def _residual(cta: CTA, group: TileGroup) -> tl.tensor:
    """Return the addresses of a tile group's part of the lane's full-precision residual."""
    return own_rows(cta, cta.plan.buffers.residual, group, group.batch_row)
