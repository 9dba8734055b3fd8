"""Triton kernels for prefill on a GPU. Each replaces several of torch's, and computes in fp32.

Positions, lengths and page tables are read on the device, so a CUDA graph of these kernels serves any chunk.
"""

# Triton's decorators hide the kernels' signatures.
# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from torch import Tensor

from kogtune.engine.kvcache.cache import KVCache
from kogtune.kernels import paging
from kogtune.kernels.activation import Activation
from kogtune.kernels.attention import Attention
from kogtune.kernels.common.ops.activation import activate
from kogtune.kernels.dimensions import Dimensions, ceil_div, power_of_two_above

_PAGE_SIZE = tl.constexpr(paging.PAGE_SIZE)
_NULL_PAGE = tl.constexpr(paging.NULL_PAGE)
_SWIGLU_BLOCK = 1024
_VALUES_FOR_FOUR_WARPS = 8192  # with more of a token's queries, they would spill
_GATHER_BLOCK = paging.PAGE_SIZE // 2  # positions; a block lies within one page
_GATHER_CTAS = 1024  # enough to fill the memory bus, and few enough to cost a short prompt little


def rms_norm(x: Tensor, weight: Tensor, offset: float, eps: float) -> Tensor:
    """Return `rms_norm(x) * (weight + offset)`, in the weight's dtype."""
    width, normed = len(weight), torch.empty(x.shape, dtype=weight.dtype, device=x.device)
    block = power_of_two_above(width)
    _rms_norm[(x.numel() // width,)](x.contiguous(), weight, normed, eps, offset, width, block, num_warps=8)
    return normed


def swiglu(gate_up: Tensor, activation: Activation) -> Tensor:
    """Return the activation of `gate` and `up`, which are the halves of the last axis."""
    width = gate_up.shape[-1] // 2
    result = gate_up.new_empty(*gate_up.shape[:-1], width)
    _swiglu[result.numel() // width, ceil_div(width, _SWIGLU_BLOCK)](
        gate_up.contiguous(), result, width, activation, _SWIGLU_BLOCK
    )
    return result


def rope_and_cache(
    qkv: Tensor,
    dims: Dimensions,
    shape: Attention,
    norm_weight: Tensor | None,
    eps: float,
    cache: KVCache,
    index: int,
    table: Tensor,
    span: Tensor,
) -> Tensor:
    """Apply QK norm and RoPE, write the keys and values to the pool, and return `[tokens, heads, head_dim]` queries.

    `qkv` is `[lanes, tokens, width]`, and the sizes are one lane's. `index` is the layer's in the pool.
    `span` holds the first position and the end of the real tokens. Later rows are padding, and go to the null page.
    """
    lanes, tokens, _ = qkv.shape
    queries = qkv.new_empty(tokens, lanes * shape.heads, shape.head_dim)
    _rope_and_cache[tokens, lanes](
        *(qkv.contiguous(), queries, norm_weight, eps, cache.cos, cache.sin),
        *(cache.keys[index], cache.values[index], cache.keys.shape[2], table, table.stride(0), span),
        *(shape, dims.angles, dims.widest_head, dims.norm_offset, dims.value_norm),
        *map(power_of_two_above, (shape.heads, shape.kv_heads, shape.head_dim)),
        num_warps=4 if shape.heads * shape.head_dim <= _VALUES_FOR_FOUR_WARPS else 8,
    )
    return queries


def gather_pages(cache: KVCache, index: int, table: Tensor, span: Tensor, bounds: Tensor, gathered: Tensor) -> None:
    """Copy a layer's keys and values from their pages into `gathered`, which is `[2, kv_heads, rows, head_dim]`.

    `bounds` holds the first position to copy, which goes to row 0, and the end of the padding, which gets zeros.
    """
    _, heads, rows, head_dim = gathered.shape
    _gather_pages[min(ceil_div(rows, _GATHER_BLOCK), ceil_div(_GATHER_CTAS, heads)), heads](
        *(cache.keys[index], cache.values[index], cache.keys.shape[2], table, table.stride(0), span),
        *(bounds, gathered[0], gathered[1], rows),
        *(head_dim, cache.keys.shape[3], power_of_two_above(head_dim), _GATHER_BLOCK),
    )


@triton.jit
def _rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    eps: tl.tensor,
    offset: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    real = column < width
    values = tl.load(x + row * width + column, mask=real, other=0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 0) / width + eps)
    values *= tl.load(weight + column, mask=real, other=0.0).to(tl.float32) + offset
    tl.store(normed + row * width + column, values.to(normed.dtype.element_ty), mask=real)


@triton.jit
def _swiglu(
    gate_up: tl.tensor, result: tl.tensor, width: tl.tensor, activation: tl.constexpr, block: tl.constexpr
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    real = column < width
    gate = tl.load(gate_up + 2 * row * width + column, mask=real, other=0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * width + column, mask=real, other=0.0).to(tl.float32)
    tl.store(result + row * width + column, activate(gate, up, activation).to(result.dtype.element_ty), mask=real)


@triton.jit
def _rope_and_cache(
    qkv: tl.tensor,
    queries: tl.tensor,
    norm_weight: tl.tensor | None,
    eps: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    span: tl.tensor,
    shape: tl.constexpr,
    table_width: tl.constexpr,
    norm_stride: tl.constexpr,
    norm_offset: tl.constexpr,
    value_norm: tl.constexpr,
    head_block: tl.constexpr,
    kv_block: tl.constexpr,
    dim_block: tl.constexpr,
) -> None:
    """Each CTA takes one token of one lane. Any gates lie between the query heads."""
    heads: tl.constexpr = shape.heads
    kv_heads: tl.constexpr = shape.kv_heads
    head_dim: tl.constexpr = shape.head_dim
    rotary_dim: tl.constexpr = shape.rotary_dim
    token, lane = tl.program_id(0), tl.program_id(1)
    position = tl.load(span) + token
    is_real = position < tl.load(span + 1)
    page = tl.load(table + position // _PAGE_SIZE * table_stride, mask=is_real, other=_NULL_PAGE)
    slot = page * _PAGE_SIZE + position % _PAGE_SIZE
    dim = tl.arange(0, dim_block)[None, :]
    half: tl.constexpr = rotary_dim // 2
    # Padding may lie past the end of the RoPE tables.
    angles = tl.where(is_real, position, 0) * table_width + shape.first_angle + dim % half
    cosine = tl.load(cos + angles, mask=dim < rotary_dim, other=1.0)
    sine = tl.load(sin + angles, mask=dim < rotary_dim, other=0.0) * tl.where(dim < half, -1.0, 1.0)
    rotation = cosine, sine, tl.where(dim < half, dim + half, dim - half)
    qkv += (lane * tl.num_programs(0) + token).to(tl.int64) * shape.qkv_width

    head = tl.arange(0, head_block)[:, None]
    real = (head < heads) & (dim < head_dim)
    rotated = _rope(
        qkv + head * (shape.query_rows // heads), dim, real, rotation, norm_weight, 0, norm_offset, eps, head_dim
    )
    tl.store(queries + ((token * tl.num_programs(1) + lane) * heads + head) * head_dim + dim, rotated, mask=real)

    kv_head = tl.arange(0, kv_block)[:, None]
    sources, real = qkv + shape.query_rows + kv_head * head_dim, (kv_head < kv_heads) & (dim < head_dim)
    entries = _entries(lane * kv_heads + kv_head, slot, dim, slots, head_dim, tl.constexpr(shape.plane_width))
    tl.store(
        keys + entries,
        _rope(sources, dim, real, rotation, norm_weight, norm_stride, norm_offset, eps, head_dim),
        mask=real,
    )
    fresh = tl.load(sources + (0 if shape.values_from_keys else kv_heads * head_dim) + dim, mask=real, other=0.0)
    if value_norm:
        fresh = fresh.to(tl.float32)
        fresh *= tl.rsqrt(tl.sum(fresh * fresh, 1) / head_dim + eps)[:, None]
    tl.store(values + entries, fresh, mask=real)


@triton.jit
def _entries(
    head: tl.tensor, slot: tl.tensor, dim: tl.tensor, slots: tl.tensor, head_dim: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    """Return offsets in one layer's pool, whose planes are `width` wide."""
    if head_dim > width:
        head, dim = head * (head_dim // width) + dim // width, dim % width
    return (head.to(tl.int64) * slots + slot) * width + dim


@triton.jit
def _rope(
    sources: tl.tensor,
    dim: tl.tensor,
    real: tl.tensor,
    rotation: tl.tuple,
    norm_weight: tl.tensor | None,
    first_weight: tl.constexpr,
    norm_offset: tl.constexpr,
    eps: tl.tensor,
    head_dim: tl.constexpr,
) -> tl.tensor:
    """Return some heads normalised and rotated. `sources` is `[heads, 1]` pointers to their first elements."""
    cosine, sine, across = rotation
    own = tl.load(sources + dim, mask=real, other=0.0).to(tl.float32)
    partner = tl.load(sources + across, mask=real, other=0.0).to(tl.float32)
    if norm_weight is not None:
        scale, weights = tl.rsqrt(tl.sum(own * own, 1) / head_dim + eps)[:, None], norm_weight + first_weight
        own = own * scale * (tl.load(weights + dim, mask=dim < head_dim, other=0.0).to(tl.float32) + norm_offset)
        gains = tl.load(weights + across, mask=dim < head_dim, other=0.0).to(tl.float32) + norm_offset
        partner = partner * scale * gains
    return own * cosine + partner * sine


@triton.jit
def _gather_pages(
    keys: tl.tensor,
    values: tl.tensor,
    slots: tl.tensor,
    table: tl.tensor,
    table_stride: tl.tensor,
    span: tl.tensor,
    bounds: tl.tensor,
    gathered_keys: tl.tensor,
    gathered_values: tl.tensor,
    rows: tl.tensor,
    head_dim: tl.constexpr,
    plane_width: tl.constexpr,
    dim_block: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """The CTAs of one KV head take its blocks of positions in turn, because a graph fixes the grid's size."""
    head, dim = tl.program_id(1).to(tl.int64), tl.arange(0, dim_block)[None, :]
    oldest, padded_end, end = tl.load(bounds), tl.load(bounds + 1), tl.load(span + 1)
    first = (oldest // block + tl.program_id(0)) * block
    while first < padded_end:
        page = tl.load(table + first // _PAGE_SIZE * table_stride, mask=first < end, other=_NULL_PAGE)
        position = first + tl.arange(0, block)[:, None]
        is_wanted = (position >= oldest) & (position < padded_end) & (dim < head_dim)
        sources = _entries(head, page * _PAGE_SIZE + position % _PAGE_SIZE, dim, slots, head_dim, plane_width)
        k = tl.load(keys + sources, mask=is_wanted & (position < end), other=0.0)
        v = tl.load(values + sources, mask=is_wanted & (position < end), other=0.0)
        targets = (head * rows + position - oldest) * head_dim + dim
        tl.store(gathered_keys + targets, k, mask=is_wanted)
        tl.store(gathered_values + targets, v, mask=is_wanted)
        first += tl.num_programs(0) * block
