"""Describes a transformer layer once, as a sequence of phases. Start at `describe_layer`.

Everything else derives from this description: the weights, the workspace's buffers, the order in which the kernels
stream and multiply the matrices, the torch reference, the bytes read for each token, and the trace's phases.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Literal

from kogtune.kernels.activation import SWIGLU, Activation
from kogtune.kernels.attention import Attention
from kogtune.kernels.formats import PACKED_ALIGNMENT, PANEL_ROWS, WeightFormat

if TYPE_CHECKING:
    from kogtune.kernels.dimensions import Dimensions

ROW_ALIGNMENT = 64  # weight rows are zero-padded to a multiple of this, so that the TMA can copy any width

# project: a matrix product.
# attend:  RoPE, the KV cache update and attention. It has no matrix.
# swiglu:  a matrix product that gives `gate` and `up`, then the matrix's `Activation`.
# add:     a matrix product that is added to the residual, or that makes a branch. The residual's owners compute it.
# route:   a matrix product that scores the experts, then the choice of each token's best.
# weigh:   an expert's matrix product, times the weight that the router gave that expert.
# combine: like `add`, for the sum of each token's experts' outputs. It has no matrix.
# norm:    like `add`, for the sum of one or two branches, each after its own RMSNorm. It has no matrix.
# recur:   DeltaNet's convolution, gates, delta rule and gated norm. It has no matrix.
Op = Literal["project", "attend", "swiglu", "add", "route", "weigh", "combine", "norm", "recur"]
MIXER_BRANCH, FFN_BRANCH, SHARED_BRANCH, EXPERTS_BRANCH = range(4)  # a layer's rows of `Vectors.branch_norms`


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
    multiplier: float = field(default=1.0, kw_only=True)  # of its result, bias included
    shares_norm: bool = field(default=False, kw_only=True)  # with an earlier matrix that has the same input
    activation: Activation = field(default=SWIGLU, kw_only=True)  # of its two parts
    # A routed matrix is one expert's, and a layer has `experts` of them. Every size below is that of one.
    routed: bool = field(default=False, kw_only=True)
    experts: int = field(default=1, kw_only=True)
    # These two are set in `Dimensions.matrices`, which has a stack of layers for each format that a matrix has.
    layers: tuple[int, ...] = field(default=(0,), kw_only=True)
    format: WeightFormat | None = field(default=None, kw_only=True)  # None: row-major, in the model's dtype

    @property
    def rows(self) -> int:
        return self.parts * self.outputs

    @property
    def bits(self) -> int:
        return self.format.bits if self.format else 16

    @property
    def rescales(self) -> bool:
        """Whether its result is divided by its input's RMS."""
        return self.normed and not self.prescaled

    @property
    def has_norm_weight(self) -> bool:
        """Whether a norm weight is stored with it."""
        return self.normed and not self.shares_norm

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
        """The number of weights, including the bias and the norm weight, unless several experts share that."""
        return self.rows * (self.input_width + self.biased) + self.width * (self.has_norm_weight and not self.routed)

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
    per_choice: bool = False  # whether a token has one for each of its experts
    branch: int | None = None  # for an output that has an RMSNorm of its own: which of the layer's it is


@dataclass(frozen=True)
class Phase:
    """The work between two exchanges of activations. Traces print `name`, so it must not change."""

    name: str
    op: Op
    reads: Buffer
    writes: Buffer
    matrix: Matrix | None = None
    beside: Buffer | None = None  # a second branch that it reads
    attention: Attention | None = None


@dataclass(frozen=True)
class Module:
    """Phases that read the residual and add to it, and the layers that have them."""

    phases: tuple[Phase, ...]
    layers: tuple[int, ...]

    @property
    def norms(self) -> list[str]:
        """The names of the matrices that read the residual through a norm of their own."""
        return [phase.matrix.name for phase in self.phases if phase.matrix and phase.matrix.has_norm_weight]


@dataclass(frozen=True)
class LayerSpec:
    """A layer is two modules: one of the mixers, and one of the FFNs."""

    mixers: tuple[Module, ...]  # the first layer's comes first
    ffns: tuple[Module, ...]

    @property
    def modules(self) -> tuple[Module, ...]:
        return *self.mixers, *self.ffns

    def modules_of(self, layer: int) -> tuple[Module, ...]:
        return tuple(module for module in self.modules if layer in module.layers)

    @property
    def phases(self) -> tuple[Phase, ...]:
        """The phases of every module, although a layer runs only those of its own."""
        return tuple(phase for module in self.modules for phase in module.phases)

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        return tuple(phase.matrix for phase in self.phases if phase.matrix)


def describe_layer(dims: "Dimensions") -> LayerSpec:
    """Return the layer that these dimensions have: attention or DeltaNet, then a dense FFN or a mixture of experts."""
    layer_input, ffn_input = Buffer("layer_input", dims.hidden), Buffer("ffn_input", dims.hidden)
    recurrent, sparse = (it.layers if it else () for it in (dims.deltanet, dims.experts))
    dense = tuple(layer for layer in range(dims.layers) if layer not in sparse)
    mixers: list[tuple[tuple[int, ...], Callable[..., tuple[Phase, ...]]]]
    mixers = [*((it.layers, partial(_attention, it)) for it in dims.attentions), (recurrent, _deltanet)]

    def module(layers: tuple[int, ...], phases: tuple[Phase, ...], branch: int) -> Module:
        return Module(_then_normed(phases, branch) if dims.branch_norms else phases, layers)

    return LayerSpec(
        tuple(
            module(layers, describe(dims, layer_input, ffn_input), MIXER_BRANCH)
            for layers, describe in sorted(mixers, key=itemgetter(0))
            if layers
        ),
        tuple(
            module(layers, describe(dims, ffn_input, layer_input), FFN_BRANCH)
            for layers, describe in ((dense, _dense_ffn), (sparse, _sparse_ffn))
            if layers
        ),
    )


