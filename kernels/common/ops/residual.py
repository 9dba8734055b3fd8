"""Maintains the residual: starts it from the embedding, adds each module's output, and merges lanes for the head.

Each CTA owns some rows of its lane's residual. It keeps them in full fp32, and publishes them as tagged words.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops import collectives
from kogtune.kernels.common.ops.gemv import TileGroup, gemv, my_row_blocks, tile_group_at
from kogtune.kernels.common.sync.peer_buffer import EMBEDDING, MERGE, MODULES
from kogtune.kernels.common.sync.words import earlier_tag, next_tag, to_values
from kogtune.kernels.plan import GROUP_BLOCKS

_FFN = tl.constexpr(1)  # a value of `PlannedPhase.module`


@triton.jit
def embed(cta: CTA, token: tl.tensor, tag: tl.tensor) -> None:
    """Start the residual from the token's embedding. With several ranks, the lanes without its row send zeros."""
    matrix: tl.constexpr = cta.plan.residual
    ranks: tl.constexpr = cta.plan.sharding.ranks
    vocab: tl.constexpr = cta.plan.dims.vocab
    row, held = token, True
    if ranks > 1:
        row, held = token - cta.peers.first_lane * vocab, token // vocab == cta.lane()
    embedding = cta.model.embedding + row.to(tl.int64) * cta.plan.head.padded_width
    for first in range(0, my_row_blocks(cta, matrix), GROUP_BLOCKS):
        group = tile_group_at(cta, matrix, first)
        values = tl.load(embedding + group.outputs, mask=group.real & held, other=0.0).to(tl.float32)
        if ranks > 1:
            values = collectives.all_reduce(cta, EMBEDDING, group, values, tag)
        group.publish(cta, cta.plan.buffers.layer_input, values, tag)
        tl.store(_residual(cta) + group.outputs, values, mask=group.real)
    cta.exchange.end_phase()


@triton.jit
def add_to_residual(cta: CTA, phase: tl.constexpr, layer: tl.tensor, tag: tl.tensor) -> None:
    """Run an `add` phase: multiply by a module's last matrix, add that to the residual, and publish the residual."""
    matrix: tl.constexpr = phase.matrix
    # The FFN's result is the input of the next round, which is the next layer or the head.
    result_tag = next_tag(tag) if phase.module == _FFN else tag
    for first in range(0, my_row_blocks(cta, matrix), GROUP_BLOCKS):
        group = tile_group_at(cta, matrix, first)
        if cta.plan.sharding.lanes == 1:
            residual = gemv(cta, group, phase.reads, layer, tag, _residual(cta))
        else:
            residual = tl.load(_residual(cta) + group.outputs, mask=group.real, other=0.0)
            if cta.plan.dims.delay is None:
                output = gemv(cta, group, phase.reads, layer, tag, None)
                residual += collectives.all_reduce(cta, MODULES + phase.module, group, output, tag)
            else:
                residual += _delayed_update(cta, phase, group, layer, tag)
        group.publish(cta, phase.writes, residual, result_tag)
        tl.store(_residual(cta) + group.outputs, residual, mask=group.real)
    cta.exchange.end_phase()


@triton.jit
def merge_lanes(cta: CTA, result: tl.constexpr, tag: tl.tensor) -> None:
    """Publish the head's input, for a Laneformer whose head reads all the lanes."""
    matrix: tl.constexpr = cta.plan.residual
    for first in range(0, my_row_blocks(cta, matrix), GROUP_BLOCKS):
        group = tile_group_at(cta, matrix, first)
        values = tl.load(_residual(cta) + group.outputs, mask=group.real, other=0.0)
        if cta.plan.dims.delay.head == "mean of norms":
            values *= _inverse_rms(cta, tag) / cta.plan.sharding.lanes
        group.publish(cta, result, collectives.all_reduce(cta, MERGE, group, values, tag), tag)
    cta.exchange.end_phase()


@triton.jit
def _delayed_update(cta: CTA, phase: tl.constexpr, group: TileGroup, layer: tl.tensor, tag: tl.tensor) -> tl.tensor:
    """Return what a Laneformer lane adds to its residual: its output, and the others' from `delay.layers` ago."""
    delay: tl.constexpr = cta.plan.dims.delay
    sends: tl.constexpr = delay.ffn if phase.module == _FFN else delay.attention
    slot = MODULES + 2 * layer + phase.module
    # A lane that receives nothing scales its own output by sqrt(lanes), as if all outputs were independent.
    late, weight = group.zeros(tl.float32), cta.plan.sharding.lanes**0.5
    if sends and layer >= delay.layers:  # these words are old, so read them while the inputs are on their way
        late = collectives.sum_of_others(cta, slot - 2 * delay.layers, group, earlier_tag(tag, delay.layers))
        weight = 1.0
    output = gemv(cta, group, phase.reads, layer, tag, None)
    update = weight * output + late
    if delay.early and layer < delay.layers:
        update = collectives.all_reduce(cta, slot, group, output, tag)  # the words stay, for the delayed sum
    elif sends and layer + delay.layers < cta.plan.dims.layers:
        collectives.send(cta, slot, group, output, tag)
    return update


@triton.jit
def _inverse_rms(cta: CTA, tag: tl.tensor) -> tl.tensor:
    """Return 1 / RMS of this lane's whole residual, after the last layer."""
    hidden: tl.constexpr = cta.plan.dims.hidden
    columns = cta.layouts.columns(tl.constexpr(cta.plan.padded_hidden))
    offsets = cta.plan.buffers.layer_input + columns
    values = to_values(cta.exchange.finish_read(offsets, cta.exchange.start_read(offsets, tag, columns < hidden), tag))
    return tl.rsqrt(tl.sum(values * values, 0) / hidden + cta.model.norm_eps)


@triton.jit
def _residual(cta: CTA) -> tl.tensor:
    """Return the address of the lane's full-precision residual."""
    return cta.exchange.routes.unrouted(cta.plan.buffers.residual).to(tl.pointer_type(tl.float32))
