"""The part of a model's description that decides a kernel's code and its speed."""

from dataclasses import dataclass
from typing import Literal

# Rows of weights are stored zero-padded to a multiple of this, so that any width can be bulk-copied.
ROW_ALIGNMENT = 64


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def power_of_two_above(count: int) -> int:
    """The least power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


@dataclass(frozen=True)
class Matrix:
    """One weight matrix of a layer, row-major: `parts` blocks of `[outputs, width]`, one above the other."""

    outputs: int
    width: int
    parts: int = 1  # 2 for gate and up, whose rows meet in one output
    normed: bool = False  # its input passes through RMSNorm
    biased: bool = False
    prescaled: bool = False  # of that RMSNorm, only the gain is left to apply

    @property
    def rows(self) -> int:
        return self.parts * self.outputs

    @property
    def padded_width(self) -> int:
        return round_up(self.width, ROW_ALIGNMENT)

    @property
    def parameters(self) -> int:
        return self.rows * (self.width + self.biased) + self.width * self.normed


@dataclass(frozen=True)
class Delay:
    """Laneformer: each lane has a residual of its own, and adds the other lanes' outputs some layers late."""

    lanes: int
    layers: int
    attention: bool  # whether this kind of module sends its output
    ffn: bool
    early: bool  # the first `layers` layers, which have nothing to hear yet, sum at once
    head: Literal["mean of norms", "norm of sum", "own lane"]  # what the head reads


@dataclass(frozen=True)
class Dimensions:
    layers: int
    hidden: int
    ffn: int
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    windows: tuple[int, ...]  # for each layer, how many keys a query sees, its own included; 0 for all
    qk_norm: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    ffn_bias: bool = False
    delay: Delay | None = None

    @property
    def group(self) -> int:
        """The query heads that share a KV head."""
        return self.heads // self.kv_heads

    @property
    def qkv(self) -> Matrix:
        outputs = (self.heads + 2 * self.kv_heads) * self.head_dim
        return Matrix(outputs, self.hidden, normed=True, biased=self.qkv_bias)

    @property
    def out(self) -> Matrix:
        return Matrix(self.hidden, self.heads * self.head_dim, biased=self.out_bias)

    @property
    def gate_up(self) -> Matrix:
        return Matrix(self.ffn, self.hidden, parts=2, normed=True, biased=self.ffn_bias)

    @property
    def down(self) -> Matrix:
        return Matrix(self.hidden, self.ffn, biased=self.ffn_bias)

    @property
    def head(self) -> Matrix:
        prescaled = self.delay is not None and self.delay.head == "mean of norms"
        return Matrix(self.vocab, self.hidden, normed=True, prescaled=prescaled)

    @property
    def merges_lanes(self) -> bool:
        """The lanes' residuals differ, and the head reads them all."""
        return self.delay is not None and self.delay.head != "own lane"

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        """A layer's four in the order of their use, then the head."""
        return self.qkv, self.out, self.gate_up, self.down, self.head

    @property
    def windowed(self) -> bool:
        return any(self.windows)

    @property
    def streamed_parameters(self) -> int:
        """The weights that each token reads: all but the embedding table."""
        *layer, head = (matrix.parameters for matrix in self.matrices)
        return self.layers * (sum(layer) + 2 * self.head_dim * self.qk_norm) + head

    def cached_values(self, context: int) -> int:
        """The K and V entries that a token reads when `context` positions are in play."""
        positions = sum(min(window or context, context) for window in self.windows)
        return 2 * positions * self.kv_heads * self.head_dim
