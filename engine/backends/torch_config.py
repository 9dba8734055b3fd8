"""Defines the `torch` backend's parameters and version. It imports no torch, so `kogtune import` starts quickly."""

import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from kogtune.engine.model.spec import DType
from kogtune.kernels import activation, attention, layer
from kogtune.kernels.version import code_digest

_MODEL_SOURCE = "transformer.py", "rank.py", "attention.py", "deltanet.py", "linear.py", "activation.py"
_PACKED_SOURCE = "packed_ops.py", "packed_torch.py", "tiling.py"
_EXPERT_SOURCE = "experts.py", "routing.py", "routing_ops.py", "grouped_gemm.py"


@dataclass(frozen=True)
class TorchConfig:
    threads: int
    # The model's dtype, or float32, which suits CPUs with slow 16-bit matmuls but doubles the unquantised bytes.
    compute_dtype: DType


@cache
def source_digest() -> str:
    """Return the digest of the code that the `torch` backend decodes with: the reference and the layer it follows."""
    reference = Path(__file__).parents[1] / "reference"
    names = _MODEL_SOURCE + _PACKED_SOURCE + _EXPERT_SOURCE
    described = (Path(str(module.__file__)) for module in (activation, attention, layer))
    return code_digest([*(reference / name for name in names), *described])


def thread_limit() -> int | None:
    """Return OMP_NUM_THREADS, or None if it is unset. If it lists a count for each nesting level, return the first."""
    first = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(first) or None if first.isdecimal() else None
