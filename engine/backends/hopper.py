"""The `hopper` backend: the Gluon monokernel."""

from kogtune.engine.backends.base import Placement
from kogtune.engine.backends.monokernel import KERNEL_DTYPES, MonokernelBackend
from kogtune.kernels.hopper.build import HopperBuild
from kogtune.kernels.hopper.config import HopperConfig, default_config
from kogtune.probes.identity import Device


class HopperBackend(MonokernelBackend[HopperConfig]):
    name = "hopper"
    config_type = HopperConfig

    @staticmethod
    def wrong_device(device: Device) -> str | None:
        return None if device.is_hopper else f"it needs an H100 or H200, and the device is {device.name}"

    @staticmethod
    def default_config(placement: Placement) -> HopperConfig:
        return default_config(placement.spec.dims, placement.device.hardware.units)

    @staticmethod
    def problem(config: HopperConfig, placement: Placement) -> str | None:
        return config.problem(placement.device.hardware.units)

    @staticmethod
    def build(config: HopperConfig, placement: Placement) -> HopperBuild:
        return HopperBuild(placement.spec.dims, KERNEL_DTYPES[placement.spec.dtype], config)
