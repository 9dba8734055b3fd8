"""Applies the RMSNorm of a branch, which is an output that is normed before it joins the residual.

A branch is divided among the CTAs as the residual is. Each keeps its rows, and the norm takes one more exchange, in
which they learn the RMS of the whole.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.norm import as_gains, inverse_rms, publish_squares
from kogtune.kernels.common.ops.tile_group import TileGroup, own_rows


@triton.jit
def keep_branch(cta: CTA, group: TileGroup, branch: tl.constexpr, values: tl.tensor, tag: tl.tensor) -> None:
    """Publish what `inverse_rms` needs of a tile group's values, and keep them for `normed_branches`."""
    if cta.plan.batch_rows > 1:
        publish_squares(cta, group, branch.published, values, tag)
    else:
        group.publish(cta, branch.published, values, tag)
    tl.store(own_rows(cta, branch.kept, group, group.batch_row), values, mask=group.real)


@triton.jit
def normed_branches(cta: CTA, group: TileGroup, phase: tl.constexpr, layer: tl.tensor, tag: tl.tensor) -> tl.tensor:
    """Return the sum of the branches that a phase reads, each after its own norm."""
    if not cta.plan.has_ring:
        tl.debug_barrier()  # Triton may have given a row's store and its load to different threads
    total = group.zeros(tl.float32)
    for index in tl.static_range(len(phase.branches)):
        total += _normed(cta, group, tl.constexpr(phase.branches[index]), layer, tag)
    return total


@triton.jit
def _normed(cta: CTA, group: TileGroup, branch: tl.constexpr, layer: tl.tensor, tag: tl.tensor) -> tl.tensor:
    dims: tl.constexpr = cta.plan.dims
    values = tl.load(own_rows(cta, branch.kept, group, group.batch_row), mask=group.real, other=0.0)
    first = cta.model.vectors.branch_norms + (layer * dims.layer_branches + branch.norm) * dims.hidden
    weights = tl.load(first + group.outputs, mask=group.real, other=0.0)
    return inverse_rms(cta, tl.constexpr(branch.published), tag) * values * as_gains(cta, weights)
