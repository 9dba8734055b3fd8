"""The one description of a model that drives every backend."""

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
    """Llama 3 slows only the frequencies that turn fewer than `high` times in the trained context."""

    low: float
    high: float
    trained_context: int


@dataclass(frozen=True)
class YarnBand:
    """YaRN slows the frequencies that turn fewer than `low` times in the trained context, and none past `high`."""

    low: float
    high: float
    trained_context: int
    truncate: bool  # the blend between the two starts and ends on a whole dimension


@dataclass(frozen=True)
class Rope:
    theta: float
    slowdown: float = 1.0
    band: Llama3Band | YarnBand | None = None
    amplitude: float = 1.0  # scales queries and keys as they are rotated: YaRN's attention factor


@dataclass(frozen=True)
class ModelSpec:
    dims: Dimensions
    rope: Rope
    norm_eps: float
    tied: bool  # the head is the embedding table
    context: int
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
        """Taken at even steps, which keeps the mix of windows."""
        windows = tuple(self.dims.windows[index * self.dims.layers // count] for index in range(count))
        return replace(self, dims=replace(self.dims, layers=count, windows=windows))

    @property
    def parameters(self) -> int:
        return self.dims.streamed_parameters + (not self.tied) * self.dims.vocab * self.dims.hidden

    @property
    def weight_bytes(self) -> int:
        return self.parameters * DTYPE_BYTES[self.dtype]
