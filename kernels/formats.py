"""Describes how quantised weights are held on a device. This module doesn't import Triton.

Packed weights are int32 words in panels. A panel is 16 rows of 64 bytes, which is what one warp loads at once, and the
panels of 16 rows lie end to end. Any tile is therefore one run of memory, whatever the config's tile size.

In a panel's row, each thread of an MMA's quad has 16 adjacent bytes. Thread `t` holds columns `32j + 8t` up to
`32j + 8t + 7`, for each `j` in turn, so no MMA straddles two groups. FP8 has these eight columns in order in two words.
A 4-bit format has them in one word: column `2i` in nibble `i`, and `2i + 1` in nibble `4 + i`, so a mask gives a pair.

Scales are `[row blocks, groups, 1 or 2, 16 rows]`, in the checkpoint's own dtype. The second entry is the zero point.
"""

from dataclasses import dataclass, replace
from math import gcd
from typing import Literal

PANEL_ROWS = 16
PANEL_WORDS = 16  # in each row
PACKED_ALIGNMENT = 128  # packed rows are padded to a multiple of this many columns
GROUP_SIZES = 32, 64, 128
SYMMETRIC_ZERO = 8  # the INT4 code of zero, in a format with no zero points

Kind = Literal["fp8", "int4", "mxfp4"]
ScaleDType = Literal["bf16", "fp16", "fp32", "e8m0"]  # an e8m0 is a float32's exponent field alone


@dataclass(frozen=True)
class WeightFormat:
    """A weight is `code * scale` for FP8 (e4m3) and MXFP4 (e2m1), and `(code - zero point) * scale` for INT4."""

    kind: Kind
    group: int  # the columns that share a scale: one of GROUP_SIZES, or 0 for a whole row, which has no zero point
    scale_dtype: ScaleDType
    zero_points: bool = False
    reordered: bool = False  # the columns are sorted by group (GPTQ's `desc_act`), so the inputs must be too
    spare_columns: int = 0  # room to pad the groups that a lane holds only part of

    @property
    def bits(self) -> int:
        return 8 if self.kind == "fp8" else 4

    @property
    def panel_columns(self) -> int:
        return PANEL_WORDS * 32 // self.bits

    @property
    def panel_groups(self) -> int:
        """The groups that a panel's row is in. Each thread's 16 bytes have a share of them all."""
        return max(self.panel_columns // self.group, 1) if self.group else 1

    @property
    def scale_entries(self) -> int:
        """The number of values that a row has for each group: its scale, and perhaps its zero point."""
        return 1 + self.zero_points

    @property
    def scale_bytes(self) -> int:
        """The size of one of those values."""
        return {"fp32": 4, "e8m0": 1}.get(self.scale_dtype, 2)

    @property
    def scale_storage(self) -> str:
        """The Triton type that holds one."""
        return "u8" if self.scale_dtype == "e8m0" else self.scale_dtype

    @property
    def name(self) -> str:
        """A short name, such as `int4-g128-zp-fp16`. Tunings are stored under it, so it must not change."""
        parts = self.kind, f"g{self.group}" if self.group else "row", "zp" * self.zero_points
        return "-".join(filter(None, (*parts, "reordered" * self.reordered, self.scale_dtype)))

    def groups(self, width: int) -> int:
        """Count the groups in a row of `width` columns, which must be padded already."""
        return width // self.group if self.group else 1

    def cut(self, width: int, lane_width: int) -> "WeightFormat":
        """Return the format of a lane's share of `width` columns.

        A cut that divides groups evenly makes smaller ones with the same scale. After any other, each group's columns
        in the lane are padded to a whole number of the smallest groups.
        """
        if not self.group or lane_width == width:
            return self
        if not self.reordered and (group := gcd(self.group, lane_width)) in GROUP_SIZES:
            return replace(self, group=group)
        touched = -(-width // self.group) if self.reordered else lane_width // self.group + 2
        return replace(self, group=GROUP_SIZES[0], reordered=True, spare_columns=touched * (GROUP_SIZES[0] - 1))


MXFP4 = WeightFormat("mxfp4", 32, "e8m0")
E2M1_VALUES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0  # of a code's low three bits; the fourth is its sign
# What 16-bit weights are rounded to. The scales are bfloat16, because an FP8 scale is often too small for float16.
ROUNDED_FORMATS = {"fp8": WeightFormat("fp8", 0, "bf16"), "int4": WeightFormat("int4", 128, "bf16")}


@dataclass(frozen=True)
class Packed:
    """Says that a matrix has a quantised format in some layers. The LM head counts as layer 0 of "head"."""

    matrix: str
    layers: tuple[int, ...]  # ascending
    format: WeightFormat
