"""Plans which CTA works on what, and where the words that CTAs exchange are kept.

A plan covers one lane, and all lanes use the same plan.

A step has `batch_rows` rows, each of which is one token of some sequence. With one, the products are GEMVs in fp32.
With eight, they are GEMMs on the tensor cores, however many of the rows are live.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from types import SimpleNamespace

import triton
import triton.language as tl

from kogtune.kernels.attention_plan import AttentionPlan
from kogtune.kernels.dimensions import Dimensions, ceil_div, power_of_two_above, round_up
from kogtune.kernels.hardware import GROUP_WORDS, PAGE_WORDS
from kogtune.kernels.layer import Buffer, Matrix, Module, Op
from kogtune.kernels.paging import CacheLayout
from kogtune.kernels.sharding import ShardingPlan
from kogtune.kernels.tiled import Tiled

REDUCE_WORDS = tl.constexpr(16)  # what each CTA sends in a grid reduce
MAX_CHUNK_WIDTH = 2 * PAGE_WORDS  # a batch row's chunk of inputs must lie within one page
DELTA_WIDTH = tl.constexpr(128)  # the widest DeltaNet head; narrower ones are padded to it in registers
_FEWEST_SQUARE_WORDS = 128  # so that every thread has some to poll
_FEWEST_SCORE_WORDS = 128  # so that a warp holds one row's
_NARROWEST_STATE_TILE = 1024  # a batch's tiles are never smaller
_FOLDS = 1, 2, 4
_NARROWEST_FOLDED = 256  # 16 bytes for each thread of a warp


@dataclass(frozen=True)
class Branch:
    """The workspace offsets of a branch. See ops/branches.py."""

    published: int
    kept: int  # laid out like the residual
    norm: int  # `Buffer.branch`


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
    attention: AttentionPlan | None
    branches: tuple[Branch, ...]  # those that it reads
    writes_branch: Branch | None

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
            self.tiled(matrix, self._cheapest_fold(adding if matrix in adding else [matrix]))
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
                attention=next((it for it in self.attentions if phase.attention and it.layers == module.layers), None),
                branches=tuple(filter(None, map(self._branch, (phase.beside, phase.reads)))),
                writes_branch=self._branch(phase.writes),
            )
            for module in self.dims.layer.modules
            for phase in module.phases
            for matrix in ([it for it in self.matrices if it.name == phase.matrix.name] if phase.matrix else [None])
        )

    @cached_property
    def attentions(self) -> tuple[AttentionPlan, ...]:
        at, names = vars(self.buffers), {"reads": "qkv", "writes": "attended", "partials": "partials"}
        return tuple(
            replace(it, **{field: at[it.prefix + name] for field, name in names.items()})
            for it in self._unplaced_attentions
        )

    @property
    def attention_layers(self) -> Module:
        """All the layers that have attention, in the form that layer_sets.py takes."""
        return Module((), self.dims.attention_layers)

    @property
    def further_inputs(self) -> tuple[PlannedPhase, ...]:
        """A phase for each norm before an FFN, other than its first. Each reads its own copy of the residual."""
        names = [name for module in self.dims.layer.ffns for name in module.norms[1:]]
        return tuple(next(it for it in self.phases if it.matrix and it.matrix.name == name) for name in names)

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
        shared = 2 if self.dims.experts and self.dims.experts.has_shared_gate else 0
        return max(power_of_two_above(self._top_k + shared), 2)  # with one, some threads might have nothing to poll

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
    def streams_state(self) -> bool:
        """Whether DeltaNet's matrices come through the ring. A tile must have four of their rows for each warp."""
        is_wide = self.batch_rows > 1 or self.tile_width >= _NARROWEST_STATE_TILE
        return self.has_ring and self.dims.deltanet is not None and is_wide

    @property
    def padded_lanes(self) -> int:
        return power_of_two_above(self.sharding.lanes)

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
        for branch in (phase.writes for phase in dims.layer.phases if phase.writes.branch is not None):
            sizes |= {branch.name: rows * residual_words, f"{branch.name}_kept": rows * dims.hidden}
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
        }
        sizes |= {f"{it.prefix}partials": it.all_partial_words for it in self._unplaced_attentions}
        offsets = accumulate((round_up(size, PAGE_WORDS) for size in sizes.values()), initial=0)
        return SimpleNamespace(**dict(zip([*sizes, "end"], offsets, strict=True)))

    def tiled(self, matrix: Matrix, fold: int) -> Tiled:
        """Cut a matrix into tiles that are `fold` times as tall and narrow as the plan's."""
        rows, width, index = self.tile_rows * fold, self.tile_width // fold, self.dims.matrices.index(matrix)
        bits = matrix.bits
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

    @property
    def _top_k(self) -> int:
        return self.dims.experts.top_k if self.dims.experts else 1

    @property
    def _unplaced_attentions(self) -> list[AttentionPlan]:
        values = self.key_tile_values or self.tile_rows * self.tile_width
        return [
            AttentionPlan(
                **vars(it), ctas=self.ctas, batch_rows=self.batch_rows, has_ring=self.has_ring, tile_values=values
            )
            for it in self.dims.attentions
        ]

    def _branch(self, buffer: Buffer | None) -> Branch | None:
        if buffer is None or buffer.branch is None:
            return None
        at = vars(self.buffers)
        return Branch(at[buffer.name], at[f"{buffer.name}_kept"], buffer.branch)

    def _cheapest_fold(self, matrices: list[Matrix]) -> int:
        folds = [fold for fold in _FOLDS if fold == 1 or (self.fold and self.tile_width // fold >= _NARROWEST_FOLDED)]
        return min(folds, key=lambda fold: sum(self.tiled(matrix, fold).cost for matrix in matrices))

    def _first_norm(self, matrix: Matrix) -> int:
        if module := self._module_of(matrix):
            own = module.norms.index(matrix.name) if matrix.has_norm_weight else 0
            return (module not in self.dims.layer.mixers) + own
        return self.dims.norms.index((matrix.name, 0))

    def _first_cta(self, matrix: Matrix, tile_rows: int) -> int:
        """Deal a matrix on from where the one before it ended, if both read the residual and so can run together."""
        module = self._module_of(matrix)
        first = module.phases[0].matrix if module and matrix.normed and not matrix.routed else None
        return ceil_div(first.outputs, tile_rows) % self.ctas if first and first.name != matrix.name else 0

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

    A batch packs two values in each. A row starts on a page, so that a thread's polls need few routes.
    """
    return triton.cdiv(width, min(batch_rows, 2) * PAGE_WORDS) * PAGE_WORDS


@triton.constexpr_function
def padded_inputs(width: int, batch_rows: int) -> int:
    """Return how many inputs a matrix's readers load. They take four words at a time, so zeros must fill the last."""
    return width + -width % (GROUP_WORDS * min(batch_rows, 2))
