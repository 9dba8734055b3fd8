"""What the host knows of either kernel: how it is compiled, and which models it can run."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from triton.compiler import CompiledKernel

from kogtune.kernels.common.arguments import Cache, Model
from kogtune.kernels.common.routes import RouteShape
from kogtune.kernels.compiler import Constants
from kogtune.kernels.dimensions import Dimensions
from kogtune.kernels.plan import Plan
from kogtune.kernels.sampling import MAX_VOCAB

MAX_HEAD_DIM = 256  # a warp holds one key, eight values to a thread
MAX_LAYERS = 250  # a program with rows in the head alone waits out a whole step, in which no tag may repeat


@dataclass(frozen=True)
class Build(Constants, ABC):
    """Everything that a kernel's code depends on."""

    dims: Dimensions
    dtype: str  # "bf16" or "fp16"

    @property
    @abstractmethod
    def plan(self) -> Plan: ...

    @property
    @abstractmethod
    def routes(self) -> RouteShape: ...

    @abstractmethod
    def compile(self) -> CompiledKernel:
        """Needs no GPU."""

    def bind(self, model: Model, cache: Cache) -> tuple[Any, ...]:
        """The kernel's first arguments. The request, workspace, route table, timeout and this build follow."""
        return model, cache


def unsupported(dims: Dimensions) -> str | None:
    """Why neither kernel can run a model with any config, or None if both can."""
    if dims.head_dim % 8 or dims.head_dim > MAX_HEAD_DIM:
        return f"its heads are {dims.head_dim} wide, not a multiple of 8 up to {MAX_HEAD_DIM}"
    if dims.layers > MAX_LAYERS:
        return f"it has more than {MAX_LAYERS} layers"
    if dims.vocab > MAX_VOCAB:
        return f"its vocabulary is larger than {MAX_VOCAB:,}"
    return None
