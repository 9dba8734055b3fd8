"""`ModelSpec`, the one description of a model that every backend runs from."""

import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from typing import Literal, Self, TypeVar

from kogtune.kernels.dimensions import Dimensions
from kogtune.kernels.formats import Packed, WeightFormat

DType = Literal["bfloat16", "float16", "float32"]
DTYPE_BYTES: dict[DType, int] = {"bfloat16": 2, "float16": 2, "float32": 4}
DTYPE_NAMES: dict[str, DType] = {
    **{name: name for name in DTYPE_BYTES},
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
}
# Each matrix's format in each of the model's layers, with None where it is unquantised or absent. The head has one.
Formats = Mapping[str, Sequence[WeightFormat | None]]
_Kind = TypeVar("_Kind")


@dataclass(frozen=True)
class Llama3Band:
    """The band of RoPE frequencies in which Llama 3 blends from scaled to unscaled.

    A frequency is measured by its rotations over the trained context. Below `low` it is divided by the whole factor,
    and above `high` it is unchanged.
    """

    low: float
    high: float
    trained_context: int


@dataclass(frozen=True)
class YarnBand:
    """As `Llama3Band`, for YaRN: `low` is `beta_slow`, and `high` is `beta_fast`."""

    low: float
    high: float
    trained_context: int
    truncate: bool  # round the band's edges outwards to whole dimensions


@dataclass(frozen=True)
class Rope:
    """The settings of the rotary position embedding."""

    theta: float
    factor: float = 1.0  # the scaling factor, which divides the frequencies
    band: Llama3Band | YarnBand | None = None  # None scales every frequency (linear scaling)
    attention_factor: float = 1.0  # YaRN multiplies queries and keys by this as it rotates them
    turning_share: float = 1.0  # the share of the frequencies, from the highest down, that aren't set to zero


