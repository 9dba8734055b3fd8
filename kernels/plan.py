"""Plans which CTA works on what, and where the words that CTAs exchange are kept.

A plan covers one lane, and all lanes use the same plan. A row block is `tile_rows` rows of a matrix, and a tile is
`tile_width` columns of a row block. Row blocks go to CTAs round-robin, because memory is fastest when neighbouring CTAs
read neighbouring addresses.
"""

from dataclasses import asdict, dataclass
from functools import cached_property
from itertools import accumulate
from types import SimpleNamespace

import triton
import triton.language as tl

from kogtune.kernels.dimensions import Dimensions, ceil_div, power_of_two_above, round_up
from kogtune.kernels.layer import Matrix, Op
from kogtune.kernels.sharding import ShardingPlan

GROUP_BLOCKS = tl.constexpr(32)  # the row blocks in a tile group; a CTA holds their results at once
MMA_ROWS = tl.constexpr(16)  # the tensor cores take this many queries at once, and at least this many keys
GROUP_WORDS = 4  # words are polled 16 bytes at a time
REDUCE_WORDS = tl.constexpr(16)  # what each CTA sends in a grid reduce
BUFFER_ALIGNMENT_WORDS = 64  # no two buffers share a cache line
SWIZZLE_COLUMNS = 64  # the TMA lays keys out for the tensor cores in runs of 128 bytes
_MAX_HEAD_SPLITS = 16
_MAX_STREAMED_SPLITS = 31  # one more split takes the newest positions, which makes a power of two
_FOLDS = 1, 2, 4
_TILES_PER_WAIT = 2  # the polls for each further tile width of inputs cost about as much as this many tiles
_NARROWEST_FOLDED = 256  # 16 bytes for each thread of a warp


@dataclass(frozen=True, kw_only=True)
class Tiled(Matrix):
    """A matrix with its tile shape, and the number of CTAs that share it."""

    tile_rows: int
    tile_width: int
    ctas: int
    index: int = 0  # in `Dimensions.matrices`, and so in the launch's tuples of weights

    @property
    def output_blocks(self) -> int:
        """The number of row blocks in each of the matrix's `parts`."""
        return ceil_div(self.outputs, self.tile_rows)

    @property
    def cost(self) -> int:
        """The busiest CTA's time, in tiles: those that it multiplies, plus its waits for their inputs."""
        blocks = ceil_div(self.output_blocks, self.ctas) * self.parts
        return (blocks + _TILES_PER_WAIT) * ceil_div(self.width, self.tile_width)


@dataclass(frozen=True)
class PlannedPhase:
    """A phase of the layer as device code needs it: with its matrix tiled, and its buffers as workspace offsets."""

    name: str
    op: Op
    module: int  # 0 for the mixer, 1 for the FFN
    reads: int
    writes: int
    matrix: Tiled | None


