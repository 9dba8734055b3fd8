"""A grouped GEMM in Triton: one launch multiplies every expert's matrix, 16-bit or packed, by that expert's tokens.

Each CTA reads from the device which tokens it has, so a CUDA graph serves any routing. A result has a row for each
choice, in the numbering of routing_ops.py, and no row depends on which others share its tile.
"""

# Triton's decorators hide the kernels' signatures.
# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from torch import Tensor

from kogtune.engine.model.weights import Linear
from kogtune.engine.reference.packed_ops import arrange, awaited, in_mma_order, load_tile
from kogtune.engine.reference.routing_ops import Groups
from kogtune.engine.reference.tiling import GroupedTiling
from kogtune.kernels import formats
from kogtune.kernels.common.ops.activation import activate
from kogtune.kernels.dimensions import ceil_div, power_of_two_above

_PANEL_ROWS = tl.constexpr(formats.PANEL_ROWS)


def grouped_gemm(x: Tensor, routed: Linear, groups: Groups, factors: Tensor | None, tiling: GroupedTiling) -> Tensor:
    """Return `[choices, outputs]` products. `x` has a row for each token, or for each choice.

    A matrix of two parts gives its activation. With `factors`, each choice's row is multiplied by its factor.
    """
    matrix, weight, choices = routed.matrix, routed.weight, groups.choices.numel()
    stored: tuple[object, ...]
    if isinstance(weight, Tensor):
        stored = x.contiguous(), weight, None, None, 0, 0, weight.stride(2)
    else:
        held, [x] = weight.format, arrange(x[None], weight, groups.choices if matrix.is_reordered else None)
        stored = x, weight.words, weight.scales, held.kind, held.group, held.scale_entries, matrix.packed_width
    result = x.new_empty(choices, matrix.outputs)
    # Each chosen expert may end in a tile of one token. The tiles that this routing doesn't need return at once.
    token_tiles = (choices + min(matrix.experts, choices) * (tiling.tokens - 1)) // tiling.tokens
    _grouped_gemm[ceil_div(matrix.outputs, tiling.rows // matrix.parts), token_tiles](
        *(*stored, x.shape[1], len(x), groups.members, groups.counts, groups.members.shape[1]),
        *(
            routed.bias,
            factors,
            matrix.multiplier,
            matrix.activation,
            result,
            matrix.experts,
            power_of_two_above(matrix.experts),
        ),
        *(matrix.parts, matrix.part_rows, matrix.outputs, tiling.rows, tiling.tokens, tiling.columns),
        num_stages=tiling.stages,
    )
    return result


@triton.jit(do_not_specialize=["input_rows", "tokens"])
def _grouped_gemm(
    x: tl.tensor,
    weights: tl.tensor,
    scales: tl.tensor | None,
    kind: tl.constexpr,
    group: tl.constexpr,
    entries: tl.constexpr,
    width: tl.constexpr,
    input_width: tl.constexpr,
    input_rows: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    bias: tl.tensor | None,
    factors: tl.tensor | None,
    multiplier: tl.constexpr,
    activation: tl.constexpr,
    result: tl.tensor,
    experts: tl.constexpr,
    expert_block: tl.constexpr,
    parts: tl.constexpr,
    part_rows: tl.constexpr,
    outputs: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_tokens: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """The weights are the left operand, because an expert has few tokens, and Hopper's MMA has at least 64 rows.

    An expert's CTAs are neighbours in the grid, so if it has several tiles of tokens, they share its weights in L2.
    """
    expert, first, count = _find_tile(counts, experts, expert_block, tile_tokens)
    if expert >= experts:
        return
    member = first + tl.arange(0, tile_tokens)[None, :]
    is_real = member < count
    choice = tl.load(members + expert * tokens + member, mask=is_real, other=0)
    tile_outputs: tl.constexpr = tile_rows // parts
    row, column = tl.arange(0, tile_rows)[:, None], tl.arange(0, columns)
    # These pointers advance in the loop. If it worked them out anew, Triton would change their layout at each step.
    inputs = x + choice % input_rows * input_width + column[:, None]
    total = tl.zeros((tile_rows, tile_tokens), tl.float32)
    if kind is None:
        weights += expert.to(tl.int64) * (parts * part_rows * width)
        offsets = _stored_row(row, tile_outputs, part_rows) * width + column[None, :]
        for start in range(0, input_width, columns):
            if input_width % columns:
                values = tl.load(weights + start + offsets, mask=start + column[None, :] < width, other=0.0)
                gathered = tl.load(inputs, mask=is_real & (start + column[:, None] < input_width), other=0.0)
            else:
                values = tl.load(weights + start + offsets)
                gathered = tl.load(inputs, mask=is_real, other=0.0)
            total = tl.dot(values, gathered, total)
            inputs += columns
    else:
        part_blocks: tl.constexpr = part_rows // _PANEL_ROWS
        block, place = _stored_row(row // _PANEL_ROWS, tile_outputs // _PANEL_ROWS, part_blocks), row % _PANEL_ROWS
        block += expert.to(tl.int64) * (parts * part_blocks)
        dtype: tl.constexpr = x.dtype.element_ty
        for step in range(width // columns):
            values = load_tile(weights, scales, block, place, step, width, kind, group, entries, columns, dtype)
            gathered = tl.load(inputs, mask=is_real, other=0.0)
            total = awaited(tl.dot(in_mma_order(values, kind), gathered, total))
            inputs += columns
        if not group:
            total *= tl.load(scales + block * _PANEL_ROWS + place).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + expert * (parts * outputs) + _stored_row(row, tile_outputs, outputs)).to(tl.float32)
    total *= multiplier
    if parts == 2:
        gate, up = total.reshape(2, tile_outputs, tile_tokens).permute(1, 2, 0).split()
        total = activate(gate, up, activation)
    if factors is not None:
        total *= tl.load(factors + choice)
    output = tl.program_id(0) * tile_outputs + tl.arange(0, tile_outputs)[:, None]
    tl.store(result + choice * outputs + output, total.to(result.dtype.element_ty), mask=is_real & (output < outputs))


@triton.jit
def _find_tile(
    counts: tl.tensor, experts: tl.constexpr, block: tl.constexpr, tile_tokens: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Return this CTA's expert, the first of its members here, and their count. A spare CTA gets no real expert."""
    tile, each = tl.program_id(1), tl.arange(0, block)
    count = tl.load(counts + each, mask=each < experts, other=0)
    tiles = tl.cdiv(count, tile_tokens)
    is_before = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(is_before.to(tl.int32), 0)
    first = (tile - tl.sum(tl.where(is_before, tiles, 0), 0)) * tile_tokens
    return expert, first, tl.sum(tl.where(each == expert, count, 0), 0)


@triton.jit
def _stored_row(row: tl.tensor, tile_outputs: tl.constexpr, part_rows: tl.constexpr) -> tl.tensor:
    """Return where a row of this CTA's tile is in its expert. A tile has the same rows of each part in turn.

    Rows past the end repeat the last, so loads need no mask. For packed weights, every count is of row blocks.
    """
    output = tl.minimum(tl.program_id(0) * tile_outputs + row % tile_outputs, part_rows - 1)
    return row // tile_outputs * part_rows + output
