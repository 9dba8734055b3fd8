"""Plans which CTA works on what, and where the words that CTAs exchange are kept.

A plan covers one lane, and all lanes use the same plan.

A step has `batch_rows` rows, each of which is one token of some sequence. With one, the products are GEMVs in fp32.
With eight, they are GEMMs on the tensor cores, however many of the rows are live.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from types import SimpleNamespace

import triton
import triton.language as tl

from kogtune.kernels.dimensions import Dimensions, ceil_div, power_of_two_above, round_up
from kogtune.kernels.hardware import MMA_COLUMNS, MMA_ROWS, PAGE_WORDS
from kogtune.kernels.layer import Matrix, Module, Op
from kogtune.kernels.paging import CacheLayout
from kogtune.kernels.sharding import ShardingPlan
from kogtune.kernels.tiled import Tiled

GROUP_WORDS = 4  # words are polled 16 bytes at a time
REDUCE_WORDS = tl.constexpr(16)  # what each CTA sends in a grid reduce
BUFFER_ALIGNMENT_WORDS = 64  # no two buffers share a cache line
SWIZZLE_COLUMNS = 64  # the TMA lays keys out for the tensor cores in runs of 128 bytes
MAX_CHUNK_WIDTH = 2 * PAGE_WORDS  # a batch row's chunk of inputs must lie within one page
MAX_QUERY_SETS = tl.constexpr(4)
DELTA_WIDTH = tl.constexpr(128)  # the widest DeltaNet head; narrower ones are padded to it in registers
_MAX_QUERY_VALUES = 4096  # in all the sets together; with more, a warp's queries and sums wouldn't fit in registers
_MAX_HEAD_SPLITS = 16
_MAX_GROUP_SPLITS = 31  # a batch's total must fit a byte
_FEWEST_SQUARE_WORDS = 128  # so that every thread has some to poll
_FEWEST_SCORE_WORDS = 128  # so that a warp holds one row's
_NARROWEST_STATE_TILE = 1024  # a batch's tiles are never smaller
_FOLDS = 1, 2, 4
_NARROWEST_FOLDED = 256  # 16 bytes for each thread of a warp


@dataclass(frozen=True)
class PlannedPhase:
    """A phase of the layer as device code needs it: with its matrix tiled, and its buffers as workspace offsets."""

    name: str
    op: Op
    module: Module
    module_number: int  # in a layer: 0 for the mixer, 1 for the FFN
    reads: int
    writes: int
    matrix: Tiled | None
    feeds_matrix: bool  # whether a matrix multiplies what it writes; otherwise it writes whole words

    @property
    def layers(self) -> tuple[int, ...]:
        return (self.matrix or self.module).layers

    @property
    def reads_residual(self) -> bool:
        return self.matrix is not None and self.matrix.normed


@dataclass(frozen=True)
class Plan:
    """How one lane's work is divided among its CTAs, for one config."""

    sharding: ShardingPlan
    ctas: int  # in each lane
    tile_rows: int
    tile_width: int
    fold: bool = False  # a matrix may have taller, narrower tiles of the same size, if that costs less
    has_ring: bool = False  # whether keys and values can be streamed as tiles
    batch_rows: int = 1
    key_tile_values: int | None = None  # the size of a tile of keys or values, if not that of a tile of weights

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
        names = [phase.matrix.name for phase in self.dims.layer.phases if phase.matrix and phase.op == "add"]
        adding = [matrix for matrix in self.dims.matrices if matrix.name in names]
        return tuple(
            self._tiled(matrix, self._cheapest_fold(adding if matrix in adding else [matrix]))
            for matrix in self.dims.matrices
        )

    @cached_property
    def phases(self) -> tuple[PlannedPhase, ...]:
        """The layer's phases. One whose matrix has several formats appears once for each, and a layer runs only one."""
        at, mixers = vars(self.buffers), self.dims.layer.mixers
        multiplied = [phase.reads for phase in self.dims.layer.phases if phase.matrix]
        return tuple(
            PlannedPhase(
                phase.name,
                phase.op,
                module,
                module_number=int(module not in mixers),
                reads=at[phase.reads.name],
                writes=at[phase.writes.name],
                matrix=matrix,
                feeds_matrix=phase.writes in multiplied,
            )
            for module in self.dims.layer.modules
            for phase in module.phases
            for matrix in ([it for it in self.matrices if it.name == phase.matrix.name] if phase.matrix else [None])
        )

    @property
    def unrouted_phases(self) -> int:
        """The number of `phases` before the experts are chosen.

        A shared expert's down matrix comes after the choice, to fill the wait for the chosen experts' first tiles.
        """
        later = (at for at, it in enumerate(self.phases) if it.matrix and it.matrix.name == "shared_down")
        return next(later, self.first_routed_phase)

    @property
    def first_routed_phase(self) -> int:
        routed = (at for at, phase in enumerate(self.phases) if phase.matrix and phase.matrix.routed)
        return next(routed, len(self.phases))

    @property
    def teams(self) -> int:
        """The number of teams. One batch row gives each an expert."""
        return min(self._top_k, self.ctas)

    @property
    def team_size(self) -> int:
        return self.ctas // self.teams

    @property
    def expert_blocks(self) -> int:
        """The most row blocks that any of an expert's matrices has to deal out."""
        return max(matrix.output_blocks for matrix in self.matrices if matrix.routed)

    @property
    def padded_experts(self) -> int:
        return max(power_of_two_above(self.dims.experts.count), _FEWEST_SCORE_WORDS) if self.dims.experts else 1

    @property
    def combined_words(self) -> int:
        """The words that `combine` reads for an output: each expert's, and a shared expert's with its gate."""
        shared = 2 if self.dims.experts and self.dims.experts.shared_ffn else 0
        return max(power_of_two_above(self._top_k + shared), 2)  # with one, some threads might have nothing to poll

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
    def head_reads(self) -> int:
        return int(self.buffers.merged if self.dims.merges_lanes else self.buffers.head_input)

    @property
    def mtp_input(self) -> Tiled:
        return self.matrices[-3]

    @property
    def mtp_head(self) -> Tiled:
        return self.matrices[-2]

    @property
    def is_folded(self) -> bool:
        return any(matrix.tile_rows != self.tile_rows for matrix in self.matrices)

    @cached_property
    def cache_layout(self) -> CacheLayout:
        return CacheLayout(self.dims.attention_windows)

    @property
    def padded_hidden(self) -> int:
        """A width that holds the whole residual, and gives every thread words to poll."""
        return max(power_of_two_above(self.dims.hidden), self.tile_width)

    @property
    def head_splits(self) -> int:
        """The most CTAs that may share one query head's context (split-KV), in attention by head."""
        return max(1, min(self.ctas // self.dims.heads, _MAX_HEAD_SPLITS))

    @property
    def key_width(self) -> int:
        """The width of a tile of keys or values."""
        return max(self.padded_head_dim, SWIZZLE_COLUMNS)

    @property
    def tile_keys(self) -> int:
        if self.key_tile_values:
            return max(self.key_tile_values // self.key_width, MMA_ROWS)
        return self.tile_rows * self.tile_width // self.key_width

    @property
    def attends_by_group(self) -> bool:
        """Whether the kernel has attention by group. A batch always uses it, and one row only to stream long KV."""
        return (self.batch_rows > 1 or self.has_ring) and self.tile_keys >= MMA_ROWS

    @property
    def streams_state(self) -> bool:
        """Whether DeltaNet's matrices come through the ring. A tile must have four of their rows for each warp."""
        is_wide = self.batch_rows > 1 or self.tile_width >= _NARROWEST_STATE_TILE
        return self.has_ring and self.dims.deltanet is not None and is_wide

    @property
    def group_splits(self) -> int:
        """The most CTAs that may share one KV head's context, in attention by group. It is at least `head_splits`."""
        return max(1, min(self.ctas // self.dims.kv_heads, _MAX_GROUP_SPLITS))

    @property
    def most_splits(self) -> int:
        return self.group_splits if self.attends_by_group else self.head_splits

    @property
    def padded_group(self) -> int:
        return max(power_of_two_above(self.dims.group), MMA_COLUMNS)

    @property
    def row_queries(self) -> int:
        """The columns that each row takes when several attend to the same tiles."""
        return power_of_two_above(self.dims.group)

    @property
    def query_sets(self) -> int:
        """How many sets of `padded_group` queries may share a tile. Tiles in registers leave room for only one."""
        room = _MAX_QUERY_VALUES // (self.padded_group * self.key_width) if self.has_ring else 1
        return max(1, min(self.batch_rows * self.row_queries // self.padded_group, room, int(MAX_QUERY_SETS)))

    @property
    def shared_rows(self) -> int:
        """The most rows of one sequence that share a read of its keys and values."""
        rows = min(self.query_sets * self.padded_group // self.row_queries, self.batch_rows)
        return rows if self.group_splits >= self.sharing_splits else 1

    @property
    def sharing_splits(self) -> int:
        """The fewest splits at which rows share. Below it, their own shares take a CTA at most two turns."""
        return max(2 * self.ctas // (self.batch_rows * self.dims.kv_heads) + 1, 2)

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

    @property
    def square_words(self) -> int:
        """The room that a batch row has for its residual's sums of squares: a word for each row block."""
        blocks = ceil_div(self.dims.hidden, self.tile_rows)
        return max(power_of_two_above(blocks), _FEWEST_SQUARE_WORDS) if self.batch_rows > 1 else 0

    @cached_property
    def buffers(self) -> SimpleNamespace:
        """The offset of each buffer in a lane's part of the workspace, in 32-bit words. `end` is the part's size."""
        dims, rows = self.dims, self.batch_rows
        sizes = {
            "abort": 1,  # set by any wait that times out; all lanes of a launch use the first lane's
            "counter": 1,  # the grid barrier of the `counter` protocol
        }
        residual_words = input_words(dims.hidden, rows) + self.square_words
        for phase in dims.layer.phases:
            words = input_words(phase.reads.width, rows) if phase.matrix else row_words(phase.reads.width)
            words = residual_words if phase.matrix and phase.matrix.normed else words
            sizes[phase.reads.name] = rows * words * (self._top_k if phase.reads.per_choice else 1)
        for phase in dims.layer.phases:  # those that are read beside a phase's main input
            sizes.setdefault(phase.writes.name, rows * row_words(phase.writes.width))
        for index, matrix in enumerate(dims.matrices):
            if matrix.is_reordered:
                copies = self._top_k if matrix.routed else 1
                sizes[f"reordered_{index}"] = rows * copies * input_words(matrix.width, rows)
        if dims.mtp:
            sizes |= dict.fromkeys(("mtp_embedding", "mtp_hidden"), rows * residual_words)
            sizes["mtp_kept"] = rows * dims.hidden  # like `residual`: each row's hidden state for the next pass
        sizes |= {
            "head_input": rows * residual_words,  # the residual after the last layer
            "merged": rows * residual_words * dims.merges_lanes,
            "candidates": 2 * self.ctas * rows * GROUP_WORDS,  # for the grid argmax
            "residual": rows * dims.hidden,  # in full fp32; each word is private to the CTA that owns it
            "reductions": 2 * self.ctas * int(REDUCE_WORDS),  # for the grid reduce
            "partials": rows * dims.heads * self.most_splits * self.partial_words,  # split-KV results, to be merged
        }
        alignment = BUFFER_ALIGNMENT_WORDS if rows == 1 else PAGE_WORDS
        offsets = accumulate((round_up(size, alignment) for size in sizes.values()), initial=0)
        return SimpleNamespace(**dict(zip([*sizes, "end"], offsets, strict=True)))

    @property
    def _top_k(self) -> int:
        return self.dims.experts.top_k if self.dims.experts else 1

    def _cheapest_fold(self, matrices: list[Matrix]) -> int:
        folds = [fold for fold in _FOLDS if fold == 1 or (self.fold and self.tile_width // fold >= _NARROWEST_FOLDED)]
        return min(folds, key=lambda fold: sum(self._tiled(matrix, fold).cost for matrix in matrices))

    def _tiled(self, matrix: Matrix, fold: int) -> Tiled:
        rows, width, index = self.tile_rows * fold, self.tile_width // fold, self.dims.matrices.index(matrix)
        bits = matrix.format.bits if matrix.format else 16
        if self.has_ring:  # every tile fills a stage
            width = width * 16 // bits
        # A ring has its tiles ready, so it would drain at the pace of the polls if each tile took one.
        is_paired = self.has_ring and self.batch_rows > 1 and bits > 4 and width < min(matrix.width, MAX_CHUNK_WIDTH)
        return Tiled(
            **vars(matrix),
            tile_rows=rows,
            tile_width=width,
            ctas=self.team_size if matrix.routed else self.ctas,
            index=index,
            batch_rows=self.batch_rows,
            chunk_tiles=2 if is_paired else 1,
            streamed=self.has_ring,
            first_norm=self._first_norm(matrix),
            first_cta=self._first_cta(matrix, rows),
            reordered_at=vars(self.buffers).get(f"reordered_{index}"),
        )

    def _first_norm(self, matrix: Matrix) -> int:
        if module := self._module_of(matrix):
            return int(module not in self.dims.layer.mixers)
        return self.dims.norms.index((matrix.name, 0))

    def _first_cta(self, matrix: Matrix, tile_rows: int) -> int:
        """Deal a matrix on from where the one before it ended, if both have the same input and so can run together."""
        module = self._module_of(matrix)
        before = module.phases[0].matrix if module and matrix.shares_norm and not matrix.routed else None
        return ceil_div(before.outputs, tile_rows) % self.ctas if before else 0

    def _module_of(self, matrix: Matrix) -> Module | None:
        phases = ((module, phase) for module in self.dims.layer.modules for phase in module.phases)
        return next((module for module, it in phases if it.matrix and it.matrix.name == matrix.name), None)


@triton.constexpr_function
def row_words(width: int) -> int:
    """Return the words that one batch row takes in a buffer that has a word for each value, with room for padding."""
    return width + -width % (2 * GROUP_WORDS)


@triton.constexpr_function
def input_words(width: int, batch_rows: int) -> int:
    """Return the words that one batch row's inputs to a matrix take.

    A batch packs two values in each, and starts each row on a page, so that a thread's polls need only one route.
    """
    if batch_rows == 1:
        return width + -width % GROUP_WORDS
    return (width + 2 * PAGE_WORDS - 1) // (2 * PAGE_WORDS) * PAGE_WORDS


@triton.constexpr_function
def padded_inputs(width: int, batch_rows: int) -> int:
    """Return how many inputs a matrix's readers load. They take four words at a time, so zeros must fill the last."""
    return width + -width % (GROUP_WORDS * min(batch_rows, 2))
