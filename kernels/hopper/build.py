"""Compiles the Hopper kernel, and makes the TMA descriptors for its launch."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from triton.compiler import CompiledKernel

from kogtune.kernels.common.arguments import Cache, Model, signature
from kogtune.kernels.common.build import Build
from kogtune.kernels.compiler import compile_with_tma
from kogtune.kernels.hardware import MMA_ROWS
from kogtune.kernels.hopper import streamed_kv, streamed_state
from kogtune.kernels.hopper.config import HopperConfig
from kogtune.kernels.hopper.decode import decode
from kogtune.kernels.hopper.plan import HopperPlan
from kogtune.kernels.hopper.ring import RingShape
from kogtune.kernels.hopper.sources import Source
from kogtune.kernels.plan import Plan
from kogtune.kernels.vendor import HOPPER, Machine


@dataclass(frozen=True)
class HopperBuild(Build):
    config: HopperConfig
    machine: Machine = HOPPER

    @cached_property
    def plan(self) -> Plan:
        config = self.config
        rows = config.warps if self.batch_rows == 1 else MMA_ROWS
        width = config.warps * config.tile_width // rows
        tiles = rows, width, config.fold
        return HopperPlan(self.sharding, config.programs, *tiles, True, self.batch_rows, preload=config.preload)

    @property
    def ring(self) -> RingShape:
        config = self.config
        return RingShape(
            stages=config.ring_kib // config.tile_kib,
            copies_per_tile=config.tile_kib // config.copy_kib,
            copy_bytes=config.copy_kib * 1024,
            in_flight=config.in_flight_kib // config.copy_kib,
            catch_up=config.catch_up_kib // config.copy_kib,
            scale_bytes=config.scale_bytes(self.plan.dims),
        )

    @property
    def sources(self) -> list[Source]:
        """The source of each matrix's weights, and then those of the group scales."""
        matrices = self.plan.matrices
        weights = [Source.of_weights(matrix, self.dtype, self.ring.copies_per_tile) for matrix in matrices]
        return weights + [Source.of_scales(matrix) for matrix in matrices if matrix.has_group_scales]

    def compile(self) -> CompiledKernel:
        matrices = tuple(source.type for source in self.sources)
        cached = streamed_kv.descriptor_type_for(self.plan, self.ring, self.dtype)
        states = streamed_state.descriptor_type_for(self.ring) if self.plan.streams_state else cached
        types = {"matrices": matrices, "keys": cached, "values": cached, "states": states, "build": self}
        types |= signature(self.dtype, self.sharding, self.batch_rows)
        target, config = self.machine.target, self.config
        return compile_with_tma(target, decode, types, config.warps, config.evict_first, **self.compile_options)

    def bind(self, model: Model, cache: Cache) -> tuple[Any, ...]:
        scales = (model.scales[matrix.index] for matrix in self.plan.matrices if matrix.has_group_scales)
        stacks = zip(self.sources, (*model.weights, *scales), strict=True)
        sources = (source.describe(stack, stack.numel()) for source, stack in stacks)
        keys, values = (streamed_kv.describe(self.plan, self.ring, entries) for entries in (cache.k, cache.v))
        states = streamed_state.describe(self.ring, cache.states.matrices) if self.plan.streams_state else keys
        return *sources, keys, values, states, model, cache
