"""Holds a quantised matrix in its plainest form, through which every checkpoint format passes as it loads."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kogtune.kernels.formats import E2M1_VALUES, SYMMETRIC_ZERO, Kind


@dataclass(frozen=True)
class Quantized:
    """A matrix's codes, one to a byte, with each row's scales."""

    kind: Kind
    codes: Tensor  # uint8 [rows, columns]: the bits of an e4m3 or an e2m1, or 0 to 15
    scales: Tensor  # [rows, groups]; see `scale_values`
    zeros: Tensor | None  # uint8 [rows, groups]; None except for INT4 with zero points
    groups: Tensor  # int64 [columns]: each column's group

    @staticmethod
    def stacked(parts: "Sequence[Quantized]") -> "Quantized":
        """Return one matrix with the rows of each part in turn. The parts must have the same format and groups."""
        zeros = [it.zeros for it in parts if it.zeros is not None]
        codes, scales = torch.cat([it.codes for it in parts]), torch.cat([it.scales for it in parts])
        return Quantized(parts[0].kind, codes, scales, torch.cat(zeros) if zeros else None, parts[0].groups)

    def part(self, rows: slice | Tensor, columns: slice = slice(None)) -> "Quantized":
        zeros = None if self.zeros is None else self.zeros[rows]
        return Quantized(self.kind, self.codes[rows, columns], self.scales[rows], zeros, self.groups[columns])

    def to(self, device: torch.device) -> "Quantized":
        zeros = None if self.zeros is None else self.zeros.to(device)
        return Quantized(self.kind, self.codes.to(device), self.scales.to(device), zeros, self.groups.to(device))

    def dequantize(self) -> Tensor:
        """Return the weights in float32."""
        values = code_values(self.codes, self.kind)
        if self.zeros is not None:
            values.add_(SYMMETRIC_ZERO).sub_(self.zeros[:, self.groups])
        return values.mul_(scale_values(self.scales)[:, self.groups])


def code_values(codes: Tensor, kind: Kind) -> Tensor:
    """Return the float32 value of each uint8 code, before its scale. An INT4 code counts from `SYMMETRIC_ZERO`."""
    if kind == "fp8":
        return codes.view(torch.float8_e4m3fn).float()
    if kind == "int4":
        return codes.float().sub_(SYMMETRIC_ZERO)
    return torch.tensor([*E2M1_VALUES, *(-it for it in E2M1_VALUES)], device=codes.device)[codes.int()]


def scale_values(scales: Tensor) -> Tensor:
    """Return stored scales as floats. An e8m0 is stored as a uint8, and becomes a bfloat16."""
    return (scales.short() << 7).view(torch.bfloat16) if scales.dtype == torch.uint8 else scales
