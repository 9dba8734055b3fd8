"""Triton kernels that read packed weights on a GPU: one dequantises them, and one multiplies by them directly.

Both work on stored rows, which include the padding of each part. See kernels/formats.py for the layout.
"""

# Triton's decorators hide the kernels' signatures.
# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import cuda_capability_geq

from kogtune.engine.model.packed import PackedWeight
from kogtune.engine.reference.tiling import Tiling
from kogtune.kernels import formats
from kogtune.kernels.dimensions import ceil_div
from kogtune.kernels.unpack import scale_values, unpack

_PANEL_ROWS = tl.constexpr(formats.PANEL_ROWS)
_PANEL_WORDS = tl.constexpr(formats.PANEL_WORDS)
_ZERO = tl.constexpr(formats.SYMMETRIC_ZERO)
_COLUMNS = tl.constexpr(formats.PACKED_ALIGNMENT)  # a tile this wide has whole panels in any format
_RUN = tl.constexpr(32)  # the columns that the four threads of a quad unpack together
_THREADS = tl.constexpr(128)  # Triton's default of four warps
_DEQUANTIZED_ROWS = 32
_ARRANGED_TOKENS = 16
_SUM_BLOCK = 1024


def dequantize(weight: PackedWeight, blocks: slice, dtype: torch.dtype) -> Tensor:
    """Return some row blocks as `[lanes, rows, packed width]` weights."""
    words, scales, held = weight.words[:, blocks], weight.scales[:, blocks], weight.format
    lanes, rows, width = len(words), words.shape[1] * formats.PANEL_ROWS, weight.matrix.packed_width
    result = words.new_empty(lanes, rows, width, dtype=dtype)
    _dequantize[width // formats.PACKED_ALIGNMENT, ceil_div(rows, _DEQUANTIZED_ROWS), lanes](
        *(words, scales, result, weight.matrix.packed_rows, rows, width),
        *(held.kind, held.group, held.scale_entries, _DEQUANTIZED_ROWS),
    )
    return result


def gemm(x: Tensor, weight: PackedWeight, bias: Tensor | None, tiling: Tiling) -> Tensor:
    """Return `[lanes, tokens, stored rows]` products. `x` is `[lanes, tokens, input width]`, in its own order."""
    (lanes, tokens, _), matrix, held = x.shape, weight.matrix, weight.format
    rows, width, splits = matrix.packed_rows, matrix.packed_width, tiling.splits
    sums = x.new_empty(splits, lanes, tokens, rows, dtype=torch.float32 if splits > 1 else x.dtype)
    _gemm[ceil_div(tokens, tiling.tokens), ceil_div(rows, tiling.rows), splits * lanes](
        *(arrange(x, weight), weight.words, weight.scales, bias, sums, lanes, tokens, rows, width),
        *(held.kind, held.group, held.scale_entries, tiling.rows, tiling.tokens, tiling.columns),
        num_stages=tiling.stages,
    )
    return sums[0] if splits == 1 else sum_splits(sums, x.dtype)


def arrange(x: Tensor, weight: PackedWeight, experts: Tensor | None = None) -> Tensor:
    """Return `[lanes, tokens, packed width]` inputs in the order in which a GEMM unpacks the weights' columns.

    Reordered experts each have their own order. The result then has a row for each entry of `experts`, which names that
    row's expert, and the rows of `x` repeat to fill it.
    """
    (lanes, tokens, _), matrix = x.shape, weight.matrix
    rows = tokens if experts is None else experts.numel()
    arranged = x.new_empty(lanes, rows, matrix.packed_width)
    _arrange[matrix.packed_width // formats.PACKED_ALIGNMENT, ceil_div(rows, _ARRANGED_TOKENS), lanes](
        *(x.contiguous(), weight.order, experts, arranged, tokens, rows),
        *(matrix.input_width, matrix.width, weight.format.kind, _ARRANGED_TOKENS),
    )
    return arranged