@dataclass(frozen=True)
class ModelSpec:
    """A model's architecture and dtype, without its weights."""

    dims: Dimensions
    rope: Rope
    norm_eps: float
    tied: bool  # the LM head shares the embedding table
    context: int  # the longest sequence that the model allows, in tokens
    dtype: DType
    global_rope: Rope | None = None  # for the layers that have `Dimensions.global_heads`

    @property
    def key(self) -> str:
        """Return the string that this model's tunings are stored under. Models with equal keys share tunings.

        Stores and exports hold this text, so changing an entry's name, order or value orphans their tunings and pins.
        Add a new entry only for the models that use the new feature, as with `delay`.
        """
        if self.dims.mtp:  # its head is a small part of a step, so it takes the model's tunings
            return self.without_mtp().key
        dims = self.dims
        entries: dict[str, object] = {
            "layers": dims.layers,
            "hidden": dims.hidden,
            "ffn": dims.ffn,
            "heads": dims.heads,
            "kv_heads": dims.kv_heads,
            "head_dim": dims.head_dim,
            "vocab": dims.vocab,
            "windows": _run_lengths(dims.windows),
            "qk_norm": dims.qk_norm,
            "qkv_bias": dims.qkv_bias,
            "out_bias": dims.out_bias,
            "ffn_bias": dims.ffn_bias,
        }
        if delay := dims.delay:
            entries["delay"] = {
                "lanes": delay.lanes,
                "layers": delay.layers,
                "attention": delay.attention,
                "ffn": delay.ffn,
                "early": delay.early,
                "head": delay.head,
            }
        if experts := dims.experts:
            entries["experts"] = {
                "count": experts.count,
                "top_k": experts.top_k,
                "ffn": experts.ffn,
                "layers": _run_lengths(layer in experts.layers for layer in range(dims.layers)),
                "renormalised": experts.renormalised,
            } | ({"shared_ffn": experts.shared_ffn} if experts.shared_ffn else {})
            entries |= {f"expert_{name}": True for name in ("own_norms", "biased") if getattr(experts, name)}
        if net := dims.deltanet:
            entries["deltanet"] = {
                "key_heads": net.key_heads,
                "value_heads": net.value_heads,
                "key_dim": net.key_dim,
                "value_dim": net.value_dim,
                "taps": net.taps,
                "layers": _run_lengths(layer in net.layers for layer in range(dims.layers)),
            }
        entries |= {"unrotated": dims.unrotated} if dims.unrotated else {}
        entries |= {name: True for name in ("attention_gate", "sinks", "branch_norms") if getattr(dims, name)}
        entries |= {"global_heads": asdict(dims.global_heads)} if dims.global_heads else {}
        if dims.packed:
            formats = {name: [held and held.name for held in layers] for name, layers in self.formats.items()}
            entries["formats"] = {name: _run_lengths(layers) for name, layers in formats.items() if any(layers)}
        return json.dumps(entries)

    @property
    def formats(self) -> Formats:
        stacks: dict[str, dict[int, WeightFormat | None]] = {}
        for matrix in self.dims.matrices:
            stacks.setdefault(matrix.name, {}).update(dict.fromkeys(matrix.layers, matrix.format))
        lengths = {name: 1 if name == "head" else self.dims.layers for name in stacks}
        return {name: [stacks[name].get(layer) for layer in range(length)] for name, length in lengths.items()}

    def with_formats(self, formats: Formats) -> Self:
        """Return the spec with these `formats`. A matrix that isn't named is not quantised."""
        present = _layers_of_matrices(self.dims)
        packed = tuple(
            Packed(name, tuple(layer for layer in present[name] if layers[layer] == held), held)
            for name, layers in formats.items()
            for held in dict.fromkeys(layers[layer] for layer in present.get(name, ()))
            if held
        )
        return replace(self, dims=replace(self.dims, packed=packed))

    def with_mtp(self) -> Self:
        """Return the spec with an MTP head, whose layer has attention and the last layer's kind of FFN."""
        dims, experts = self.dims, self.dims.experts
        if experts and dims.layers - 1 in experts.layers:
            experts = replace(experts, layers=(*experts.layers, dims.layers))
        dims = replace(dims, layers=dims.layers + 1, windows=(*dims.windows, 0), experts=experts, mtp=True)
        return replace(self, dims=dims)

    def without_mtp(self) -> Self:
        dims, experts, layers = self.dims, self.dims.experts, self.dims.model_layers
        experts = experts and replace(experts, layers=tuple(dims.model_sparse_layers))
        dims = replace(dims, layers=layers, windows=dims.windows[:layers], experts=experts, mtp=False, packed=())
        return replace(self, dims=dims).with_formats(self.formats) if self.dims.mtp else self

    def with_layers(self, count: int) -> Self:
        """Return the spec cut to `count` layers, picked to keep the mix of modules, windows and formats.

        It has no MTP head.
        """
        if self.dims.mtp:
            return self.without_mtp().with_layers(count)
        windows = tuple(_sample(self.dims.windows, count))
        dims = replace(self.dims, layers=count, windows=windows, packed=())
        if net := dims.deltanet:
            attending = max(min(round(count * len(self.dims.attention_layers) / self.dims.layers), count - 1), 1)
            recurrent = tuple(it for it in range(count) if (it + 1) * attending // count == it * attending // count)
            dims = replace(dims, deltanet=replace(net, layers=recurrent) if recurrent else None)
        if experts := dims.experts:
            is_sparse = _sample([layer in experts.layers for layer in range(self.dims.layers)], count)
            sparse = tuple(layer for layer in range(count) if is_sparse[layer]) or (0,)  # a lone layer has experts
            dims = replace(dims, experts=replace(experts, layers=sparse), ffn=dims.ffn if len(sparse) < count else 0)
        before, held, formats = _layers_of_matrices(self.dims), self.formats, {}
        for name, layers in _layers_of_matrices(dims).items():
            picked = dict(zip(layers, _sample([held[name][it] for it in before[name]], len(layers)), strict=True))
            formats[name] = [picked.get(layer) for layer in range(count)]
        return replace(self, dims=dims).with_formats(formats)

    @property
    def parameters(self) -> int:
        return self.dims.parameters(self._experts) + self._embedding_parameters

    @property
    def weight_bytes(self) -> int:
        value_bytes = DTYPE_BYTES[self.dtype]
        head_copy = sum(matrix.bytes(value_bytes) for matrix in self.dims.mtp_matrices[1:])
        return (
            self.dims.streamed_bytes(value_bytes, self._experts) + self._embedding_parameters * value_bytes + head_copy
        )

    @property
    def _experts(self) -> int:
        return self.dims.experts.count if self.dims.experts else 0

    @property
    def _embedding_parameters(self) -> int:
        return 0 if self.tied else self.dims.vocab * self.dims.hidden


def _layers_of_matrices(dims: Dimensions) -> dict[str, tuple[int, ...]]:
    """Return the layers of each matrix whose format can be chosen. Those of `Dimensions.mtp_matrices` are fixed."""
    dims = replace(dims, packed=())
    return {matrix.name: matrix.layers for matrix in dims.matrices if matrix not in dims.mtp_matrices}


def _run_lengths(values: Iterable[object]) -> list[tuple[object, int]]:
    return [(value, len(list(run))) for value, run in groupby(values)]


def _sample(kinds: Sequence[_Kind], count: int) -> list[_Kind]:
    """Pick `count` kinds in the same proportions. A rare one is kept if it can be, as each has code in the kernel."""
    shares = {kind: times * count / len(kinds) for kind, times in Counter(kinds).items()}
    taken = Counter[_Kind]()
    for _ in range(count):
        taken[max(shares, key=lambda kind: (not taken[kind], shares[kind] - taken[kind]))] += 1
    places = {kind: [at for at, it in enumerate(kinds) if it == kind] for kind in taken}
    picked = (places[kind][nth * len(places[kind]) // times] for kind, times in taken.items() for nth in range(times))
    return [kinds[at] for at in sorted(picked)]
