"""Puts a matrix's inputs in the order of its columns, if those are sorted by group.

Every CTA reads all the inputs, so a gather by each would be slow. They share the gather, and exchange its result.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.layer_sets import own_tag, slot_of
from kogtune.kernels.common.ops.tile_group import publish_pairs
from kogtune.kernels.common.sync.words import TAG_MASK, pair_tag, pair_tag_mask, untag_pairs
from kogtune.kernels.plan import input_words, padded_inputs
from kogtune.kernels.tiled import member_of


@triton.jit
def reorder_inputs(cta: CTA, matrix: tl.constexpr, reads: tl.constexpr, layer: tl.tensor, tag: tl.tensor) -> None:
    """Reorder the inputs at `reads`, if the matrix needs that. Every CTA must call this."""
    if matrix.is_reordered:
        gather_inputs(cta, matrix, reads, layer, tag)
        cta.exchange.end_phase()


@triton.jit
def gather_inputs(cta: CTA, matrix: tl.constexpr, reads: tl.constexpr, layer: tl.tensor, tag: tl.tensor) -> None:
    """Copy this CTA's share of the inputs at `reads` to the buffer `matrix.reordered_at`."""
    rows: tl.constexpr = cta.plan.batch_rows
    width: tl.constexpr = padded_inputs(matrix.width, rows)
    share: tl.constexpr = 4 * cta.layouts.threads
    # Only CTAs with rows of the matrix gather. They wait for its inputs in every layer, so none runs a round ahead.
    ctas: tl.constexpr = min(matrix.ctas, matrix.output_blocks)
    member = member_of(matrix, cta.index.in_lane)
    for start in range(member * share, tl.where(member < ctas, rows * width, 0), ctas * share):
        index = start + cta.layouts.columns(share)
        row, column = index // width, index % width
        published = (row < rows) & cta.is_live(row)
        real = published & (column < matrix.width)
        source = source_columns(cta, matrix, slot_of(matrix, layer), column)
        source_row = cta.buffer_row(row, tl.constexpr(matrix.reads_per_choice))
        first = reads + source_row * input_words(matrix.input_width, rows)
        buffer, its_tag = inputs_of(cta, matrix, reads, layer, tag)
        row = cta.buffer_row(row, tl.constexpr(matrix.inputs_per_choice))
        if rows > 1:
            values = tl.where(real, _gather_halves(cta, first, source, real, tag), 0.0)
            publish_pairs(cta, buffer, tl.constexpr(matrix.width), row, column, values, published, its_tag)
        else:
            words = cta.exchange.receive_words(cta.exchange.routes.to_poll(first + source), tag, real, TAG_MASK, False)
            offsets = buffer + row * input_words(matrix.width, rows) + column
            cta.exchange.publish(offsets, words & ~TAG_MASK, its_tag, published)


@triton.jit
def inputs_of(
    cta: CTA, matrix: tl.constexpr, reads: tl.constexpr, layer: tl.tensor, tag: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return the offset and the tag of a matrix's inputs, in the order of its columns."""
    if matrix.is_reordered:
        return tl.constexpr(matrix.reordered_at), own_tag(cta, matrix, layer)
    else:
        return reads, tag


@triton.jit
def source_columns(cta: CTA, matrix: tl.constexpr, slot: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Return the input that each of a matrix's columns takes."""
    if matrix.is_reordered:
        order = cta.model.orders[matrix.index] + cta.expert_index(matrix, slot) * matrix.width
        columns = tl.load(order + columns, mask=columns < matrix.width, other=0)
    return columns


@triton.jit
def _gather_halves(cta: CTA, first: tl.tensor, source: tl.tensor, real: tl.tensor, tag: tl.tensor) -> tl.tensor:
    dtype: tl.constexpr = cta.model.embedding.dtype.element_ty
    addresses, tag = cta.exchange.routes.to_poll(first + source // 2), pair_tag(tag, dtype)
    pairs = untag_pairs(cta.exchange.receive_words(addresses, tag, real, pair_tag_mask(dtype), False), tag, dtype)
    return (pairs >> source % 2 * 16).to(tl.int16).to(dtype, bitcast=True).to(tl.float32)