def sum_splits(sums: Tensor, dtype: torch.dtype) -> Tensor:
    """Add up the first axis in fp32."""
    result = sums.new_empty(sums.shape[1:], dtype=dtype)
    _sum_splits[(ceil_div(result.numel(), _SUM_BLOCK),)](sums, result, result.numel(), len(sums), _SUM_BLOCK)
    return result


@triton.jit
def _dequantize(
    words: tl.tensor,
    scales: tl.tensor,
    result: tl.tensor,
    lane_rows: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    kind: tl.constexpr,
    group: tl.constexpr,
    entries: tl.constexpr,
    tile_rows: tl.constexpr,
) -> None:
    step, lane = tl.program_id(0), tl.program_id(2).to(tl.int64)
    row = tl.program_id(1) * tile_rows + tl.arange(0, tile_rows)[:, None]
    block, place = _locate(lane * lane_rows, row, rows)
    dtype: tl.constexpr = result.dtype.element_ty
    values = load_tile(words, scales, block, place, step, width, kind, group, entries, _COLUMNS, dtype)
    if not group:
        values = values.to(tl.float32) * tl.load(scales + block * _PANEL_ROWS + place).to(tl.float32)
    column = step * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    tl.store(result + (lane * rows + row) * width + column, values.to(dtype), mask=row < rows)


@triton.jit(do_not_specialize=["lanes", "tokens"])
def _gemm(
    x: tl.tensor,
    words: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor | None,
    sums: tl.tensor,
    lanes: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    kind: tl.constexpr,
    group: tl.constexpr,
    entries: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_tokens: tl.constexpr,
    columns: tl.constexpr,
) -> None:
    """The weights are the left operand, which is the one that Hopper's tensor cores can take from registers."""
    split, lane = tl.program_id(2) // lanes, (tl.program_id(2) % lanes).to(tl.int64)
    splits, steps = tl.num_programs(2) // lanes, width // columns
    token = tl.program_id(0) * tile_tokens + tl.arange(0, tile_tokens)[None, :]
    row = tl.program_id(1) * tile_rows + tl.arange(0, tile_rows)[:, None]
    block, place = _locate(lane * rows, row, rows)
    x += lane * tokens * width
    inputs = tl.minimum(token, tokens - 1) * width + tl.arange(0, columns)[:, None]  # in 32 bits, to save registers
    dtype: tl.constexpr = x.dtype.element_ty
    total = tl.zeros((tile_rows, tile_tokens), tl.float32)
    for step in range(split * steps // splits, (split + 1) * steps // splits):
        values = load_tile(words, scales, block, place, step, width, kind, group, entries, columns, dtype)
        total = awaited(tl.dot(in_mma_order(values, kind), tl.load(x + step * columns + inputs), total))
    if not group:
        total *= tl.load(scales + block * _PANEL_ROWS + place).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + row, mask=(row < rows) & (split == 0), other=0.0).to(tl.float32)
    sums += (tl.program_id(2).to(tl.int64) * tokens + token) * rows + row
    tl.store(sums, total.to(sums.dtype.element_ty), mask=(row < rows) & (token < tokens))


@triton.jit
def awaited(product: tl.tensor) -> tl.tensor:
    """Make Hopper finish a product now, by giving it a use that costs no instruction.

    Otherwise Triton 3.6 unpacks the next tile into registers that a wgmma may still be reading (triton#9433).
    """
    if cuda_capability_geq(9) and not cuda_capability_geq(10):
        product = tl.inline_asm_elementwise("", "=f,0", [product], tl.float32, is_pure=True, pack=1)
    return product


