"""Publishes the residual for the RMSNorm that follows it, and gives the 1 / RMS that scales the product.

With one batch row, the residual is published as it is, and each reader weighs it and sums its squares. For a batch that
would be eight times the work in every CTA. So the writer of a row block weighs it, and publishes the sum of its squares
after the residual's pairs, and a reader has only those sums to add.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.tile_group import TileGroup
from kogtune.kernels.common.sync.words import TAG_MASK, to_values, to_words, unfused
from kogtune.kernels.plan import input_words, padded_inputs

FLOAT16_HEADROOM = tl.constexpr(16.0)  # a batch's weighted residual is divided by this, to keep it in float16's range


@triton.jit
def load_norm_weights(cta: CTA, norm: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(cta.model.norm_weights + norm * cta.plan.dims.hidden + columns, mask=mask, other=0.0)


@triton.jit
def as_gains(cta: CTA, norm_weights: tl.tensor) -> tl.tensor:
    """Return what a norm multiplies by. This waits for the load, so call it where the gains are needed."""
    gains = norm_weights.to(tl.float32)
    return gains + cta.plan.dims.norm_offset if cta.plan.dims.norm_offset != 0 else gains


@triton.jit
def writers_weights(cta: CTA, group: TileGroup, norm: tl.tensor) -> tl.tensor:
    """Load what `publish_residual` weighs a tile group by. Call it early, so that the load overlaps other work."""
    if cta.plan.batch_rows > 1:
        return load_norm_weights(cta, norm, group.outputs, group.real)
    else:
        return 1.0


@triton.jit
def publish_residual(
    cta: CTA, group: TileGroup, buffer: tl.tensor, values: tl.tensor, weights: tl.tensor, tag: tl.tensor
) -> None:
    if cta.plan.batch_rows > 1:
        headroom: tl.constexpr = FLOAT16_HEADROOM if weights.dtype == tl.float16 else 1.0
        group.publish(cta, buffer, values * as_gains(cta, weights) * (1 / headroom), tag)
        publish_squares(cta, group, buffer, values, tag)
    else:
        group.publish(cta, buffer, values, tag)


@triton.jit
def publish_squares(cta: CTA, group: TileGroup, buffer: tl.tensor, values: tl.tensor, tag: tl.tensor) -> None:
    """Publish each row block's sum of squares, for a batch."""
    matrix: tl.constexpr = group.matrix
    squares = tl.sum(tl.where(group.real, unfused(values * values), 0.0), 0, keep_dims=True)
    # A block's first row publishes its sum. The next rows of the last block fill up the last group of four words.
    block, row = group.outputs // matrix.tile_rows, group.outputs % matrix.tile_rows
    pads = (block == matrix.output_blocks - 1) & (block + row < padded_inputs(matrix.output_blocks, 1))
    wanted = cta.is_live(group.batch_row) & (((row == 0) & (block < matrix.output_blocks)) | pads)
    offsets = _squares_at(cta, buffer, group.batch_row) + block + row
    cta.exchange.publish(offsets, to_words(tl.where(row == 0, squares, 0.0)), tag, wanted)


@triton.jit
def inverse_rms(cta: CTA, reads: tl.constexpr, tag: tl.tensor) -> tl.tensor:
    """Wait for a whole residual, and return each batch row's 1 / RMS in a form that broadcasts to the results."""
    if cta.plan.batch_rows > 1:
        return finish_inverse_rms(cta, reads, start_read_squares(cta, reads, tag), tag)
    else:
        hidden: tl.constexpr = cta.plan.dims.hidden
        columns = cta.layouts.columns(tl.constexpr(cta.plan.padded_hidden))
        addresses = cta.exchange.routes.to_poll(reads + columns)
        words = cta.exchange.start_read(addresses, tag, columns < hidden)
        values = to_values(cta.exchange.finish_read(addresses, words, tag, TAG_MASK))
        return tl.rsqrt(tl.sum(values * values, 0) / hidden + cta.model.norm_eps)


@triton.jit
def unread_squares(cta: CTA) -> tl.tensor:
    """Return a tensor like that of `start_read_squares`, for a loop to begin with."""
    row, _, block = _squares_grid(cta)
    return row * block * 0


@triton.jit
def start_read_squares(cta: CTA, reads: tl.constexpr, tag: tl.tensor) -> tl.tensor:
    row, _, block = _squares_grid(cta)
    wanted = cta.is_live(row) & (block < padded_inputs(cta.plan.residual.output_blocks, 1))
    return cta.exchange.start_read(_squares_to_poll(cta, reads), tag, wanted)


@triton.jit
def finish_inverse_rms(cta: CTA, reads: tl.constexpr, seen: tl.tensor, tag: tl.tensor) -> tl.tensor:
    """Wait for a batch's sums of squares, and return 1 / RMS for each column of the results."""
    squares = to_values(cta.exchange.finish_read(_squares_to_poll(cta, reads), seen, tag, TAG_MASK))
    return cta.layouts.for_each_column(tl.rsqrt(tl.sum(squares, 2) / cta.plan.dims.hidden + cta.model.norm_eps))


@triton.jit
def _squares_grid(cta: CTA) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return cta.layouts.grid(tl.constexpr(cta.plan.batch_rows), 1, tl.constexpr(cta.plan.square_words), 4)


@triton.jit
def _squares_at(cta: CTA, buffer: tl.tensor, row: tl.tensor) -> tl.tensor:
    rows: tl.constexpr = cta.plan.batch_rows
    return buffer + rows * input_words(cta.plan.dims.hidden, rows) + row * cta.plan.square_words


@triton.jit
def _squares_to_poll(cta: CTA, reads: tl.constexpr) -> tl.tensor:
    """Return the addresses of the sums, with one route for each page."""
    row, _, block = _squares_grid(cta)
    return cta.exchange.routes.to_poll_from(_squares_at(cta, reads, row), block)
