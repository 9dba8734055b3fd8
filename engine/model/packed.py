"""Packs quantised matrices into the layout that the kernels read. See kernels/formats.py."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from kogtune.engine.model.quantized import Quantized
from kogtune.kernels.formats import PANEL_ROWS, PANEL_WORDS, SYMMETRIC_ZERO, WeightFormat
from kogtune.kernels.layer import Matrix

SCALE_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32, "e8m0": torch.uint8}


@dataclass(frozen=True)
class PackedWeight:
    """A quantised matrix for each of a rank's lanes. A stack has a layer axis in front of every tensor.

    A routed matrix also has an axis of experts, after the lanes. In `order` it comes first.
    """

    matrix: Matrix  # the shape of one lane's share
    format: WeightFormat
    words: Tensor  # int32 [lanes, row blocks, panels, 16 rows, 16 words]
    scales: Tensor  # [lanes, row blocks, groups, 1 or 2, 16 rows]
    order: Tensor | None  # int32 [width]: the input of each stored column, if the format is reordered

    @classmethod
    def allocate(cls, matrix: Matrix, held: WeightFormat, lanes: int, device: torch.device) -> Self:
        """Return a stack of the matrix's layers. A row that is never filled has weights of zero."""
        experts = (matrix.experts,) * matrix.routed
        rows = len(matrix.layers), lanes, *experts, matrix.packed_rows // PANEL_ROWS
        panels, groups = matrix.packed_width // held.panel_columns, held.groups(matrix.packed_width)
        scale_dtype = SCALE_DTYPES[held.scale_dtype]
        return cls(
            matrix,
            held,
            torch.zeros(*rows, panels, PANEL_ROWS, PANEL_WORDS, dtype=torch.int32, device=device),
            torch.zeros(*rows, groups, held.scale_entries, PANEL_ROWS, dtype=scale_dtype, device=device),
            torch.zeros(rows[0], *experts, matrix.width, dtype=torch.int32, device=device) if held.reordered else None,
        )

    def __getitem__(self, slot: int) -> Self:
        """Return a view of one layer of a stack."""
        order = None if self.order is None else self.order[slot]
        return replace(self, words=self.words[slot], scales=self.scales[slot], order=order)

    def expert(self, index: int) -> Self:
        """Return a view of one expert of a layer, which is like a matrix that isn't routed."""
        order = None if self.order is None else self.order[index]
        matrix = replace(self.matrix, routed=False, experts=1)
        return replace(self, matrix=matrix, words=self.words[:, index], scales=self.scales[:, index], order=order)

    def experts(self, run: slice) -> Self:
        """Return a view of some adjacent experts of a layer."""
        order = None if self.order is None else self.order[run]
        matrix = replace(self.matrix, experts=run.stop - run.start)
        return replace(self, matrix=matrix, words=self.words[:, run], scales=self.scales[:, run], order=order)

    def fill(self, lane: int, rows: Tensor, part: Quantized) -> None:
        """Pack `part` as these rows of a lane's matrix. All the parts of a reordered matrix must have equal `groups`.

        The part may have fewer columns than the matrix, and its groups may be any multiple of the format's. In a routed
        matrix, each expert's rows are numbered after those of the one before, and every expert takes the part's order.
        """
        part, rows = part.to(self.words.device), rows.to(self.words.device)
        sources, is_real = self._arrange(part.groups)
        if self.order is not None:
            self.order.copy_(sources[: self.matrix.width])
        groups = part.groups[sources[:: self.format.group or len(sources)]]
        zeros = torch.full_like(part.scales, SYMMETRIC_ZERO, dtype=torch.uint8) if part.zeros is None else part.zeros
        codes = part.codes[:, sources]
        padding = torch.arange(len(sources), device=sources.device)[~is_real]
        padded_groups = groups[padding // (self.format.group or len(sources))]
        codes[:, padding] = zeros[:, padded_groups] if part.kind == "int4" else 0
        entries = [it[:, groups].to(self.scales.dtype) for it in (part.scales, zeros)[: self.format.scale_entries]]
        block, row = self._locate(rows)
        self.words[lane].flatten(0, -4)[block, :, row] = _to_words(codes, self.format)
        self.scales[lane].flatten(0, -4)[block, :, :, row] = torch.stack(entries, 2)

    def reordered(self, inputs: Tensor) -> Tensor:
        """Return inputs in the order of the stored columns."""
        return inputs if self.order is None else inputs.index_select(-1, self.order)

    def _locate(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return each row's block and its place there. Each of the matrix's `parts` starts a new block."""
        outputs = self.matrix.outputs
        stored = rows // outputs * self.matrix.part_rows + rows % outputs
        return stored // PANEL_ROWS, stored % PANEL_ROWS

    def _arrange(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        """Return the source column of each stored column, and whether it has one. Padding names column 0."""
        columns = places = torch.arange(len(groups), device=groups.device)
        if self.format.reordered:
            ordered, columns = groups.sort(stable=True)
            padding = -torch.bincount(groups) % self.format.group
            places = places + (padding.cumsum(0) - padding)[ordered]
        sources = groups.new_full((self.matrix.packed_width,), -1).index_copy_(0, places, columns)
        return sources.clamp(min=0), sources >= 0


def _to_words(codes: Tensor, held: WeightFormat) -> Tensor:
    """Turn `[rows, packed width]` codes into `[rows, panels, 16]` words."""
    runs = codes.view(len(codes), -1, held.panel_columns // 32, 4, 8).transpose(2, 3)
    if held.bits == 4:
        runs = runs[..., [0, 4, 1, 5]] | runs[..., [2, 6, 3, 7]] << 4
    return runs.reshape(len(codes), -1, 4 * PANEL_WORDS).contiguous().view(torch.int32)
