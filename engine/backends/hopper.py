"""The `hopper` backend: the Gluon monokernel."""

from dataclasses import replace

from kogtune.engine.backends.monokernel import KERNEL_DTYPES, MonokernelBackend
from kogtune.engine.parallel.placement import Placement
from kogtune.kernels.attention_plan import SWIZZLE_COLUMNS
from kogtune.kernels.common.parameters import lane_problem
from kogtune.kernels.hardware import MMA_ROWS
from kogtune.kernels.hopper.build import HopperBuild
from kogtune.kernels.hopper.config import HOPPER_SHARED_KIB, HopperConfig, default_config
from kogtune.kernels.paging import MAX_BATCH
from kogtune.kernels.plan import Plan
from kogtune.kernels.vendor import Machine
from kogtune.probes.identity import Device

_BLACKWELL = "sm_100", "sm_120"  # the ring compiles for these, but has never run on them


def _shared_kib(placement: Placement) -> int:
    return unit.shared_bytes // 1024 if (unit := placement.device.unit) else HOPPER_SHARED_KIB


def _plan(config: HopperConfig, placement: Placement) -> Plan:
    return HopperBuild(placement.sharding, "bf16", config, batch_rows=HopperBackend.batch_rows(placement)).plan


class HopperBackend(MonokernelBackend[HopperConfig]):
    name = "hopper"
    config_type = HopperConfig

    @staticmethod
    def wrong_device(device: Device) -> str | None:
        is_known = device.is_hopper or device.hardware.architecture in _BLACKWELL
        return None if is_known else f"it needs an H100, an H200 or a Blackwell GPU, and the device is {device.name}"

    @classmethod
    def unsupported(cls, placement: Placement) -> str | None:
        dims = placement.spec.dims
        is_awkward = dims.widest_head > dims.head_dim and dims.head_dim % SWIZZLE_COLUMNS
        two_widths = f"its heads have two widths, and {dims.head_dim} is not a multiple of {SWIZZLE_COLUMNS}"
        return super().unsupported(placement) or (two_widths if is_awkward else None)

    @staticmethod
    def batch_rows(placement: Placement) -> int:
        """Only the tensor cores keep up with quantised weights, so those take the batch's build for one request too."""
        return MAX_BATCH if placement.spec.dims.packed else MonokernelBackend.batch_rows(placement)

    @staticmethod
    def default_config(placement: Placement) -> HopperConfig:
        batched = HopperBackend.batch_rows(placement) > 1
        config = default_config(placement.sharding.lane, placement.lane_units, batched, _shared_kib(placement))
        if batched:  # one request leaves most CTAs free to take a split
            return config if placement.max_batch > 1 else replace(config, split_positions=128)
        config = replace(config, fold=_plan(replace(config, fold=True), placement).is_folded)
        *layers, _head = _plan(replace(config, preload=True), placement).matrices
        return replace(config, preload=all(matrix.preloaded for matrix in layers))

    @staticmethod
    def problem(config: HopperConfig, placement: Placement) -> str | None:
        sharding, batched = placement.sharding, HopperBackend.batch_rows(placement) > 1
        problem = config.problem(placement.lane_units, batched)
        problem = problem or config.format_problem(sharding.lane, _shared_kib(placement))
        if problem := problem or lane_problem(config, sharding):
            return problem
        if batched and not all(attention.by_group for attention in _plan(config, placement).attentions):
            return f"a batch or a quantised model needs tiles that hold at least {MMA_ROWS} keys"
        return None

    @staticmethod
    def build(config: HopperConfig, placement: Placement) -> HopperBuild:
        dtype, machine = KERNEL_DTYPES[placement.spec.dtype], Machine(placement.device.hardware.architecture)
        return HopperBuild(placement.sharding, dtype, config, machine, batch_rows=HopperBackend.batch_rows(placement))
