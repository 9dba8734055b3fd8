"""Runs a linear layer as a GEMV or a GEMM, whichever suits the kernel's number of batch rows."""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.activation import activate
from kogtune.kernels.common.ops.gemm import gemm, receive_inputs
from kogtune.kernels.common.ops.gemv import gemv
from kogtune.kernels.common.ops.tile_group import TileGroup, my_row_blocks, tile_group_at


@triton.jit
def project(
    cta: CTA, phase: tl.constexpr, layer: tl.tensor, reads_tag: tl.tensor, tag: tl.tensor, weights: tl.tensor | None
) -> None:
    """Multiply this CTA's rows of a phase's matrix, and publish the results, times any `weights`."""
    matrix: tl.constexpr = phase.matrix
    if matrix.holds_inputs:
        held = receive_inputs(cta, matrix, phase.reads, layer, reads_tag)
    for first in range(0, my_row_blocks(cta, matrix), matrix.group_blocks):
        group = tile_group_at(cta, matrix, first)
        if matrix.holds_inputs:
            values = gemm(cta, group, phase.reads, layer, reads_tag, None, held)
        else:
            values = linear(cta, group, phase.reads, layer, reads_tag, None)
        if phase.op == "swiglu":
            # Even row blocks hold the gate, and only they publish.
            values = activate(values, cta.layouts.from_neighbour(values), tl.constexpr(matrix.activation))
        if weights is not None:
            values *= weights
        if phase.feeds_matrix:
            group.publish(cta, phase.writes, values, tag)
        else:
            group.publish_words(cta, phase.writes, values, tag)


@triton.jit
def linear(
    cta: CTA, group: TileGroup, reads: tl.constexpr, layer: tl.tensor, tag: tl.tensor, addend: tl.tensor | None
) -> tl.tensor:
    """Return `(weights @ rmsnorm(inputs) + bias) * multiplier` for a tile group, plus what `addend` points to.

    `reads` is the workspace offset of the inputs. The norm and the bias apply only if the matrix has them.
    `reorder_inputs` must have run first.
    """
    if cta.plan.batch_rows > 1:
        return gemm(cta, group, reads, layer, tag, addend)
    else:
        return gemv(cta, group, reads, layer, tag, addend)
