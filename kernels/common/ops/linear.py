"""Runs a linear layer as a GEMV or a GEMM, whichever suits the kernel's number of batch rows."""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.gemm import batch_inverse_rms, gemm
from kogtune.kernels.common.ops.gemv import gemv
from kogtune.kernels.common.ops.reorder import reordered_tag
from kogtune.kernels.common.ops.tile_group import TileGroup
from kogtune.kernels.common.sync.words import TAG_MASK, to_values
from kogtune.kernels.plan import slot_of


@triton.jit
def linear(
    cta: CTA, group: TileGroup, reads: tl.constexpr, layer: tl.tensor, tag: tl.tensor, addend: tl.tensor | None
) -> tl.tensor:
    """Return `weights @ rmsnorm(inputs) + bias` for a tile group, plus the values that `addend` points to.

    `reads` is the workspace offset of the inputs. The norm and the bias apply only if the matrix has them.
    `reorder_inputs` must have run first.
    """
    matrix: tl.constexpr = group.matrix
    slot = slot_of(matrix, layer)
    if matrix.is_reordered:
        tag = reordered_tag(cta, matrix, slot)
    inputs: tl.constexpr = matrix.reordered_at if matrix.is_reordered else reads
    if cta.plan.batch_rows > 1:
        return gemm(cta, group, inputs, slot, tag, addend)
    else:
        return gemv(cta, group, inputs, slot, tag, addend)


@triton.jit
def inverse_rms(cta: CTA, reads: tl.constexpr, tag: tl.tensor) -> tl.tensor:
    """Wait for a whole residual, and return each batch row's 1 / RMS in a form that broadcasts to the results."""
    if cta.plan.batch_rows > 1:
        return batch_inverse_rms(cta, reads, tag)
    else:
        hidden: tl.constexpr = cta.plan.dims.hidden
        columns = cta.layouts.columns(tl.constexpr(cta.plan.padded_hidden))
        addresses = cta.exchange.routes.to_poll(reads + columns)
        words = cta.exchange.start_read(addresses, tag, columns < hidden)
        values = to_values(cta.exchange.finish_read(addresses, words, tag, TAG_MASK))
        return tl.rsqrt(tl.sum(values * values, 0) / hidden + cta.model.norm_eps)
