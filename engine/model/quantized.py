"""Holds a quantised matrix in its plainest form, through which every checkpoint format passes as it loads."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kogtune.kernels.formats import SYMMETRIC_ZERO, Kind


@dataclass(frozen=True)
class Quantized:
    """A matrix's codes, one to a byte, with each row's scales."""

    kind: Kind
    codes: Tensor  # uint8 [rows, columns]: the bits of an e4m3, or 0 to 15
    scales: Tensor  # [rows, groups]
    zeros: Tensor | None  # uint8 [rows, groups]; None for FP8 and for symmetric INT4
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
        if self.kind == "fp8":
            values = self.codes.view(torch.float8_e4m3fn).float()
        else:
            values = self.codes.float().sub_(SYMMETRIC_ZERO if self.zeros is None else self.zeros[:, self.groups])
        return values.mul_(self.scales[:, self.groups])
