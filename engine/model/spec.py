"""`ModelSpec`, the one description of a model that every backend runs from."""

import json
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal, Self

from kogtune.kernels.dimensions import Dimensions

DType = Literal["bfloat16", "float16", "float32"]
DTYPE_BYTES: dict[DType, int] = {"bfloat16": 2, "float16": 2, "float32": 4}
DTYPE_NAMES: dict[str, DType] = {
    **{name: name for name in DTYPE_BYTES},
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
}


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


@dataclass(frozen=True)
class ModelSpec:
    """A model's architecture and dtype, without its weights."""

    dims: Dimensions
    rope: Rope
    norm_eps: float
    tied: bool  # the LM head shares the embedding table
    context: int  # the longest sequence that the model allows, in tokens
    dtype: DType

    @property
    def key(self) -> str:
        """Return the string that this model's tunings are stored under. Models with equal keys share tunings.

        Stores and exports hold this text, so changing an entry's name, order or value orphans their tunings and pins.
        Add a new entry only for the models that use the new feature, as with `delay`.
        """
        dims = self.dims
        entries: dict[str, object] = {
            "layers": dims.layers,
            "hidden": dims.hidden,
            "ffn": dims.ffn,
            "heads": dims.heads,
            "kv_heads": dims.kv_heads,
            "head_dim": dims.head_dim,
            "vocab": dims.vocab,
            "windows": [(window, len(list(run))) for window, run in groupby(dims.windows)],  # run-length encoded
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
        return json.dumps(entries)

    def with_layers(self, count: int) -> Self:
        """Return the spec cut to `count` layers, picked at even steps to keep the mix of sliding and full attention."""
        windows = tuple(self.dims.windows[index * self.dims.layers // count] for index in range(count))
        return replace(self, dims=replace(self.dims, layers=count, windows=windows))

    @property
    def parameters(self) -> int:
        return self.dims.streamed_parameters + (not self.tied) * self.dims.vocab * self.dims.hidden

    @property
    def weight_bytes(self) -> int:
        embedding = (not self.tied) * self.dims.vocab * self.dims.hidden
        return self.dims.streamed_bytes(DTYPE_BYTES[self.dtype]) + embedding * DTYPE_BYTES[self.dtype]
