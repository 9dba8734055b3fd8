"""Cuts a matrix into tiles, and deals them to CTAs.

A row block is `tile_rows` rows of a matrix, and a tile is `tile_width` columns of a row block. Row blocks go to CTAs
round-robin, because memory is fastest when neighbouring CTAs read neighbouring addresses. An expert's row blocks go in
the same way to a team, which is a run of adjacent CTAs.
"""

from dataclasses import dataclass, replace

import triton
import triton.language as tl

from kogtune.kernels.dimensions import ceil_div
from kogtune.kernels.layer import Matrix

RESULT_COLUMNS = tl.constexpr(32)  # a tile group's results have a column for each row block and batch row
STRIP_COLUMNS = 256  # a preloaded matrix is held in registers in strips of this width
_TILES_PER_WAIT = 2  # the polls for each further tile width of inputs cost about as much as this many tiles


@dataclass(frozen=True, kw_only=True)
class Tiled(Matrix):
    """A matrix with its tile shape, and the number of CTAs that share it."""

    tile_rows: int
    tile_width: int
    ctas: int
    index: int = 0  # in `Dimensions.matrices`, and so in the launch's tuples of weights
    batch_rows: int = 1
    chunk_tiles: int = 1  # a CTA waits for the inputs of this many tile widths at once
    streamed: bool = False  # whether its tiles come through a ring
    preloaded: bool = False  # whether they all move on into registers before its inputs arrive
    held_blocks: int = 0  # without a ring: the row blocks whose tiles of a chunk a CTA holds in registers
    first_norm: int = 0  # the row of `Model.norm_weights` that it would use in layer 0, if it is normed
    first_cta: int = 0  # the CTA that gets its first row block
    reordered_at: int | None = None  # the workspace offset of its own copy of the inputs, if it is reordered

    @property
    def reads_per_choice(self) -> bool:
        """Whether the phase before it gave each of a batch row's experts different inputs."""
        return self.routed and not self.normed

    @property
    def inputs_per_choice(self) -> bool:
        """The same for the inputs that it multiplies. Each expert has its own order of columns."""
        return self.reads_per_choice or (self.routed and self.is_reordered)

    @property
    def group_blocks(self) -> int:
        """The number of row blocks in a tile group. A CTA holds their results at once."""
        return int(RESULT_COLUMNS) // self.batch_rows

    @property
    def chunk_width(self) -> int:
        return self.chunk_tiles * self.tile_width

    @property
    def holds_inputs(self) -> bool:
        """Whether a GEMM keeps its inputs in registers from one tile group to the next, which saves polling again.

        Without a ring, the first tiles would not be loading while it waits for them.
        """
        has_several_groups = self.most_blocks > self.group_blocks
        has_room = self.width <= self.chunk_width or (self.halved is not None and self.tile_columns == 2)
        return self.streamed and self.batch_rows > 1 and has_room and has_several_groups

    @property
    def tile_columns(self) -> int:
        """The number of tiles in a row block."""
        return ceil_div(self.width, self.tile_width)

    @property
    def halved(self) -> "Tiled | None":
        """The tiling of the first half of a last tile, if the rest is empty and unpacking it would slow the stream."""
        is_half_empty = 0 < self.width % self.tile_width <= self.tile_width // 2
        is_slow = self.format is not None and self.format.bits == 4
        return replace(self, tile_width=self.tile_width // 2) if is_slow and is_half_empty else None

    @property
    def most_blocks(self) -> int:
        """The number of row blocks that the busiest CTA has."""
        return ceil_div(self.output_blocks, self.ctas) * self.parts

    @property
    def fewest_blocks(self) -> int:
        return self.output_blocks // self.ctas * self.parts

    @property
    def strips(self) -> int:
        return ceil_div(self.width, STRIP_COLUMNS)

    @property
    def has_odd_share(self) -> bool:
        """Whether any CTA has an odd number of row blocks."""
        return self.parts % 2 == 1 and self.output_blocks % (2 * self.ctas) != 0

    @property
    def output_blocks(self) -> int:
        """The number of row blocks in each of the matrix's `parts`."""
        return ceil_div(self.outputs, self.tile_rows)

    @property
    def cost(self) -> int:
        """The busiest CTA's time, in tiles: those that it multiplies, plus its waits for their inputs."""
        return (self.most_blocks + _TILES_PER_WAIT) * self.tile_columns


@triton.jit
def member_of(matrix: tl.constexpr, cta: tl.tensor) -> tl.tensor:
    """Return a CTA's index among those that share a matrix: its team, or its whole lane."""
    if matrix.first_cta > 0:
        cta = tl.where(cta < matrix.first_cta, cta + matrix.ctas, cta) - matrix.first_cta
    return cta % matrix.ctas if matrix.routed else cta


@triton.jit
def row_block_count(matrix: tl.constexpr, cta: tl.tensor) -> tl.tensor:
    """Count a CTA's row blocks of a matrix."""
    return (matrix.output_blocks + matrix.ctas - 1 - member_of(matrix, cta)) // matrix.ctas * matrix.parts


@triton.jit
def row_block_output(matrix: tl.constexpr, cta: tl.tensor, block: tl.tensor) -> tl.tensor:
    """Return the first output of a CTA's row block. The gate and up rows of the same outputs are adjacent blocks."""
    return (block // matrix.parts * matrix.ctas + member_of(matrix, cta)) * matrix.tile_rows


@triton.jit
def row_block_start(matrix: tl.constexpr, cta: tl.tensor, block: tl.tensor) -> tl.tensor:
    """Return the first stored row of a CTA's row block, within its lane's matrix of one layer."""
    return block % matrix.parts * matrix.part_rows + row_block_output(matrix, cta, block)
