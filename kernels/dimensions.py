"""Defines the part of a model's description that decides a kernel's code and speed."""

from dataclasses import dataclass, replace
from typing import Literal

from kogtune.kernels.formats import Packed
from kogtune.kernels.layer import LayerSpec, Matrix, describe_layer


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def power_of_two_above(count: int) -> int:
    """Return the smallest power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


@dataclass(frozen=True)
class Delay:
    """Laneformer's settings. Each lane has its own residual, and adds the other lanes' outputs `layers` layers late."""

    lanes: int
    layers: int
    attention: bool  # whether attention sends its output to the other lanes; `ffn` is the same for the FFN
    ffn: bool
    early: bool  # whether the first `layers` layers, which have nothing to receive yet, use a blocking all-reduce
    head: Literal["mean of norms", "norm of sum", "own lane"]  # what the head reads


@dataclass(frozen=True)
class Dimensions:
    """The sizes and options of a whole model, or of one lane's share of it."""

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
    packed: tuple[Packed, ...] = ()  # the quantised matrices; the rest are in the model's dtype

    @property
    def group(self) -> int:
        """The number of query heads that share a KV head."""
        return self.heads // self.kv_heads

    @property
    def layer(self) -> LayerSpec:
        return describe_layer(self)

    @property
    def head(self) -> Matrix:
        prescaled = self.delay is not None and self.delay.head == "mean of norms"
        [head] = self._stacks(Matrix(self.vocab, self.hidden, normed=True, prescaled=prescaled, name="head"), 1)
        return head

    @property
    def merges_lanes(self) -> bool:
        """Whether the lanes' residuals differ and the head reads all of them."""
        return self.delay is not None and self.delay.head != "own lane"

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        """A layer's matrices in the order of their use, followed by the LM head.

        A matrix whose format differs between layers appears once for each format, beginning with that of layer 0.
        """
        return *(stack for matrix in self.layer.matrices for stack in self._stacks(matrix, self.layers)), self.head

    @property
    def norms(self) -> list[tuple[str, int]]:
        """The matrix and the layer of each RMSNorm of the residual, in the order of their use."""
        names = [matrix.name for matrix in self.layer.matrices if matrix.normed]
        return [(name, layer) for layer in range(self.layers) for name in names] + [("head", 0)]

    @property
    def windowed(self) -> bool:
        return any(self.windows)

    @property
    def streamed_parameters(self) -> int:
        """The number of weights that each token reads: all except the embedding table."""
        per_layer = sum(matrix.parameters for matrix in self.layer.matrices) + 2 * self.head_dim * self.qk_norm
        return self.layers * per_layer + self.head.parameters

    def streamed_bytes(self, value_bytes: int) -> int:
        """Count the bytes of `streamed_parameters`, with their scales. An unquantised value takes `value_bytes`."""
        matrices = sum(len(matrix.layers) * matrix.bytes(value_bytes) for matrix in self.matrices)
        return matrices + self.layers * 2 * self.head_dim * self.qk_norm * value_bytes

    def cached_values(self, context: int) -> int:
        """Count the K and V elements that one token reads at a context of `context` positions."""
        positions = sum(min(window or context, context) for window in self.windows)
        return 2 * positions * self.kv_heads * self.head_dim

    def _stacks(self, matrix: Matrix, layers: int) -> list[Matrix]:
        stacks = [
            replace(matrix, width=matrix.width + it.format.spare_columns, layers=it.layers, format=it.format)
            for it in self.packed
            if it.matrix == matrix.name
        ]
        if rest := tuple(layer for layer in range(layers) if all(layer not in it.layers for it in stacks)):
            stacks.append(replace(matrix, layers=rest))
        return sorted(stacks, key=lambda stack: stack.layers)
