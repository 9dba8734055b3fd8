"""Runs a linear layer as a GEMV or a GEMM, whichever suits the kernel's number of batch rows."""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.gemm import gemm
from kogtune.kernels.common.ops.gemv import gemv
from kogtune.kernels.common.ops.tile_group import TileGroup


@triton.jit
def linear(
    cta: CTA, group: TileGroup, reads: tl.constexpr, layer: tl.tensor, tag: tl.tensor, addend: tl.tensor | None
) -> tl.tensor:
    """Return `weights @ rmsnorm(inputs) + bias` for a tile group, plus the values that `addend` points to.

    `reads` is the workspace offset of the inputs. The norm and the bias apply only if the matrix has them.
    `reorder_inputs` must have run first.
    """
    if cta.plan.batch_rows > 1:
        return gemm(cta, group, reads, layer, tag, addend)
    else:
        return gemv(cta, group, reads, layer, tag, addend)
