"""Which program works on what, and where the words that programs exchange are kept.

A tile is `tile_rows` rows by `tile_width` columns of a matrix. Bands of `tile_rows` rows are dealt to
programs in turn, because memory is fastest when neighbouring programs read neighbouring addresses. The
bands that a program is dealt are its *slots*.
"""

from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import triton
import triton.language as tl

from kogtune.kernels.dimensions import Dimensions, ceil_div, power_of_two_above, round_up

BATCH = tl.constexpr(32)  # slots whose results a program holds at once
MAX_SPLITS = 16
GROUP_WORDS = 4  # words are polled 16 bytes at a time
_BUFFER_ALIGNMENT_WORDS = 64  # no two buffers share a cache line


class Buffers(NamedTuple):
    """Offsets into the workspace, in 32-bit words."""

    abort: int  # set once by any wait that times out
    counter: int
    layer_input: int
    qkv: int
    partials: int  # attention's splits, before they are merged
    attended: int
    ffn_input: int
    activations: int
    votes: int
    residual: int  # at full precision; each word is private to the program that owns its row
    end: int


@dataclass(frozen=True)
class Plan:
    dims: Dimensions
    programs: int
    tile_rows: int
    tile_width: int

    @property
    def busy_programs(self) -> int:
        """Programs from this index on are dealt no tile of any matrix."""
        most_bands = max(ceil_div(matrix.outputs, self.tile_rows) for matrix in self.dims.matrices)
        return min(self.programs, most_bands)

    @property
    def max_splits(self) -> int:
        """How many programs may share the context of one attention head."""
        return max(1, min(self.programs // self.dims.heads, MAX_SPLITS))

    @property
    def padded_splits(self) -> int:
        return power_of_two_above(self.max_splits)

    @property
    def padded_head_dim(self) -> int:
        return power_of_two_above(self.dims.head_dim)

    @property
    def partial_words(self) -> int:
        """A split's weighted values, then one group for its top score and total weight."""
        return self.dims.head_dim + GROUP_WORDS

    @property
    def buffers(self) -> Buffers:
        dims = self.dims
        sizes = Buffers(
            abort=1,
            counter=1,
            layer_input=dims.hidden,
            qkv=dims.qkv.outputs,
            partials=dims.heads * self.max_splits * self.partial_words,
            attended=dims.out.width,
            ffn_input=dims.hidden,
            activations=dims.ffn,
            votes=2 * self.programs * GROUP_WORDS,
            residual=dims.hidden,
            end=0,
        )
        padded = (round_up(size, _BUFFER_ALIGNMENT_WORDS) for size in sizes[:-1])
        return Buffers(*accumulate(padded, initial=0))


@triton.jit
def slot_count(plan: tl.constexpr, matrix: tl.constexpr, program: tl.tensor) -> tl.tensor:
    bands: tl.constexpr = (matrix.outputs + plan.tile_rows - 1) // plan.tile_rows
    return (bands + plan.programs - 1 - program) // plan.programs * matrix.parts


@triton.jit
def slot_output(plan: tl.constexpr, matrix: tl.constexpr, program: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """The first output of a slot. Gate and up rows for the same outputs take neighbouring slots."""
    return (slot // matrix.parts * plan.programs + program) * plan.tile_rows


@triton.jit
def slot_row(plan: tl.constexpr, matrix: tl.constexpr, program: tl.tensor, slot: tl.tensor) -> tl.tensor:
    """The first row of a slot within its layer's matrix."""
    return slot % matrix.parts * matrix.outputs + slot_output(plan, matrix, program, slot)
