"""The `hopper` backend: the Gluon monokernel."""

from dataclasses import replace

from kogtune.engine.backends.monokernel import KERNEL_DTYPES, MonokernelBackend
from kogtune.engine.parallel.placement import Placement
from kogtune.kernels.common.parameters import lane_problem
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
        folding = replace(default_config(placement.sharding.lane, placement.lane_units), fold=True)
        return replace(folding, fold=HopperBuild(placement.sharding, "bf16", folding).plan.is_folded)

    @staticmethod
    def problem(config: HopperConfig, placement: Placement) -> str | None:
        return config.problem(placement.lane_units) or lane_problem(config, placement.sharding)

    @staticmethod
    def build(config: HopperConfig, placement: Placement) -> HopperBuild:
        return HopperBuild(placement.sharding, KERNEL_DTYPES[placement.spec.dtype], config)
