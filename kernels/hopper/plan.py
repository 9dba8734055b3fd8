"""Plans which matrices the Hopper kernel preloads: those whose share fits in a CTA's registers. See preload.py."""

from dataclasses import dataclass, replace

from kogtune.kernels.dimensions import power_of_two_above
from kogtune.kernels.layer import Matrix
from kogtune.kernels.plan import Plan
from kogtune.kernels.tiled import Tiled

# The strips that a thread can hold at four registers each, by the number of warps. A tile has a row for each warp.
_MOST_STRIPS = {4: 24, 8: 24, 16: 8}
_WIDEST_PRELOADED = 4096  # its fp32 inputs must fit in shared memory beside the largest ring


@dataclass(frozen=True, kw_only=True)
class HopperPlan(Plan):
    preload: bool

    def tiled(self, matrix: Matrix, fold: int) -> Tiled:
        tiled = super().tiled(matrix, fold)
        if not self.preload or matrix.routed or matrix.width > _WIDEST_PRELOADED:
            return tiled
        fits = tiled.most_blocks * tiled.strips * fold <= _MOST_STRIPS[self.tile_rows]
        return replace(tiled, preloaded=True, chunk_tiles=power_of_two_above(tiled.tile_columns)) if fits else tiled
