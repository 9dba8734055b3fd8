"""The `portable` backend: the plain-Triton monokernel, on any GPU or in the interpreter."""

import subprocess
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import triton
from triton.backends.nvidia.compiler import get_ptxas, sm_arch_from_capability

from kogtune.engine.backends.interpreter import InterpreterLauncher
from kogtune.engine.backends.launcher import GpuLauncher, Launcher
from kogtune.engine.backends.monokernel import KERNEL_DTYPES, MonokernelBackend
from kogtune.engine.model.spec import ModelSpec
from kogtune.engine.parallel.placement import Placement
from kogtune.kernels.common.parameters import lane_problem
from kogtune.kernels.portable.build import PortableBuild
from kogtune.kernels.portable.config import INTERPRETER_CARD, Card, PortableConfig, default_config, interpreter_config
from kogtune.kernels.releases import WIDE_TILES_SPILL_ON
from kogtune.kernels.vendor import INTERPRETER, Machine
from kogtune.probes.identity import Device


def machine_of(device: Device) -> Machine:
    return Machine(device.hardware.architecture if device.is_gpu else INTERPRETER)


def card_of(placement: Placement) -> Card:
    """Return the share of the device's resources that one lane may use."""
    if (unit := placement.device.unit) is None:
        return INTERPRETER_CARD
    machine = machine_of(placement.device)
    spills = machine.architecture.startswith(WIDE_TILES_SPILL_ON)
    return Card(placement.lane_units, unit.registers, unit.shared_bytes, machine.warp_size, spills_wide_tiles=spills)


@cache
def _ptxas_knows(capability: int) -> bool:
    """Return whether ptxas supports this GPU. It validates its options before `--version`, so nothing is compiled."""
    command = [get_ptxas(capability).path, f"--gpu-name={sm_arch_from_capability(capability)}", "--version"]
    return subprocess.run(command, capture_output=True).returncode == 0


class PortableBackend(MonokernelBackend[PortableConfig]):
    name = "portable"
    config_type = PortableConfig

    @staticmethod
    def wrong_device(device: Device) -> str | None:
        machine, card = machine_of(device), f"{device.name} is {device.hardware.architecture}"
        if not machine.is_supported:
            return f"it needs NVIDIA's sm_80 or later, or AMD's gfx942 or gfx950, and {card}"
        if machine.is_nvidia and not _ptxas_knows(machine.target.arch):
            return f"{card}, which the assembler of Triton {triton.__version__} doesn't know"
        return None

    @staticmethod
    def default_config(placement: Placement) -> PortableConfig:
        sharding, device, batched = placement.sharding, placement.device, placement.has_several_rows
        if device.is_gpu:
            return default_config(sharding.lane, card_of(placement), batched)
        lanes = sharding.local_lanes * len(placement.devices)
        return interpreter_config(sharding.lane, device.hardware.units, lanes, batched)

    @staticmethod
    def problem(config: PortableConfig, placement: Placement) -> str | None:
        return config.problem(card_of(placement), placement.has_several_rows) or lane_problem(
            config, placement.sharding
        )

    @staticmethod
    def build(config: PortableConfig, placement: Placement) -> PortableBuild:
        dtype, machine = KERNEL_DTYPES[placement.spec.dtype], machine_of(placement.device)
        return PortableBuild(
            placement.sharding, dtype, config, machine, batch_rows=PortableBackend.batch_rows(placement)
        )

    @staticmethod
    def copied_bytes(spec: ModelSpec, device: Device) -> int:
        """Count the interpreter's copy of the weights in shared host memory, with the embedding and head untied."""
        return 0 if device.is_gpu else replace(spec, tied=False).weight_bytes

    @staticmethod
    def launcher(devices: Sequence[Device]) -> Launcher:
        return GpuLauncher(devices) if devices[0].is_gpu else InterpreterLauncher(len(devices))
