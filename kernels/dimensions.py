"""Defines the part of a model's description that decides a kernel's code and speed."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any, Literal, NamedTuple

from kogtune.kernels.activation import SWIGLU, Activation
from kogtune.kernels.attention import Attention, GlobalHeads
from kogtune.kernels.formats import ROUNDED_FORMATS, Packed
from kogtune.kernels.layer import LayerSpec, Matrix, describe_layer
from kogtune.kernels.states import DeltaNet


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
class Experts:
    """A mixture of experts. A router sends each token to the `top_k` FFNs that it scores highest."""

    count: int
    top_k: int
    ffn: int  # the width of each
    layers: tuple[int, ...]  # ascending; the other layers have a dense FFN
    renormalised: bool = True  # the weights are a softmax over the chosen experts' scores, and not over all
    shared_ffn: int = 0  # the width of an expert that every token also uses
    # The router, the shared expert and the routed ones each have a norm before them, and the last two one after.
    own_norms: bool = False
    biased: bool = False  # the router and the routed experts have biases
    scaled: bool = False  # each expert's weight is multiplied by a factor of its own

    @property
    def has_shared_gate(self) -> bool:
        """Whether the shared expert's output is multiplied by a sigmoid gate, which it has in place of a norm."""
        return self.shared_ffn > 0 and not self.own_norms

    @property
    def scores(self) -> int:
        """The number of the router's outputs: one for each expert, and then the shared expert's gate."""
        return self.count + self.has_shared_gate

    def expected_distinct(self, tokens: int) -> float:
        """Return how many experts some tokens choose between them, if each chooses evenly and by itself."""
        return self.count * (1 - (1 - self.top_k / self.count) ** tokens)


@dataclass(frozen=True)
class Multipliers:
    """Constant factors that a model applies to its activations."""

    embedding: float = 1.0
    attention: float | None = None  # of the scores, in place of 1 / sqrt(head_dim)
    residual: float = 1.0  # of each module's output
    logits: float = 1.0
    router: float = 1.0  # of the experts' scores


class Vectors(NamedTuple):
    """The small fp32 weights that only some models have. Each field holds a shape, a tensor or a pointer, or None."""

    sinks: Any  # [attention layers, heads]
    branch_norms: Any  # [layers, branches, hidden]
    layer_scales: Any  # [layers, 1]
    expert_scales: Any  # [layers, experts]


