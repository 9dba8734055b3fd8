"""The host's side of the Hopper kernel."""

from dataclasses import dataclass
from math import gcd
from typing import Any

from triton.compiler import CompiledKernel

from kogtune.kernels.common.arguments import Cache, Model, signature
from kogtune.kernels.common.build import Build
from kogtune.kernels.common.routes import RouteShape
from kogtune.kernels.compiler import compile_for_hopper
from kogtune.kernels.hopper.config import HopperConfig
from kogtune.kernels.hopper.decode import decode
from kogtune.kernels.hopper.ring import RingShape
from kogtune.kernels.plan import Plan
from kogtune.kernels.vendor import HOPPER

_STREAMED = "qkv", "out", "gate_up", "down", "head"


@dataclass(frozen=True)
class HopperBuild(Build):
    config: HopperConfig

    @property
    def plan(self) -> Plan:
        return Plan(self.dims, self.config.programs, self.config.warps, self.config.tile_width)

    @property
    def routes(self) -> RouteShape:
        return RouteShape.holding(self.plan.buffers.end, self.config.copies, HOPPER)

    @property
    def ring(self) -> RingShape:
        config = self.config
        return RingShape(
            stages=config.ring_kib // config.tile_kib,
            tile_rows=config.warps,
            tile_width=config.tile_width,
            copies_per_tile=config.tile_kib // config.copy_kib,
            segment=gcd(256, *(matrix.padded_width for matrix in self.dims.matrices)),
            in_flight=config.in_flight_kib // config.copy_kib,
            catch_up=config.catch_up_kib // config.copy_kib,
        )

    def compile(self) -> CompiledKernel:
        sources = dict.fromkeys(_STREAMED, self.ring.descriptor_type(self.dtype))
        types = sources | signature(self.dtype) | {"build": self}
        return compile_for_hopper(decode, types, self.config.warps, self.config.evict_first)

    def bind(self, model: Model, cache: Cache) -> tuple[Any, ...]:
        matrices = (getattr(model, name) for name in _STREAMED)
        sources = (self.ring.describe(rows, rows.numel() // rows.shape[-1], rows.shape[-1]) for rows in matrices)
        return *sources, model, cache
