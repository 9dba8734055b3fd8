"""The `portable` backend: the plain-Triton monokernel, on any GPU or in the interpreter."""

from dataclasses import replace

from kogtune.engine.backends.base import Placement
from kogtune.engine.backends.interpreting import InterpreterLauncher
from kogtune.engine.backends.launching import GpuLauncher, Launcher
from kogtune.engine.backends.monokernel import KERNEL_DTYPES, MonokernelBackend
from kogtune.engine.spec import ModelSpec
from kogtune.kernels.portable.build import PortableBuild
from kogtune.kernels.portable.config import INTERPRETER_CARD, Card, PortableConfig, default_config, interpreter_config
from kogtune.kernels.vendor import INTERPRETER, Machine
from kogtune.probes.identity import Device


def machine_of(device: Device) -> Machine:
    return Machine(device.hardware.architecture if device.is_gpu else INTERPRETER)


def card_of(device: Device) -> Card:
    if device.unit is None:
        return INTERPRETER_CARD
    return Card(device.hardware.units, device.unit.registers, device.unit.shared_bytes, machine_of(device).warp_size)


class PortableBackend(MonokernelBackend[PortableConfig]):
    name = "portable"
    config_type = PortableConfig

    @staticmethod
    def wrong_device(device: Device) -> str | None:
        if machine_of(device).is_supported:
            return None
        architecture = device.hardware.architecture
        return f"it needs NVIDIA's sm_80 or later, or AMD's gfx942 or gfx950, and {device.name} is {architecture}"

    @staticmethod
    def default_config(placement: Placement) -> PortableConfig:
        dims, device = placement.spec.dims, placement.device
        return (
            default_config(dims, card_of(device)) if device.is_gpu else interpreter_config(dims, device.hardware.units)
        )

    @staticmethod
    def problem(config: PortableConfig, placement: Placement) -> str | None:
        return config.problem(card_of(placement.device))

    @staticmethod
    def build(config: PortableConfig, placement: Placement) -> PortableBuild:
        spec = placement.spec
        return PortableBuild(spec.dims, KERNEL_DTYPES[spec.dtype], config, machine_of(placement.device))

    @staticmethod
    def copied_bytes(spec: ModelSpec, device: Device) -> int:
        """The interpreter's programs share a copy, in which the embedding and the head are apart."""
        return 0 if device.is_gpu else replace(spec, tied=False).weight_bytes

    @staticmethod
    def launcher(device: Device) -> Launcher:
        return GpuLauncher(device) if device.is_gpu else InterpreterLauncher()