@dataclass(frozen=True)
class Plan:
    """How one lane's work is divided among its CTAs, for one config."""

    sharding: ShardingPlan
    ctas: int  # in each lane
    tile_rows: int
    tile_width: int
    fold: bool = False  # a matrix may have taller, narrower tiles of the same size, if that costs less
    has_ring: bool = False  # whether keys and values can be streamed as tiles

    @property
    def dims(self) -> Dimensions:
        return self.sharding.lane

    @property
    def grid_size(self) -> int:
        return self.ctas * self.sharding.local_lanes

    @cached_property
    def matrices(self) -> tuple[Tiled, ...]:
        """Every matrix of `Dimensions.matrices`, tiled.

        Those that add to the residual share a tile shape, so that the same CTA owns a row of the residual throughout.
        """
        adding = [phase.matrix for phase in self.dims.layer.phases if phase.matrix and phase.op == "add"]
        return tuple(
            self._tiled(matrix, self._cheapest_fold(adding if matrix in adding else [matrix]))
            for matrix in self.dims.matrices
        )

    @cached_property
    def phases(self) -> tuple[PlannedPhase, ...]:
        at, tiled = vars(self.buffers), {matrix.name: matrix for matrix in self.matrices}
        return tuple(
            PlannedPhase(
                phase.name,
                phase.op,
                module,
                reads=at[phase.reads.name],
                writes=at[phase.writes.name],
                matrix=tiled[phase.matrix.name] if phase.matrix else None,
            )
            for module, phases in enumerate(self.dims.layer.modules)
            for phase in phases
        )

    @property
    def attention(self) -> PlannedPhase:
        return next(phase for phase in self.phases if phase.op == "attend")

    @property
    def residual(self) -> Tiled:
        """A matrix that adds to the residual. Its tiling says which CTA owns each row of the residual."""
        return next(phase.matrix for phase in self.phases if phase.matrix and phase.op == "add")

    @property
    def head(self) -> Tiled:
        return self.matrices[-1]

    @property
    def is_folded(self) -> bool:
        return any(matrix.tile_rows != self.tile_rows for matrix in self.matrices)

    @property
    def busy_ctas(self) -> int:
        """The number of CTAs that get a tile of some matrix. Those with a higher index get none."""
        return min(self.ctas, max(matrix.output_blocks for matrix in self.matrices))

    @property
    def padded_hidden(self) -> int:
        """A width that holds the whole residual, and gives every thread words to poll."""
        return max(power_of_two_above(self.dims.hidden), self.tile_width)

    @property
    def head_splits(self) -> int:
        """The most CTAs that may share one query head's context (split-KV) with plain loads."""
        return max(1, min(self.ctas // self.dims.heads, _MAX_HEAD_SPLITS))

    @property
    def key_width(self) -> int:
        """The width of a tile of keys or values. Such a tile has as many elements as a tile of weights."""
        return max(self.padded_head_dim, SWIZZLE_COLUMNS)

    @property
    def tile_keys(self) -> int:
        return self.tile_rows * self.tile_width // self.key_width

    @property
    def streamed_splits(self) -> int:
        """The number of CTAs that share one KV head's streamed tiles, or 0 if the KV cache can't be streamed.

        Only CTAs that have weights take part, because only weights stop a producer from running arbitrarily far ahead.
        """
        dims = self.dims
        fits = self.has_ring and dims.group <= MMA_ROWS.value <= self.tile_keys and dims.heads <= self.ctas
        return min(self.busy_ctas // dims.kv_heads, _MAX_STREAMED_SPLITS) if fits else 0

    @property
    def most_splits(self) -> int:
        return max(self.head_splits, 1 + self.streamed_splits)

    @property
    def padded_lanes(self) -> int:
        return power_of_two_above(self.sharding.lanes)

    @property
    def padded_splits(self) -> int:
        return power_of_two_above(self.most_splits)

    @property
    def padded_head_dim(self) -> int:
        return power_of_two_above(self.dims.head_dim)

    @property
    def partial_words(self) -> int:
        """The size of a split's result: its weighted values, then four words for its top score and total weight."""
        return self.dims.head_dim + GROUP_WORDS

    @cached_property
    def buffers(self) -> SimpleNamespace:
        """The offset of each buffer in a lane's part of the workspace, in 32-bit words. `end` is the part's size."""
        sizes = {
            "abort": 1,  # set by any wait that times out; all lanes of a launch use the first lane's
            "counter": 1,  # the grid barrier of the `counter` protocol
        }
        for phase in self.dims.layer.phases:
            sizes[phase.reads.name] = phase.reads.width
            if phase.op == "attend":  # the split-KV results, before they are merged
                sizes["partials"] = self.dims.heads * self.most_splits * self.partial_words
        sizes |= {
            "candidates": 2 * self.ctas * GROUP_WORDS,  # for the grid argmax
            "residual": self.dims.hidden,  # in full fp32; each word is private to the CTA that owns its row
            "reductions": 2 * self.ctas * REDUCE_WORDS.value,  # for the grid reduce
        }
        offsets = accumulate((round_up(size, BUFFER_ALIGNMENT_WORDS) for size in sizes.values()), initial=0)
        return SimpleNamespace(**dict(zip([*sizes, "end"], offsets, strict=True)))

    def _cheapest_fold(self, matrices: list[Matrix]) -> int:
        folds = [fold for fold in _FOLDS if fold == 1 or (self.fold and self.tile_width // fold >= _NARROWEST_FOLDED)]
        return min(folds, key=lambda fold: sum(self._tiled(matrix, fold).cost for matrix in matrices))

    def _tiled(self, matrix: Matrix, fold: int) -> Tiled:
        rows, width, index = self.tile_rows * fold, self.tile_width // fold, self.dims.matrices.index(matrix)
        return Tiled(**asdict(matrix), tile_rows=rows, tile_width=width, ctas=self.ctas, index=index)


@triton.jit
def row_block_count(matrix: tl.constexpr, cta: tl.tensor) -> tl.tensor:
    """Count a CTA's row blocks of a matrix."""
    return (matrix.output_blocks + matrix.ctas - 1 - cta) // matrix.ctas * matrix.parts


@triton.jit
def row_block_output(matrix: tl.constexpr, cta: tl.tensor, block: tl.tensor) -> tl.tensor:
    """Return the first output of a CTA's row block. The gate and up rows of the same outputs are adjacent blocks."""
    return (block // matrix.parts * matrix.ctas + cta) * matrix.tile_rows


@triton.jit
def row_block_start(matrix: tl.constexpr, cta: tl.tensor, block: tl.tensor) -> tl.tensor:
    """Return the first row of a CTA's row block, within its lane's matrix of one layer."""
    return block % matrix.parts * matrix.outputs + row_block_output(matrix, cta, block)