@triton.jit
def _locate(first: tl.tensor, row: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return each row's block and its place there. Rows past the end repeat the last block, so loads need no mask."""
    return first // _PANEL_ROWS + tl.minimum(row // _PANEL_ROWS, rows // _PANEL_ROWS - 1), row % _PANEL_ROWS


@triton.jit
def load_tile(
    words: tl.tensor,
    scales: tl.tensor,
    block: tl.tensor,
    place: tl.tensor,
    step: tl.tensor,
    width: tl.tensor,
    kind: tl.constexpr,
    group: tl.constexpr,
    entries: tl.constexpr,
    columns: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Return the weights of tile `step` of some rows. A scale for the whole row is left to the caller."""
    rows: tl.constexpr = block.shape[0]
    per_word: tl.constexpr = 4 if kind == "fp8" else 8
    word = tl.arange(0, columns // per_word)[None, :]
    words += block * (width * (_PANEL_ROWS // per_word)) + (word // _PANEL_WORDS * _PANEL_ROWS + place) * _PANEL_WORDS
    values = unpack(tl.load(words + word % _PANEL_WORDS + step * (_PANEL_ROWS * columns // per_word)), kind, dtype)
    if group:
        # Triton pipelines no load of under 4 bytes a thread, so a scale is loaded again for each span of its group.
        span: tl.constexpr = max(_RUN, min(group, rows * columns // (2 * _THREADS)))
        spans = step * (columns // span) + tl.arange(0, columns // span)[None, :]
        scales += (block * (width // group) + spans // (group // span)) * (entries * _PANEL_ROWS) + place
        values = values.reshape(rows, columns // span, span)
        if entries == 2:
            values -= (tl.load(scales + _PANEL_ROWS).to(tl.float32) - _ZERO).to(dtype)[:, :, None]
        # A product of two 16-bit values is rounded once, so it needs no detour through fp32.
        factors = scale_values(tl.load(scales), dtype)
        common: tl.constexpr = dtype if factors.dtype == dtype else tl.float32
        values = (values.to(common) * factors.to(common)[:, :, None]).to(dtype)
    return values.reshape(rows, columns)


@triton.jit
def in_mma_order(tile: tl.tensor, kind: tl.constexpr) -> tl.tensor:
    """Permute each run's columns, so that the eight that a thread unpacks are the eight that the MMA wants from it."""
    runs = tile.reshape(tile.shape[0], tile.shape[1] // _RUN, 4, 2, 2, 2)
    if kind == "fp8":  # a word's first and third columns are unpacked into one register
        runs = runs.permute(0, 1, 2, 3, 5, 4)
    return runs.permute(0, 1, 3, 4, 2, 5).reshape(tile.shape)


@triton.jit(do_not_specialize=["tokens", "rows"])
def _arrange(
    x: tl.tensor,
    order: tl.tensor | None,
    experts: tl.tensor | None,
    arranged: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    input_width: tl.tensor,
    width: tl.tensor,
    kind: tl.constexpr,
    tile_tokens: tl.constexpr,
) -> None:
    """Copy the inputs in the order in which a GEMM has the weights' columns, with zeros for the padding."""
    column = tl.program_id(0) * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    row, lane = tl.program_id(1) * tile_tokens + tl.arange(0, tile_tokens)[:, None], tl.program_id(2).to(tl.int64)
    token = row
    if experts is not None:
        token = row % tokens
        order += tl.load(experts + row, mask=row < rows, other=0) * width
    source = column if order is None else tl.load(order + column, mask=column < width, other=0)
    x += (lane * tokens + token) * input_width
    values = tl.load(x + source, mask=(row < rows) & (column < width), other=0.0)
    arranged += (lane * rows + row) * (tl.num_programs(0) * _COLUMNS) + column
    tl.store(arranged, in_mma_order(values, kind), mask=row < rows)


@triton.jit(do_not_specialize=["splits"])
def _sum_splits(sums: tl.tensor, result: tl.tensor, size: tl.tensor, splits: tl.tensor, block: tl.constexpr) -> None:
    """Add the splits in a fixed order, which atomics wouldn't keep."""
    index = tl.program_id(0) * block + tl.arange(0, block)
    total = tl.zeros((block,), tl.float32)
    for split in range(splits):
        total += tl.load(sums + split * size + index, mask=index < size, other=0.0)
    tl.store(result + index, total.to(result.dtype.element_ty), mask=index < size)
