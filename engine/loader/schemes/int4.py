"""What the INT4 schemes share: nibbles in int32 words, zero points, and columns that are scattered among groups."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from kogtune.engine.loader.schemes.base import SCALE_TYPES, Module, StoredMatrix, damaged, finite
from kogtune.engine.loader.tensors import StoredTensor
from kogtune.engine.model.quantized import Quantized
from kogtune.kernels.dimensions import ceil_div
from kogtune.kernels.formats import SYMMETRIC_ZERO, WeightFormat

WORDS = ("I32",)
INDICES = "I32", "I64"
UNEXPECTED_ZEROS = "zero points, though config.json says that it is symmetric"


class Rows(NamedTuple):
    """A stored tensor, and the function that reads it as a matrix with a row for each output."""

    stored: StoredTensor
    reader: Callable[[StoredTensor, slice, torch.device], Tensor]

    def read(self, rows: slice, device: torch.device) -> Tensor:
        return self.reader(self.stored, rows, device)


def int4_matrix(
    size: int, groups: Tensor, symmetric: bool, codes: Rows, scales: Rows, zeros: Rows | None
) -> StoredMatrix:
    """Return a matrix with groups of `size`. A symmetric one may store zero points, but they must all be 8."""

    def read(rows: slice, device: torch.device) -> Quantized:
        if symmetric and zeros and (zeros.read(rows, device) != SYMMETRIC_ZERO).any():
            raise damaged(zeros.stored, UNEXPECTED_ZEROS)
        return Quantized(
            "int4",
            codes.read(rows, device)[:, : len(groups)],
            finite(scales.read(rows, device), scales.stored),
            zeros.read(rows, device) if zeros and not symmetric else None,
            groups.to(device),
        )

    scale_dtype, reordered = SCALE_TYPES[scales.stored.dtype], bool((groups.diff() < 0).any())
    return StoredMatrix(WeightFormat("int4", size, scale_dtype, not symmetric, reordered), groups, read)


def column_groups(module: Module, suffix: str, size: int, required: bool) -> Tensor:
    """Return each column's group: from the tensor `suffix` if it is stored, or else in groups of adjacent columns."""
    adjacent = module.adjacent_groups(size)
    if not required and not module.get(suffix):
        return adjacent
    stored = module.expect(suffix, INDICES, [module.columns])
    if torch.equal(groups := stored[...].long(), adjacent):
        return adjacent
    if not torch.equal(groups.sort().values, adjacent):
        raise damaged(stored, f"indices that don't make groups of {size or module.columns} columns")
    return groups


def upright(stored: StoredTensor, rows: slice, device: torch.device) -> Tensor:
    return stored[rows].to(device)


def transposed(stored: StoredTensor, rows: slice, device: torch.device) -> Tensor:
    return stored[:, rows].to(device).T


def words_for(count: int) -> int:
    return ceil_div(count, 8)


def words_of(rows: slice) -> slice:
    """Return the words that hold these rows, where each word holds eight."""
    return slice(rows.start // 8, words_for(rows.stop))


def nibbles(words: Tensor) -> Tensor:
    """Turn `[n, words]` into `[n, 8 * words]` nibbles, beginning with each word's lowest."""
    pairs = words.clone(memory_format=torch.contiguous_format).view(torch.uint8)  # even a lone column gets stride 1
    return torch.stack([pairs & 15, pairs >> 4], -1).view(len(words), -1)


def as_rows(unpacked: Tensor, rows: slice) -> Tensor:
    """Turn the `[n, 8 * words]` nibbles of `words_of(rows)` into `[rows, n]`."""
    first = rows.start % 8
    return unpacked[:, first : first + rows.stop - rows.start].T.contiguous()
