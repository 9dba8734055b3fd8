"""The residual: how it starts, what each module adds to it, and how the lanes' residuals meet before the head.

Each program owns some rows of its lane's residual. It keeps them at full precision, and publishes them as words.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops import collectives
from kogtune.kernels.common.ops.gemv import Operands, TileGroup, gemv, my_slots, tile_group_at
from kogtune.kernels.common.sync.peer_buffer import EMBEDDING, MERGE, MODULES
from kogtune.kernels.common.sync.words import earlier_tag, to_values
from kogtune.kernels.plan import GROUP_BLOCKS

ATTENTION, FFN = tl.constexpr(0), tl.constexpr(1)  # the modules of a layer


@triton.jit
def embed(cta: CTA, token: tl.tensor, tag: tl.tensor) -> None:
    """With several shards, the lane that has the token's row sends it, and the others send zeros."""
    matrix: tl.constexpr = cta.plan.down
    ranks: tl.constexpr = cta.plan.sharding.ranks
    vocab: tl.constexpr = cta.plan.dims.vocab
    row, held = token, True
    if ranks > 1:
        row, held = token - cta.peers.first_lane * vocab, token // vocab == cta.lane()
    embedding = cta.model.embedding + row.to(tl.int64) * cta.plan.head.padded_width
    for first in range(0, my_slots(cta, matrix), GROUP_BLOCKS):
        batch = tile_group_at(cta, matrix, first)
        values = tl.load(embedding + batch.outputs, mask=batch.real & held, other=0.0).to(tl.float32)
        if ranks > 1:
            values = collectives.all_reduce(cta, EMBEDDING, batch, values, tag)
        batch.publish(cta, cta.plan.buffers.layer_input, values, tag)
        tl.store(_kept(cta) + batch.outputs, values, mask=batch.real)
    cta.exchange.end_phase()


@triton.jit
def add_module(
    cta: CTA,
    module: tl.constexpr,
    operands: Operands,
    layer: tl.tensor,
    tag: tl.tensor,
    result: tl.constexpr,
    result_tag: tl.tensor,
) -> None:
    """Multiply by a module's last matrix, and publish the new residual in the buffer `result`."""
    matrix: tl.constexpr = cta.plan.out if module == ATTENTION else cta.plan.down
    for first in range(0, my_slots(cta, matrix), GROUP_BLOCKS):
        batch = tile_group_at(cta, matrix, first)
        if cta.plan.sharding.lanes == 1:
            residual = gemv(cta, batch, operands, layer, tag, _kept(cta))
        else:
            residual = tl.load(_kept(cta) + batch.outputs, mask=batch.real, other=0.0)
            if cta.plan.dims.delay is None:
                output = gemv(cta, batch, operands, layer, tag, None)
                residual += collectives.all_reduce(cta, MODULES + module, batch, output, tag)
            else:
                residual += _delayed_update(cta, module, batch, operands, layer, tag)
        batch.publish(cta, result, residual, result_tag)
        tl.store(_kept(cta) + batch.outputs, residual, mask=batch.real)
    cta.exchange.end_phase()


@triton.jit
def merge_lanes(cta: CTA, result: tl.constexpr, tag: tl.tensor) -> None:
    """Publish the head's input, for a Laneformer whose head reads all the lanes."""
    matrix: tl.constexpr = cta.plan.down
    for first in range(0, my_slots(cta, matrix), GROUP_BLOCKS):
        batch = tile_group_at(cta, matrix, first)
        values = tl.load(_kept(cta) + batch.outputs, mask=batch.real, other=0.0)
        if cta.plan.dims.delay.head == "mean of norms":
            values *= _inverse_rms(cta, tag) / cta.plan.sharding.lanes
        batch.publish(cta, result, collectives.all_reduce(cta, MERGE, batch, values, tag), tag)
    cta.exchange.end_phase()


@triton.jit
def _delayed_update(
    cta: CTA, module: tl.constexpr, batch: TileGroup, operands: Operands, layer: tl.tensor, tag: tl.tensor
) -> tl.tensor:
    """Laneformer's rule: this lane's output, and the other lanes' from `delay.layers` ago."""
    delay: tl.constexpr = cta.plan.dims.delay
    talks: tl.constexpr = delay.attention if module == ATTENTION else delay.ffn
    slot = MODULES + 2 * layer + module
    # A lane that hears nothing stands in for the others, as if their outputs were independent of its own.
    late, weight = batch.zeros(tl.float32), cta.plan.sharding.lanes**0.5
    if talks and layer >= delay.layers:  # these words came long ago, and are read while the inputs are on their way
        late = collectives.sum_of_others(cta, slot - 2 * delay.layers, batch, earlier_tag(tag, delay.layers))
        weight = 1.0
    output = gemv(cta, batch, operands, layer, tag, None)
    update = weight * output + late
    if delay.early and layer < delay.layers:
        update = collectives.all_reduce(cta, slot, batch, output, tag)  # the words stay, to be heard again
    elif talks and layer + delay.layers < cta.plan.dims.layers:
        collectives.send(cta, slot, batch, output, tag)
    return update


@triton.jit
def _inverse_rms(cta: CTA, tag: tl.tensor) -> tl.tensor:
    """Of this lane's whole residual, after the last layer."""
    hidden: tl.constexpr = cta.plan.dims.hidden
    columns = cta.layouts.columns(tl.constexpr(cta.plan.padded_hidden))
    offsets = cta.plan.buffers.layer_input + columns
    values = to_values(cta.exchange.settle(offsets, cta.exchange.peek(offsets, tag, columns < hidden), tag))
    return tl.rsqrt(tl.sum(values * values, 0) / hidden + cta.model.norm_eps)


@triton.jit
def _kept(cta: CTA) -> tl.tensor:
    return cta.exchange.routes.unrouted(cta.plan.buffers.residual).to(tl.pointer_type(tl.float32))
