"""Compiles the portable kernel, or runs it in the interpreter."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from triton.compiler import CompiledKernel

from kogtune.kernels.common.arguments import signature
from kogtune.kernels.common.build import Build
from kogtune.kernels.compiler import compile_for, editing_ptx
from kogtune.kernels.interpreter import run_cta
from kogtune.kernels.plan import Plan
from kogtune.kernels.portable.config import PortableConfig
from kogtune.kernels.portable.decode import decode
from kogtune.kernels.portable.exchange import MOST_SPIN_WORDS
from kogtune.kernels.portable.plan import PortablePlan


@dataclass(frozen=True)
class PortableBuild(Build):
    config: PortableConfig

    @cached_property
    def plan(self) -> Plan:
        config = self.config
        return PortablePlan(
            self.sharding,
            config.programs,
            config.tile_rows,
            config.tile_width,
            batch_rows=self.batch_rows,
            key_tile_values=config.key_tile_values(self.machine.warp_size),
            tiles_ahead=config.tiles_ahead,
            double_buffer=config.double_buffer,
            widest_chunk=MOST_SPIN_WORDS * self.threads,
        )

    @property
    def threads(self) -> int:
        return self.config.warps * self.machine.warp_size

    @property
    def segment(self) -> int:
        """The number of weights that a warp reads in one load."""
        return min(8 * self.machine.warp_size, self.config.tile_width)

    def compile(self) -> CompiledKernel:
        with editing_ptx() if self.machine.is_nvidia else nullcontext():
            return compile_for(self.machine.target, decode, self._signature, self.config.warps, **self.compile_options)

    def interpret(self, arguments: tuple[Any, ...], cta: int) -> None:
        """Run one CTA to its end. It needs a process of its own, and the other CTAs must be running too."""
        run_cta(decode, self._signature, (*arguments, self), cta, self.plan.grid_size)

    @property
    def _signature(self) -> dict[str, Any]:
        return signature(self.dtype, self.sharding, self.batch_rows) | {"build": self}


def interpreter_entry() -> Callable[[PortableBuild, tuple[Any, ...], int], None]:
    """Return the function that each CTA's process runs. Importing this module doesn't import torch."""
    return PortableBuild.interpret
