"""Plans how many tiles of each matrix a CTA of the portable kernel holds in registers."""

from dataclasses import dataclass, replace

from kogtune.kernels.dimensions import ceil_div, power_of_two_above
from kogtune.kernels.layer import Matrix
from kogtune.kernels.plan import Plan
from kogtune.kernels.tiled import Tiled

_PIECE_REGISTERS = 4  # for the 16 bytes that a thread loads at once


@dataclass(frozen=True, kw_only=True)
class PortablePlan(Plan):
    tiles_ahead: int  # of 16-bit weights; packed tiles fill the same registers
    double_buffer: bool
    widest_chunk: int  # the most inputs that a CTA may poll at once

    def tiled(self, matrix: Matrix, fold: int) -> Tiled:
        """Hold one tile of each of several row blocks. A GEMV with room to spare also holds their next tiles."""
        tiled, most = super().tiled(matrix, fold), self.tiles_ahead
        if held := matrix.format:
            scale_registers = held.panel_groups * held.scale_entries if held.group else 0
            most = most * _PIECE_REGISTERS * 16 // held.bits // (_PIECE_REGISTERS + scale_registers)
        most = ceil_div(most, 2) if self.double_buffer else most
        blocks = min(tiled.most_blocks, tiled.group_blocks)
        columns = min(most // blocks, self.widest_chunk // tiled.tile_width, power_of_two_above(tiled.tile_columns))
        return replace(
            tiled,
            held_blocks=ceil_div(blocks, ceil_div(blocks, most)),  # even rounds: a tile past the end costs a product
            chunk_tiles=power_of_two_above(max(columns, 1) + 1) // 2 if self.batch_rows == 1 else 1,
        )
