"""The `portable` backend: the plain-Triton monokernel, on any GPU or in the interpreter."""

from dataclasses import replace

from kogtune.engine.backends.base import Placement
from kogtune.engine.backends.interpreting import MAX_PROGRAMS, InterpreterLauncher
from kogtune.engine.backends.launching import GpuLauncher, Launcher
from kogtune.engine.backends.monokernel import KERNEL_DTYPES, MonokernelBackend
from kogtune.kernels.portable.build import PortableBuild
from kogtune.kernels.portable.config import Card, PortableConfig, default_config
from kogtune.kernels.portable.vendor import INTERPRETER, Machine
from kogtune.probes.identity import Device

# The interpreter pays for each operation more than for each element, so it is given room for large tiles.
_INTERPRETED_CARD = Card(sm_count=MAX_PROGRAMS, registers=1 << 16, shared_bytes=1 << 16, warp_size=32)
_INTERPRETED_TILE_ROWS = 32
_INTERPRETED_PROGRAMS = range(3, 9)


def machine_of(device: Device) -> Machine:
    return Machine(device.hardware.architecture if device.is_gpu else INTERPRETER)


def card_of(device: Device) -> Card:
    if device.unit is None:
        return _INTERPRETED_CARD
    return Card(device.hardware.units, device.unit.registers, device.unit.shared_bytes, machine_of(device).warp_size)


class PortableBackend(MonokernelBackend[PortableConfig]):
    name = "portable"
    config_type = PortableConfig

    @staticmethod
    def wrong_device(device: Device) -> str | None:
        if machine_of(device).is_supported:
            return None
        return f"it needs NVIDIA sm_80 or later, or AMD gfx942 or gfx950, and {device.name} is {device.hardware.architecture}"

    @staticmethod
    def default_config(placement: Placement) -> PortableConfig:
        device = placement.device
        config = default_config(placement.spec.dims, card_of(device))
        if device.is_gpu:
            return config
        programs = min(max(device.hardware.units, _INTERPRETED_PROGRAMS[0]), _INTERPRETED_PROGRAMS[-1])
        width = min(config.tile_width, 1024)
        return replace(config, programs=programs, tile_rows=_INTERPRETED_TILE_ROWS, tile_width=width, tiles_ahead=1)

    @staticmethod
    def problem(config: PortableConfig, placement: Placement) -> str | None:
        return config.problem(card_of(placement.device))

    @staticmethod
    def build(config: PortableConfig, placement: Placement) -> PortableBuild:
        spec = placement.spec
        return PortableBuild(spec.dims, KERNEL_DTYPES[spec.dtype], config, machine_of(placement.device))

    @staticmethod
    def launcher(device: Device) -> Launcher:
        return GpuLauncher(device.address) if device.is_gpu else InterpreterLauncher()
