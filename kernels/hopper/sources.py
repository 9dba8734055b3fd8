"""Describes the weights and their scales to the TMA."""

from dataclasses import dataclass
from math import gcd

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from kogtune.kernels.compiler import descriptor_type
from kogtune.kernels.formats import PANEL_ROWS, PANEL_WORDS
from kogtune.kernels.tiled import Tiled

_LONGEST_SIDE = 256  # of a TMA box, so a long run of memory is described as several segments


@dataclass(frozen=True)
class Source:
    """A stack viewed as `[rows, segments, segment]`, and the box that one copy takes. Any overhang arrives as zeros."""

    dtype: str
    row_elements: int
    box: list[int]

    @classmethod
    def of_weights(cls, matrix: Tiled, dtype: str, copies_per_tile: int) -> "Source":
        """Return the source of a matrix's tiles. For a packed one, a row is a row block and a segment is a panel."""
        if (held := matrix.format) is None:
            segment = gcd(_LONGEST_SIDE, matrix.padded_width)
            box = [matrix.tile_rows // copies_per_tile, matrix.tile_width // segment, segment]
            return cls(dtype, matrix.padded_width, box)
        box = [1, matrix.tile_width // held.panel_columns // copies_per_tile, PANEL_ROWS * PANEL_WORDS]
        return cls("i32", matrix.stored_elements * PANEL_ROWS // matrix.packed_rows, box)

    @classmethod
    def of_scales(cls, matrix: Tiled) -> "Source":
        """Return the source of a matrix's group scales. One copy takes all of a tile's."""
        held = matrix.format
        assert held is not None
        row, tile = (
            held.groups(it) * held.scale_entries * PANEL_ROWS for it in (matrix.packed_width, matrix.tile_width)
        )
        segment = gcd(_LONGEST_SIDE, row, tile)
        return cls(held.scale_storage, row, [1, tile // segment, segment])

    @property
    def layout(self) -> gl.NVMMASharedLayout:
        return gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=int(self.dtype.lstrip("bfpiu")), rank=3)

    @property
    def type(self) -> str:
        return descriptor_type(self.dtype, self.box, self.layout)

    def describe(self, stack: object, elements: int) -> TensorDescriptor:
        row, segment = self.row_elements, self.box[2]
        return TensorDescriptor(
            stack, [elements // row, row // segment, segment], [row, segment, 1], self.box, self.layout
        )
