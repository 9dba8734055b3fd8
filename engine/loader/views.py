"""Copies a stored tensor into a view of a rank's weights, packed or not, one slab of rows at a time."""

from dataclasses import dataclass, replace
from math import prod
from typing import Self

import torch
from torch import Tensor

from kogtune.engine.model.packed import PackedWeight
from kogtune.engine.model.quantized import Quantized
from kogtune.engine.model.spec import Formats
from kogtune.engine.model.weights import Linear
from kogtune.kernels.dimensions import ceil_div
from kogtune.kernels.formats import WeightFormat

SLAB_VALUES = 1 << 24  # rounding and packing a slab takes about 10 bytes of working space for each value
EXPERT_SLAB_VALUES = 1 << 26  # larger, or the launches for a large model's thousands of slabs would take seconds


@dataclass(frozen=True)
class PackedRows:
    """The same rows of every lane of a packed matrix. It stands where an unquantised matrix has a tensor view."""

    weight: PackedWeight
    rows: Tensor  # the destination of each row that a lane takes
    shape: tuple[int, ...]  # [lanes, rows, columns], or [lanes * rows, columns]

    @property
    def device(self) -> torch.device:
        return self.weight.words.device

    def numel(self) -> int:
        return prod(self.shape)

    def narrow(self, axis: int, start: int, length: int) -> Self:
        assert start == 0
        return replace(self, shape=(*self.shape[:axis], length, *self.shape[axis + 1 :]))

    def fill(self, start: int, part: Quantized) -> None:
        """Pack `part` from row `start` on, where each lane's rows follow those of the lane before."""
        each, stop = len(self.rows), start + len(part.codes)
        for lane in range(start // each, ceil_div(stop, each)):
            first, last = max(start, lane * each), min(stop, (lane + 1) * each)
            rows = self.rows[first - lane * each : last - lane * each]
            self.weight.fill(lane, rows, part.part(slice(first - start, last - start)))


@dataclass(frozen=True)
class PackedExperts:
    """The same rows of every expert of a packed matrix that has one lane."""

    weight: PackedWeight
    first_row: int
    shape: tuple[int, ...]  # [experts, rows, columns]

    def numel(self) -> int:
        return prod(self.shape)

    def narrow(self, axis: int, start: int, length: int) -> Self:
        assert start == 0
        return replace(self, shape=(*self.shape[:axis], length, *self.shape[axis + 1 :]))

    def fill(self, experts: slice, part: Quantized) -> None:
        """Pack `part`, which has these experts' rows one expert after another."""
        weight = self.weight.experts(experts)
        every_row = torch.arange(weight.matrix.experts * weight.matrix.rows, device=weight.words.device)
        rows = every_row.view(-1, weight.matrix.rows).narrow(1, self.first_row, self.shape[1])
        weight.fill(0, rows.flatten(), part)


View = Tensor | PackedRows | PackedExperts


@dataclass(frozen=True)
class WeightSlice:
    """A slice of a checkpoint tensor, and the view of a rank's weights that it is copied into.

    A layer's experts count as one `[experts, rows, columns]` tensor for each of gate, up and down.
    """

    name: str
    shape: tuple[int, ...]  # the shape of the whole tensor, as it is stored when it isn't quantised
    index: tuple[slice, ...]  # this rank's part of it, which may be empty
    view: View  # the destination, which has the same elements in the same order
    matrix: tuple[str, int] | None  # the name and layer of the matrix that it is a part of
    is_routed: bool = False

    def format_in(self, formats: Formats) -> WeightFormat | None:
        """Return the format of the whole matrix that this is a part of, or None if it isn't quantised."""
        return formats[self.matrix[0]][self.matrix[1]] if self.matrix else None

    def slabs(self) -> list[slice]:
        """Cut the whole tensor's first axis into slabs of about `SLAB_VALUES` values, alike for every rank."""
        step = max(1, (EXPERT_SLAB_VALUES if self.is_routed else SLAB_VALUES) // prod(self.shape[1:]))
        return [slice(first, min(first + step, self.shape[0])) for first in range(0, self.shape[0], step)]

    def needs(self, slab: slice) -> bool:
        return max(slab.start, self.index[0].start) < min(slab.stop, self.index[0].stop) and self.view.numel() > 0

    def fill(self, slab: slice, values: Tensor | Quantized) -> None:
        """Copy this rank's part of a slab. A `Quantized` slab has every axis but the last flattened into its rows."""
        if not self.needs(slab):
            return
        own = self.index[0]
        first, last = max(slab.start, own.start), min(slab.stop, own.stop)
        if isinstance(self.view, PackedRows):
            assert isinstance(values, Quantized), "the caller rounds a slab to its matrix's format"
            each = prod(self.shape[1:-1])
            rows = slice((first - slab.start) * each, (last - slab.start) * each)
            self.view.fill((first - own.start) * each, values.part(rows, self.index[-1]))
        elif isinstance(self.view, PackedExperts):
            assert isinstance(values, Quantized), "the caller rounds a slab to its matrix's format"
            _, rows, columns = self.index
            own_rows: slice | Tensor = slice(None)
            if self.view.shape[1] < self.shape[1]:
                every_row = torch.arange(len(values.codes), device=values.codes.device)
                own_rows = every_row.view(-1, self.shape[1])[:, rows].flatten()
            self.view.fill(slab, values.part(own_rows, columns))
        else:
            dense = values.dequantize().view(-1, *self.shape[1:]) if isinstance(values, Quantized) else values
            view = self.view[first - own.start : last - own.start]
            view.copy_(dense[first - slab.start : last - slab.start, *self.index[1:]].reshape(view.shape))


def expert_rows(linear: Linear, rows: range) -> View:
    """Return an `[experts, rows, columns]` view of these rows of each expert. The rank must have one lane."""
    if isinstance(weight := linear.weight, Tensor):
        return weight[0, :, rows.start : rows.stop]
    return PackedExperts(weight, rows.start, (linear.matrix.experts, len(rows), linear.matrix.input_width))


def lane_rows(linear: Linear, rows: range) -> Tensor | PackedRows:
    """Return a `[lanes, rows, columns]` view of these rows of each lane's matrix."""
    if isinstance(weight := linear.weight, Tensor):
        return weight[:, rows.start : rows.stop]
    shape = len(weight.words), len(rows), linear.matrix.input_width
    return PackedRows(weight, torch.arange(rows.start, rows.stop, device=weight.words.device), shape)


def stacked_rows(linear: Linear, rows: range) -> View:
    """Return `lane_rows` as one matrix, with each lane's rows below those of the lane before."""
    view = lane_rows(linear, rows)
    lanes, count, columns = view.shape
    return view.flatten(0, 1) if isinstance(view, Tensor) else replace(view, shape=(lanes * count, columns))