@dataclass(frozen=True)
class Dimensions:
    """The sizes and options of a whole model, or of one lane's share of it."""

    layers: int  # including the MTP head's
    hidden: int
    ffn: int  # 0 if every layer has experts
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
    experts: Experts | None = None
    multipliers: Multipliers = Multipliers()
    deltanet: DeltaNet | None = None
    unrotated: int = 0  # RoPE leaves out this many of a head's last dimensions
    attention_gate: bool = False  # each query head is followed by a gate, whose sigmoid multiplies the head's output
    norm_offset: float = 0.0  # is added to every RMSNorm's weight but DeltaNet's own
    mtp: bool = False  # whether the last layer is not the model's, but that of a head which drafts for it
    activation: Activation = SWIGLU
    global_heads: GlobalHeads | None = None
    sinks: bool = False  # each query head has one more score, which counts only in the softmax's denominator
    value_norm: bool = False  # with `qk_norm`, the values pass through an RMSNorm too, which has no weight
    branch_norms: bool = False  # each module's output passes through an RMSNorm before it is added to the residual
    layer_scales: bool = False  # the residual is multiplied by a weight at the end of each layer
    logit_cap: float | None = None  # the logits are `cap * tanh(logits / cap)`

    @property
    def model_layers(self) -> int:
        return self.layers - self.mtp

    @property
    def model_sparse_layers(self) -> list[int]:
        return [layer for layer in self.experts.layers if layer < self.model_layers] if self.experts else []

    @property
    def attention_layers(self) -> tuple[int, ...]:
        return tuple(layer for layer in range(self.layers) if not (self.deltanet and layer in self.deltanet.layers))

    @property
    def attention_windows(self) -> tuple[int, ...]:
        """The window of each layer that has attention. The KV cache counts only those layers."""
        return tuple(self.windows[layer] for layer in self.attention_layers)

    @cached_property
    def attentions(self) -> tuple[Attention, ...]:
        """The shapes of attention that the layers have: the usual one, and then that of any `global_heads`."""
        usual = Attention(
            prefix="",
            layers=tuple(it for it in self.attention_layers if self.windows[it] or not self.global_heads),
            heads=self.heads,
            kv_heads=self.kv_heads,
            head_dim=self.head_dim,
            rotary_dim=self.head_dim - self.unrotated,
            first_angle=0,
            plane_width=self.head_dim,
            scale=float(self.multipliers.attention or self.head_dim**-0.5),
            gated=self.attention_gate,
            values_from_keys=False,
        )
        if (own := self.global_heads) is None:
            return (usual,)
        unwindowed = replace(
            usual,
            **vars(own),
            prefix="global_",
            layers=tuple(it for it in self.attention_layers if not self.windows[it]),
            rotary_dim=own.head_dim,
            first_angle=usual.rotary_dim // 2 if usual.layers else 0,
            scale=float(self.multipliers.attention or own.head_dim**-0.5),
        )
        return tuple(it for it in (usual, unwindowed) if it.layers)

    def attention_of(self, layer: int) -> Attention:
        return next(it for it in self.attentions if layer in it.layers)

    @property
    def angles(self) -> int:
        """The width of the RoPE tables."""
        return sum(it.rotary_dim // 2 for it in self.attentions)

    @property
    def planes(self) -> int:
        """The number of the KV pool's planes that each layer has room for."""
        return max(it.kv_heads * it.head_planes for it in self.attentions)

    @property
    def widest_head(self) -> int:
        return max(it.head_dim for it in self.attentions)

    @property
    def layer_norms(self) -> int:
        """The number of `norms` in each layer."""
        return sum(len(module.norms) for module in self.layer.modules_of(0))

    @property
    def layer_branches(self) -> int:
        return len({phase.writes.branch for phase in self.layer.phases} - {None})

    @property
    def vector_shapes(self) -> Vectors:
        return Vectors(
            sinks=(len(self.attention_layers), self.heads) if self.sinks else None,
            branch_norms=(self.layers, self.layer_branches, self.hidden) if self.branch_norms else None,
            layer_scales=(self.layers, 1) if self.layer_scales else None,
            expert_scales=(self.layers, self.experts.count) if self.experts and self.experts.scaled else None,
        )

    @cached_property
    def layer(self) -> LayerSpec:
        return describe_layer(self)

    @property
    def head(self) -> Matrix:
        prescaled = self.delay is not None and self.delay.head == "mean of norms"
        options: dict[str, Any] = {"prescaled": prescaled, "multiplier": self.multipliers.logits}
        [head] = self._stacks(Matrix(self.vocab, self.hidden, normed=True, name="head", **options), (0,))
        return head

    @property
    def mtp_matrices(self) -> tuple[Matrix, ...]:
        """The MTP head's matrices outside its layer: its input projection, and a quantised copy of the LM head.

        The projection's half for the embedding counts as its layer 0, and that for the hidden state as layer 1.
        """
        if not self.mtp:
            return ()
        held = ROUNDED_FORMATS["int4" if any(it.format.kind == "int4" for it in self.packed) else "fp8"]
        return (
            Matrix(self.hidden, self.hidden, normed=True, name="mtp_input", layers=(0, 1)),
            Matrix(self.vocab, self.hidden, normed=True, name="mtp_head", format=held),
        )

    @property
    def merges_lanes(self) -> bool:
        """Whether the lanes' residuals differ and the head reads all of them."""
        return self.delay is not None and self.delay.head != "own lane"

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        """A layer's matrices in the order of their use, then any `mtp_matrices`, and then the LM head.

        A matrix whose format differs between layers appears once for each format, beginning with its first layer's.
        """
        in_layers = ((it.matrix, module.layers) for module in self.layer.modules for it in module.phases if it.matrix)
        stacks = (stack for matrix, layers in in_layers for stack in self._stacks(matrix, layers))
        return *stacks, *self.mtp_matrices, self.head

    @property
    def norms(self) -> list[tuple[str, int]]:
        """The matrix and the layer of each RMSNorm of the residual. That after the last layer follows the layers'."""
        layer = self.layer
        in_layers = [(name, at) for at in range(self.layers) for it in layer.modules_of(at) for name in it.norms]
        rest = ("mtp_head", 0), ("head", 0), ("mtp_input", 0), ("mtp_input", 1)
        return [*in_layers, *(rest if self.mtp else rest[1:2])]

    @property
    def windowed(self) -> bool:
        return any(self.windows)

    @property
    def streamed_parameters(self) -> int:
        """The number of weights that each token reads: all except the embedding table and other tokens' experts."""
        return self.parameters(self.experts.top_k if self.experts else 0)

    def parameters(self, experts: int) -> int:
        """Count the weights outside the embedding table, with this many of each sparse layer's experts."""
        # The columns that pad a lane's share are no weights, so the formats are left out.
        matrices = replace(self, packed=()).streamed_matrices
        total = sum(len(it.layers) * it.parameters * (experts if it.routed else 1) for it in matrices)
        return total + self._norm_parameters + self._fp32_parameters

    def streamed_bytes(self, value_bytes: int, experts: float | None = None) -> int:
        """Count the bytes of a step's weights, with their scales. An unquantised value takes `value_bytes`.

        The step reads `experts` of each sparse layer's experts, which by default are those of one token.
        """
        experts = experts or (self.experts.top_k if self.experts else 0)
        matrices = self.streamed_matrices
        total = sum(len(it.layers) * it.bytes(value_bytes) * (experts if it.routed else 1) for it in matrices)
        return round(total) + self._norm_parameters * value_bytes + 4 * self._fp32_parameters

    def cached_values(self, context: int, only: Attention | None = None) -> int:
        """Count the K and V elements that one token reads at a context, in all layers or in those of one shape."""
        each_layer = ((self.windows[layer], it) for it in ([only] if only else self.attentions) for layer in it.layers)
        return 2 * sum(min(window or context, context) * it.kv_heads * it.head_dim for window, it in each_layer)

    def state_bytes(self, value_bytes: int) -> int:
        """Count the bytes of DeltaNet's state that one token reads."""
        return self.deltanet.read_bytes(value_bytes) if self.deltanet else 0

    @property
    def streamed_matrices(self) -> list[Matrix]:
        """The matrices of a step that makes no draft."""
        return [matrix for matrix in self.matrices if matrix.name != "mtp_head"]

    @property
    def _norm_parameters(self) -> int:
        """The norm weights that no matrix counts: those of the heads, and those that a layer's experts share."""
        heads = 2 * sum(len(it.layers) * it.head_dim for it in self.attentions) * self.qk_norm
        return heads + (len(self.experts.layers) * self.hidden if self.experts and self.experts.own_norms else 0)

    @property
    def _fp32_parameters(self) -> int:
        return sum(map(prod, filter(None, self.vector_shapes))) + (self.deltanet.parameters if self.deltanet else 0)

    def _stacks(self, matrix: Matrix, layers: tuple[int, ...]) -> list[Matrix]:
        stacks = [
            replace(matrix, width=matrix.width + it.format.spare_columns, layers=it.layers, format=it.format)
            for it in self.packed
            if it.matrix == matrix.name
        ]
        if rest := tuple(layer for layer in layers if all(layer not in it.layers for it in stacks)):
            stacks.append(replace(matrix, layers=rest))
        return sorted(stacks, key=lambda stack: stack.layers)