def _then_normed(phases: tuple[Phase, ...], number: int) -> tuple[Phase, ...]:
    """Return a module's phases with its output made a branch, which one more phase norms and adds to the residual."""
    *earlier, last = phases
    branch = Buffer(f"{last.name.replace(' ', '_')}_branch", last.writes.width, branch=number)
    return *earlier, replace(last, writes=branch), Phase(f"{last.name} norm", "norm", branch, last.writes)


def _attention(shape: Attention, dims: "Dimensions", reads: Buffer, writes: Buffer) -> tuple[Phase, ...]:
    prefix, title, scale = shape.prefix, shape.prefix.replace("_", " "), dims.multipliers.residual
    qkv, attended = Buffer(f"{prefix}qkv", shape.qkv_width), Buffer(f"{prefix}attended", shape.heads * shape.head_dim)
    return (
        _linear(f"{title}qkv", "project", reads, qkv, f"{prefix}qkv", normed=True, biased=dims.qkv_bias),
        Phase(f"{title}attention", "attend", qkv, attended, attention=shape),
        _linear(f"{title}out", "add", attended, writes, f"{prefix}out", biased=dims.out_bias, multiplier=scale),
    )


def _deltanet(dims: "Dimensions", reads: Buffer, writes: Buffer) -> tuple[Phase, ...]:
    """The gates have a matrix of their own, because checkpoints leave it in 16 bits. `recur` reads both outputs."""
    net = dims.deltanet
    assert net is not None
    qkvz, gates = Buffer("delta_qkvz", net.channels + net.value_width), Buffer("delta_gates", 2 * net.value_heads)
    recalled = Buffer("recalled", net.value_width)
    return (
        _linear("delta qkvz", "project", reads, qkvz, "delta_qkvz", normed=True),
        _linear("delta gates", "project", reads, gates, "delta_gates", normed=True, shares_norm=True),
        Phase("delta rule", "recur", qkvz, recalled),
        _linear("delta out", "add", recalled, writes, "delta_out", multiplier=dims.multipliers.residual),
    )


def _dense_ffn(dims: "Dimensions", reads: Buffer, writes: Buffer) -> tuple[Phase, ...]:
    activations, linear = Buffer("activations", dims.ffn), partial(_linear, biased=dims.ffn_bias)
    return (
        linear("gate and up", "swiglu", reads, activations, "gate_up", normed=True, activation=dims.activation),
        linear("down", "add", activations, writes, "down", multiplier=dims.multipliers.residual),
    )


def _sparse_ffn(dims: "Dimensions", reads: Buffer, writes: Buffer) -> tuple[Phase, ...]:
    """A shared expert needs no routing, so it runs while the router chooses. Any gate is the router's last output."""
    experts, factors = dims.experts, dims.multipliers
    assert experts is not None
    scores, shared = Buffer("scores", experts.scores), Buffer("shared_activations", experts.shared_ffn)
    activations = Buffer("expert_activations", experts.ffn, per_choice=True)
    outputs = Buffer("expert_outputs", dims.hidden, per_choice=True)
    shared_input, expert_input, shared_output = reads, reads, Buffer("shared_output", dims.hidden)
    ending: tuple[Phase, ...] = (Phase("combine", "combine", outputs, writes),)
    if experts.own_norms:  # a batch's inputs are weighed by their writers, so each norm needs its own copy
        shared_input, expert_input = Buffer("shared_input", dims.hidden), Buffer("expert_input", dims.hidden)
        shared_output = replace(shared_output, branch=SHARED_BRANCH)
        combined = Buffer("combined", dims.hidden, branch=EXPERTS_BRANCH)
        ending = replace(ending[0], writes=combined), Phase("merge", "norm", combined, writes, beside=shared_output)
    gate_up = partial(_linear, normed=True, shares_norm=not experts.own_norms, activation=dims.activation)
    down = partial(_linear, multiplier=factors.residual)
    routed = {"routed": True, "experts": experts.count, "biased": experts.biased}
    shared_expert = (
        gate_up("shared gate and up", "swiglu", shared_input, shared, "shared_gate_up"),
        down("shared down", "add" if experts.own_norms else "project", shared, shared_output, "shared_down"),
    )
    return (
        _linear(
            "router", "route", reads, scores, "router", normed=True, biased=experts.biased, multiplier=factors.router
        ),
        *(shared_expert if shared.width else ()),
        gate_up("expert gate and up", "swiglu", expert_input, activations, "expert_gate_up", **routed),
        down("expert down", "weigh", activations, outputs, "expert_down", **routed),
        *ending,
    )


def _linear(name: str, op: Op, reads: Buffer, writes: Buffer, matrix: str, **options: Any) -> Phase:
    """Return a phase whose matrix takes its shape from the two buffers."""
    parts = 2 if op == "swiglu" else 1
    return Phase(name, op, reads, writes, Matrix(writes.width, reads.width, parts, name=matrix, **options))
