"""Chooses the tiles of prefill's GEMMs on packed weights and on experts.

The first were chosen by timing on an H200, and on no other architecture. The experts' are rules of thumb.

A CTA unpacks and multiplies in turn, so the tensor cores stay busy only if several CTAs share an SM. Every tiling
leaves shared memory for that on Hopper. There are few of them, because each is compiled when it is first used.
"""

from typing import NamedTuple

from kogtune.engine.model.packed import PackedWeight
from kogtune.kernels.dimensions import ceil_div
from kogtune.kernels.formats import Kind, WeightFormat
from kogtune.kernels.layer import Matrix
from kogtune.kernels.releases import TALL_INT4_GEMM_SPILLS

_SPLITS = 1, 2, 4, 8
_MIN_SPLIT_COLUMNS = 512  # fewer wouldn't repay the kernel that adds the splits


class Tiling(NamedTuple):
    """How the GEMM divides its work among CTAs."""

    rows: int
    tokens: int
    columns: int
    stages: int
    splits: int = 1  # the CTAs that share a row's columns, so that a small product still fills the GPU


class GroupedTiling(NamedTuple):
    """How the grouped GEMM divides an expert's work among CTAs."""

    rows: int  # of gate and up together
    tokens: int
    columns: int
    stages: int


# For each kind of weights, the tilings for experts that get up to so many tokens on average. The last also serves more.
_HOPPER_GROUPED: dict[Kind | None, dict[int, GroupedTiling]] = {
    None: {8: GroupedTiling(64, 16, 128, 4), 32: GroupedTiling(128, 64, 64, 4), 64: GroupedTiling(128, 128, 64, 3)},
    "fp8": {8: GroupedTiling(128, 16, 128, 4), 32: GroupedTiling(128, 64, 128, 3), 64: GroupedTiling(128, 128, 64, 4)},
    "int4": {8: GroupedTiling(128, 16, 128, 4), 32: GroupedTiling(128, 64, 128, 3)},
    "mxfp4": {8: GroupedTiling(128, 16, 128, 4), 32: GroupedTiling(128, 64, 128, 3)},
}


def choose_grouped_tiling(matrix: Matrix, choices: int, architecture: str) -> GroupedTiling:
    """Return the tiling for `choices` pairs of a token and an expert.

    A tile has room for more than an expert's average share, because each further tile reads its weights again.
    """
    share = ceil_div(choices, matrix.experts)
    if architecture == "sm_90":
        tilings = _HOPPER_GROUPED[matrix.format.kind if matrix.format else None]
        return tilings[min((most for most in tilings if share <= most), default=max(tilings))]
    stages = 3 if architecture.startswith("sm_") else 2
    return GroupedTiling(64, 16 if share <= 8 else 64, 128 if matrix.format else 64, stages)


def choose_tiling(weight: PackedWeight, tokens: int, architecture: str, sms: int) -> Tiling | None:
    """Return the tiling for this many tokens, or None if it is quicker to dequantise the weights first."""
    if tokens > (512 if architecture == "sm_90" else 128):
        return None
    if architecture == "sm_90" and tokens > 64:
        tiling, ctas_per_sm = _wide_tiling(weight.format, tokens), 2
    else:
        tiling, ctas_per_sm = Tiling(64, 64, 128, stages=3 if architecture.startswith("sm_") else 2), 3
    tiles = len(weight.words) * ceil_div(weight.matrix.packed_rows, tiling.rows) * ceil_div(tokens, tiling.tokens)
    most = min(ctas_per_sm * sms // tiles, weight.matrix.packed_width // _MIN_SPLIT_COLUMNS)
    return tiling._replace(splits=max((splits for splits in _SPLITS if splits <= most), default=1))


def _wide_tiling(held: WeightFormat, tokens: int) -> Tiling:
    if tokens > 256 and held.kind == "fp8":
        return Tiling(128, 128, 64, stages=4)
    has_few_scales = held.group != 32 and held.scale_entries * held.scale_bytes == 2  # more don't fit beside 128 rows
    is_tall = tokens > 256 and has_few_scales and not TALL_INT4_GEMM_SPILLS
    return Tiling(128 if is_tall else 64, 128, 128, stages=3)
