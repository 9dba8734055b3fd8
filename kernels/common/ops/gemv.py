"""Computes matrix-vector products (GEMVs) in fp32, for a kernel of one batch row."""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.layer_sets import slot_of
from kogtune.kernels.common.ops.norm import as_gains, load_norm_weights
from kogtune.kernels.common.ops.reorder import inputs_of, source_columns
from kogtune.kernels.common.ops.tile_group import TileGroup
from kogtune.kernels.common.sync.words import TAG_MASK, per_round, to_values
from kogtune.kernels.plan import input_words


@triton.jit
def gemv(
    cta: CTA, group: TileGroup, reads: tl.constexpr, layer: tl.tensor, tag: tl.tensor, addend: tl.tensor | None
) -> tl.tensor:
    """Compute `linear` for one batch row."""
    matrix: tl.constexpr = group.matrix
    chunk_width: tl.constexpr = matrix.chunk_width
    slot = slot_of(matrix, layer)
    reads, tag = inputs_of(cta, matrix, reads, layer, tag)
    if matrix.inputs_per_choice:
        reads += cta.buffer_row(0, True) * input_words(matrix.width, 1)
    weights, routes = group.weights(cta, slot), cta.exchange.routes
    columns = cta.layouts.input_columns(matrix)
    if not cta.plan.has_ring:
        reads = per_round(reads, tag)
    sums, squares = group.zeros(tl.float32), 0.0
    state = cta.tiles.begin(group, weights)
    words = cta.exchange.start_read(routes.to_poll_from(reads, columns), tag, columns < matrix.width)
    # These loads are issued last, because Triton may wait for them here in order to move them between threads.
    if matrix.has_row_scales:
        row_scale = group.row_scale(weights)
    if matrix.biased:
        bias = group.bias(cta, slot)
    if addend is not None:
        added = tl.load(addend, mask=group.real, other=0.0)
    if matrix.preloaded:
        tiles = cta.tiles.take_tiles(state, group, cta.stopwatch)  # type: ignore[attr-defined]
    for start in range(0, matrix.width, chunk_width):
        chunk = start + columns
        if matrix.normed:
            source = source_columns(cta, matrix, slot, chunk)
            norm = cta.plan.dims.layer_norms * layer + matrix.first_norm
            norm_weight = load_norm_weights(cta, norm, source, chunk < matrix.width)
        inputs = to_values(cta.exchange.finish_read(routes.to_poll_from(reads + start, columns), words, tag, TAG_MASK))
        if matrix.width > chunk_width:  # the next chunk is in flight while this one is multiplied
            ahead = chunk + chunk_width
            words = cta.exchange.start_read(
                routes.to_poll_from(reads + start + chunk_width, columns), tag, ahead < matrix.width
            )
        if matrix.rescales:
            chunk_squares = cta.layouts.begin_sum(inputs * inputs)
        if matrix.normed:
            inputs *= as_gains(cta, norm_weight)
        if matrix.preloaded:
            sums = cta.tiles.accumulate_taken(tiles, matrix, inputs, sums)  # type: ignore[attr-defined]
        else:
            sums, state = cta.tiles.accumulate(state, group, weights, start, inputs, sums, cta.stopwatch)
        if matrix.rescales:
            squares += cta.layouts.end_sum(chunk_squares)
    if matrix.rescales:
        sums *= tl.rsqrt(squares / matrix.width + cta.model.norm_eps)
    if matrix.has_row_scales:
        sums *= row_scale.to(tl.float32)
    if matrix.biased:
        sums += bias.to(tl.float32)
    if matrix.multiplier != 1:
        sums *= matrix.multiplier
    if addend is not None:
        sums += added
    return sums
