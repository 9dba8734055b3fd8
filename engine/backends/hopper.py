"""The `hopper` backend: the Gluon monokernel."""

from dataclasses import replace

from kogtune.engine.backends.monokernel import KERNEL_DTYPES, MonokernelBackend
from kogtune.engine.parallel.placement import Placement
from kogtune.kernels.attention_plan import SWIZZLE_COLUMNS
from kogtune.kernels.common.parameters import lane_problem
from kogtune.kernels.hardware import MMA_ROWS
from kogtune.kernels.hopper.build import HopperBuild
from kogtune.kernels.hopper.config import HopperConfig, default_config
from kogtune.kernels.paging import MAX_BATCH
from kogtune.probes.identity import Device


class HopperBackend(MonokernelBackend[HopperConfig]):
    name = "hopper"
    config_type = HopperConfig

    @staticmethod
    def wrong_device(device: Device) -> str | None:
        return None if device.is_hopper else f"it needs an H100 or H200, and the device is {device.name}"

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
        lane, sm_count = placement.sharding.lane, placement.lane_units
        if placement.max_batch > 1:
            return default_config(lane, sm_count, batched=True)
        if HopperBackend.batch_rows(placement) > 1:  # one request leaves most CTAs free to take a split
            return replace(default_config(lane, sm_count, batched=True), split_positions=128)
        folding = replace(default_config(lane, sm_count), fold=True)
        return replace(folding, fold=HopperBuild(placement.sharding, "bf16", folding).plan.is_folded)

    @staticmethod
    def problem(config: HopperConfig, placement: Placement) -> str | None:
        sharding, batched = placement.sharding, HopperBackend.batch_rows(placement) > 1
        problem = config.problem(placement.lane_units, batched) or config.format_problem(sharding.lane)
        if problem := problem or lane_problem(config, sharding):
            return problem
        plan = HopperBuild(sharding, "bf16", config, batch_rows=MAX_BATCH).plan
        if batched and not all(attention.by_group for attention in plan.attentions):
            return f"a batch or a quantised model needs tiles that hold at least {MMA_ROWS} keys"
        return None

    @staticmethod
    def build(config: HopperConfig, placement: Placement) -> HopperBuild:
        dtype = KERNEL_DTYPES[placement.spec.dtype]
        return HopperBuild(placement.sharding, dtype, config, batch_rows=HopperBackend.batch_rows(placement))
