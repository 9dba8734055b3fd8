"""Defines the host's view of either kernel: how it is compiled, and which models it can run."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from triton.compiler import CompiledKernel

from kogtune.kernels.common.arguments import Cache, Model
from kogtune.kernels.common.sync.peer_buffer import PeerBuffer
from kogtune.kernels.common.sync.routes import RouteShape
from kogtune.kernels.compiler import Constants
from kogtune.kernels.dimensions import Dimensions
from kogtune.kernels.plan import DELTA_WIDTH, Plan
from kogtune.kernels.sampling import MAX_VOCAB
from kogtune.kernels.sharding import MAX_LANES, ShardingPlan
from kogtune.kernels.vendor import Machine

MAX_HEAD_DIM = 256  # a warp holds one key, eight values to a thread
MAX_GLOBAL_HEAD_DIM = 512
MAX_EXPERTS = 512  # a warp holds a row's scores, and a key has room for the expert's id
MAX_TOP_K = 15  # a row has four bits of `Task.choices`
MAX_LAYERS = 250  # a step writes Laneformer's slots once, and their tag must differ from the last step's


@dataclass(frozen=True)
class Build(Constants, ABC):
    """Everything that a kernel's code depends on. The kernel takes it as a compile-time constant."""

    sharding: ShardingPlan
    dtype: str  # "bf16" or "fp16"
    config: Any  # a HopperConfig or a PortableConfig
    machine: Machine
    batch_rows: int = field(default=1, kw_only=True)  # 1 or MAX_BATCH
    traced: bool = field(default=False, kw_only=True)  # whether the kernel times each phase and each wait

    @property
    @abstractmethod
    def plan(self) -> Plan: ...

    @cached_property
    def routes(self) -> RouteShape:
        return RouteShape.holding(self.sharding.local_lanes * self.plan.buffers.end, self.config.copies, self.machine)

    @cached_property
    def peer_buffer(self) -> PeerBuffer:
        return PeerBuffer(self.plan)

    @property
    def compile_options(self) -> dict[str, Any]:
        """Triton's options for this build.

        The launch is cooperative unless ranks share a GPU. Those ranks wait for each other, and the driver need not run
        two cooperative launches at the same time.
        """
        return self.machine.compile_options | {"launch_cooperative_grid": not self.sharding.crowded}

    @abstractmethod
    def compile(self) -> CompiledKernel:
        """Compile the kernel, or load it from Triton's cache. This needs no GPU."""

    def bind(self, model: Model, cache: Cache) -> tuple[Any, ...]:
        """Return the kernel's first arguments, which are the same for every launch.

        The batch, workspace, route table, timeout, peers and this build follow them.
        """
        return model, cache


def unsupported(dims: Dimensions) -> str | None:
    """Return why neither kernel can run this model with any config, or None if both can."""
    for width, most in ((dims.head_dim, MAX_HEAD_DIM), (dims.widest_head, MAX_GLOBAL_HEAD_DIM)):
        if width % 8 or width > most:
            return f"its heads are {width} wide, not a multiple of 8 up to {most}"
    if (net := dims.deltanet) and any(it % 8 or it > DELTA_WIDTH.value for it in (net.key_dim, net.value_dim)):
        sizes = f"{net.key_dim} and {net.value_dim}"
        return f"its DeltaNet keys and values are {sizes} wide, not multiples of 8 up to {DELTA_WIDTH.value}"
    if dims.layers > MAX_LAYERS:
        return f"it has more than {MAX_LAYERS} layers"
    if dims.delay and dims.delay.lanes > MAX_LANES:
        return f"it has more than {MAX_LANES} lanes"
    if dims.experts and (dims.experts.count > MAX_EXPERTS or dims.experts.top_k > MAX_TOP_K):
        return f"it has more than {MAX_EXPERTS} experts in a layer, or more than {MAX_TOP_K} for each token"
    if dims.vocab > MAX_VOCAB:
        return f"its vocabulary is larger than {MAX_VOCAB:,}"
    return None
