"""Describes a transformer layer once, as a sequence of phases. Start at `describe_layer`.

Everything else derives from this description: the weights, the workspace's buffers, the order in which the kernels
stream and multiply the matrices, the torch reference, the bytes read for each token, and the trace's phases.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from kogtune.kernels.formats import PACKED_ALIGNMENT, PANEL_ROWS, WeightFormat

if TYPE_CHECKING:
    from kogtune.kernels.dimensions import Dimensions

ROW_ALIGNMENT = 64  # weight rows are zero-padded to a multiple of this, so that the TMA can copy any width

# project: a matrix product.
# attend:  RoPE, the KV cache update and attention. It has no matrix.
# swiglu:  a matrix product that gives `gate` and `up`, then `silu(gate) * up`.
# add:     a matrix product that is added to the residual. It ends a module, and writes the new residual.
Op = Literal["project", "attend", "swiglu", "add"]


@dataclass(frozen=True)
class Matrix:
    """The shape of a weight matrix: `parts` blocks of `[outputs, width]`, one above the other."""

    outputs: int
    width: int
    parts: int = 1  # 2 for gate and up, where a row of each makes one output
    normed: bool = False  # its input passes through RMSNorm
    biased: bool = False
    prescaled: bool = False  # its input is already normalised, so only the norm weight is left to apply
    name: str = field(default="", kw_only=True)
    # These two are set in `Dimensions.matrices`, which has a stack of layers for each format that a matrix has.
    layers: tuple[int, ...] = field(default=(0,), kw_only=True)
    format: WeightFormat | None = field(default=None, kw_only=True)  # None: row-major, in the model's dtype

    @property
    def rows(self) -> int:
        return self.parts * self.outputs

    @property
    def is_reordered(self) -> bool:
        return self.format is not None and self.format.reordered

    @property
    def has_row_scales(self) -> bool:
        return self.format is not None and not self.format.group

    @property
    def has_group_scales(self) -> bool:
        return self.format is not None and self.format.group > 0

    @property
    def input_width(self) -> int:
        return self.width - (self.format.spare_columns if self.format else 0)

    @property
    def padded_width(self) -> int:
        return self.width + -self.width % ROW_ALIGNMENT

    @property
    def packed_width(self) -> int:
        return self.width + -self.width % PACKED_ALIGNMENT

    @property
    def part_rows(self) -> int:
        """The stored rows from one part to the next. A packed part has whole panels."""
        return self.outputs + (-self.outputs % PANEL_ROWS if self.format else 0)

    @property
    def packed_rows(self) -> int:
        return self.parts * self.part_rows

    @property
    def stored_elements(self) -> int:
        """The size of one layer's weights with their padding: in values, or in words if they are packed."""
        if self.format is None:
            return self.rows * self.padded_width
        return self.packed_rows * self.packed_width * self.format.bits // 32

    @property
    def scale_elements(self) -> int:
        held = self.format
        return self.packed_rows * held.groups(self.packed_width) * held.scale_entries if held else 0

    @property
    def parameters(self) -> int:
        """The number of weights, including the bias and the norm weight."""
        return self.rows * (self.input_width + self.biased) + self.width * self.normed

    def bytes(self, value_bytes: int) -> int:
        """Count one layer's bytes, scales included. A value that isn't quantised takes `value_bytes`."""
        if (held := self.format) is None:
            return self.parameters * value_bytes
        vectors = (self.parameters - self.rows * self.input_width) * value_bytes + 4 * self.width * held.reordered
        return 4 * self.stored_elements + held.scale_bytes * self.scale_elements + vectors


@dataclass(frozen=True)
class Buffer:
    """A vector of activations that one phase writes and the next reads."""

    name: str
    width: int


@dataclass(frozen=True)
class Phase:
    """The work between two exchanges of activations. Traces print `name`, so it must not change."""

    name: str
    op: Op
    reads: Buffer
    writes: Buffer
    matrix: Matrix | None = None


@dataclass(frozen=True)
class LayerSpec:
    """A layer is two modules, each of which reads the residual and adds to it."""

    mixer: tuple[Phase, ...]
    ffn: tuple[Phase, ...]

    @property
    def modules(self) -> tuple[tuple[Phase, ...], ...]:
        return self.mixer, self.ffn

    @property
    def phases(self) -> tuple[Phase, ...]:
        return self.mixer + self.ffn

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return tuple(phase.matrix for phase in self.phases if phase.matrix)


def describe_layer(dims: "Dimensions") -> LayerSpec:
    """Return the layer that these dimensions have: attention, then a dense FFN."""
    layer_input = Buffer("layer_input", dims.hidden)
    qkv = Buffer("qkv", (dims.heads + 2 * dims.kv_heads) * dims.head_dim)
    attended = Buffer("attended", dims.heads * dims.head_dim)
    ffn_input = Buffer("ffn_input", dims.hidden)
    activations = Buffer("activations", dims.ffn)
    return LayerSpec(
        mixer=(
            _linear("qkv", "project", layer_input, qkv, matrix="qkv", normed=True, biased=dims.qkv_bias),
            Phase("attention", "attend", qkv, attended),
            _linear("out", "add", attended, ffn_input, matrix="out", biased=dims.out_bias),
        ),
        ffn=(
            _linear(
                "gate and up", "swiglu", ffn_input, activations, matrix="gate_up", normed=True, biased=dims.ffn_bias
            ),
            _linear("down", "add", activations, layer_input, matrix="down", biased=dims.ffn_bias),
        ),
    )


def _linear(name: str, op: Op, reads: Buffer, writes: Buffer, matrix: str, biased: bool, normed: bool = False) -> Phase:
    """Return a phase whose matrix takes its shape from the two buffers."""
    parts = 2 if op == "swiglu" else 1
    return Phase(name, op, reads, writes, Matrix(writes.width, reads.width, parts, normed, biased, name=matrix))
