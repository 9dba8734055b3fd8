"""The interface that every quantisation scheme implements, and the pieces that the schemes share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from kogtune.engine.errors import KogtuneError
from kogtune.engine.loader.tensors import FLOAT_TYPES, StoredTensor, StoredTensors
from kogtune.engine.model.quantized import Quantized
from kogtune.engine.model.settings import MAX_COUNT, Config, count
from kogtune.kernels.dimensions import ceil_div
from kogtune.kernels.formats import GROUP_SIZES, ScaleDType, WeightFormat

SCALE_TYPES: dict[str, ScaleDType] = {"BF16": "bf16", "F16": "fp16", "F32": "fp32"}


@dataclass(frozen=True)
class StoredMatrix:
    """A quantised linear module whose tensors have the right shapes. Their values are checked as they are read."""

    format: WeightFormat  # as stored, so a whole row may have a zero point
    groups: Tensor  # each column's group
    read: Callable[[slice, torch.device], Quantized]  # returns some whole rows, on that device


@dataclass(frozen=True)
class Module:
    """One of a checkpoint's linear modules, such as `model.layers.0.mlp.up_proj`."""

    tensors: StoredTensors
    name: str
    rows: int
    columns: int

    def get(self, suffix: str) -> StoredTensor | None:
        return self.tensors.get(f"{self.name}.{suffix}")

    def expect(self, suffix: str, dtypes: Collection[str], *shapes: Sequence[int]) -> StoredTensor:
        return self.tensors.expect(f"{self.name}.{suffix}", dtypes, *shapes)

    def has_any(self, *suffixes: str) -> bool:
        return any(map(self.get, suffixes))

    @property
    def has_quantized_weight(self) -> bool:
        return (weight := self.get("weight")) is not None and weight.dtype not in FLOAT_TYPES

    def group_count(self, size: int) -> int:
        return ceil_div(self.columns, size or self.columns)

    def adjacent_groups(self, size: int) -> Tensor:
        """Return each column's group, for groups of `size` adjacent columns. A size of 0 is the whole row."""
        return _adjacent_groups(self.columns, size)


@cache  # thousands of experts share each result
def _adjacent_groups(columns: int, size: int) -> Tensor:
    return torch.arange(columns) // (size or columns)


class Scheme(ABC):
    """A `quant_method`. Creating one from its `quantization_config` refuses any setting that kogtune can't run."""

    fused_format: ClassVar[WeightFormat | None] = None  # that of its fused experts, if it has any

    @abstractmethod
    def __init__(self, settings: Config) -> None: ...

    @abstractmethod
    def open(self, module: Module) -> StoredMatrix | None:
        """Return a module's matrix, or None if its tensors show that it was left unquantised."""

    def open_fused(self, module: Module, experts: int) -> StoredMatrix | None:
        """Like `open`, for a module that has this many experts' matrices. It is read in runs of whole experts."""
        return None


def unsupported(what: str, supported: str) -> KogtuneError:
    return KogtuneError(f"quantisation with {what:.200} isn't supported; kogtune reads {supported}")


def require(settings: Config, key: str, *supported: Any) -> None:
    """Raise if a setting is given and isn't one of these values. Case is ignored."""
    if (value := settings.get(key)) is not None and str(value).lower() not in map(str, supported):
        raise unsupported(f"{key} {value!r:.80}", " or ".join(map(repr, supported)))


def require_unset(settings: Config, *keys: str) -> None:
    if key := next(filter(settings.get, keys), None):
        raise unsupported(key, "checkpoints without it")


def group_size(settings: Config, key: str = "group_size") -> int:
    """Return the number of columns that share a scale, or 0 for a whole row, which configs write as -1."""
    if (size := count(settings, key, 128, least=-MAX_COUNT)) not in (*GROUP_SIZES, -1):
        raise unsupported(f"{key} {size}", f"groups of {', '.join(map(str, GROUP_SIZES))} or a whole row")
    return max(size, 0)


def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise KogtuneError(f"quantization_config has the invalid pattern {pattern!r:.80} ({error})") from None


def finite(scales: Tensor, stored: StoredTensor) -> Tensor:
    """Return scales that were read from `stored`, or raise if any is infinite or NaN."""
    if not scales.isfinite().all():
        raise damaged(stored, "a scale that isn't finite")
    return scales


def damaged(stored: StoredTensor, fault: str) -> KogtuneError:
    return KogtuneError(f"{stored.name} has {fault}; download or quantise the checkpoint again")
