"""Attention for one new token. A program takes one query head, or one split of that head's context.

Tensors are `[groups of threads, keys a thread holds, head_dim]`. Each group runs a softmax of its own
over the keys that it loads, so warps meet only once, at the end.
"""

import triton
import triton.language as tl

from kogtune.kernels.common.program import Program
from kogtune.kernels.common.words import to_values, to_words
from kogtune.kernels.compiler import record

_NO_SCORE = tl.constexpr(-(2.0**100))  # finite, and exact in a word: an empty softmax rescales by 1
_KEY_RUN = tl.constexpr(8)  # a thread loads 16 bytes of a key...
_WORD_RUN = tl.constexpr(4)  # ...or of the workspace


@record
class Softmax:
    """A softmax-weighted sum in progress, with weights relative to `exp(top)`."""

    top: tl.tensor
    total: tl.tensor
    weighted: tl.tensor

    @triton.jit
    def absorb(self, query: tl.tensor, keys: tl.tensor, values: tl.tensor, real: tl.tensor) -> "Softmax":
        scores = tl.where(real, tl.sum(keys.to(tl.float32) * query, 2, keep_dims=True), float("-inf"))
        top = tl.maximum(self.top, tl.max(scores, 1, keep_dims=True))
        weights, rescale = tl.exp(scores - top), tl.exp(self.top - top)
        return Softmax(
            top,
            self.total * rescale + tl.sum(weights, 1, keep_dims=True),
            self.weighted * rescale + tl.sum(values.to(tl.float32) * weights, 1, keep_dims=True),
        )

    @triton.jit
    def merge_rows(self) -> "Softmax":
        # The top is rounded to what a word can carry, so that publishing it loses nothing.
        top = to_values(to_words(tl.max(self.top, 0, keep_dims=True)))
        rescale = tl.exp(self.top - top)
        total = tl.sum(self.total * rescale, 0, keep_dims=True)
        return Softmax(top, total, tl.sum(self.weighted * rescale, 0, keep_dims=True))


@triton.jit
def split_count(program: Program, position: tl.tensor) -> tl.tensor:
    """The same for every layer and never falling, so a split's words, once in use, stay fresh."""
    return tl.minimum(position // program.config.split_positions + 1, program.plan.max_splits)


@triton.jit
def attend(program: Program, layer: tl.tensor, position: tl.tensor, tag: tl.tensor) -> None:
    heads: tl.constexpr = program.plan.dims.heads
    splits = split_count(program, position)
    oldest = 0
    if program.plan.dims.windowed:
        window = tl.load(program.model.windows + layer)
        oldest = tl.where(window > 0, tl.maximum(position + 1 - window, 0), 0)
    share = tl.cdiv(position - oldest, splits)
    for task in range(program.seat.index, heads * splits, program.plan.programs):
        head, split = task % heads, task // heads
        begin = oldest + split * share
        softmax = _attend_span(program, layer, position, head, split, begin, tl.minimum(begin + share, position), tag)
        if splits == 1:
            _publish_head(program, head, softmax, _KEY_RUN, tag)
        else:
            _publish_split(program, head, split, softmax, tag)
    program.exchange.end_phase()
    if program.plan.max_splits > 1 and splits > 1:
        if program.seat.index < heads:
            _merge_splits(program, program.seat.index, splits, tag)
        program.exchange.end_phase()


@triton.jit
def _attend_span(
    program: Program,
    layer: tl.tensor,
    position: tl.tensor,
    head: tl.tensor,
    split: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    tag: tl.tensor,
) -> Softmax:
    """Attend to the cached positions from `begin` to `end`. Split 0 also takes the new token."""
    dims: tl.constexpr = program.plan.dims
    width: tl.constexpr = program.plan.padded_head_dim
    groups: tl.constexpr = program.layouts.threads * _KEY_RUN // width
    block: tl.constexpr = program.config.keys_per_thread * groups
    group, held, dim = program.layouts.grid(groups, tl.constexpr(program.config.keys_per_thread), width, _KEY_RUN)
    kv_head = head // (dims.heads // dims.kv_heads)
    slab = (program.seat.block(layer) * dims.kv_heads + kv_head).to(tl.int64) * program.cache.capacity * dims.head_dim
    offsets = held * groups + group

    # These loads travel while the program waits for its query.
    keys, values = _load_cached(program, slab, begin + offsets, end, dim)
    fresh = _receive_head(program, layer, position, head, kv_head, tag)
    if (split == 0) & (head % (dims.heads // dims.kv_heads) == 0):
        _append_to_cache(program, slab + position * dims.head_dim, fresh)
    query, key, value = _spread(program, fresh)
    query *= dims.head_dim**-0.5

    takes_new = (group == 0) & (split == 0)
    softmax = Softmax(
        tl.where(takes_new, tl.sum(query * key, 2, keep_dims=True), _NO_SCORE),
        takes_new.to(tl.float32),
        tl.where(takes_new, value, 0.0),
    )
    for start in range(begin, end, block):
        softmax = softmax.absorb(query, keys, values, start + offsets < end)
        keys, values = _load_cached(program, slab, start + block + offsets, end, dim)
    return softmax.merge_rows()


@triton.jit
def _head_grid(program: Program, rows: tl.constexpr, run: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return program.layouts.grid(rows, 1, tl.constexpr(program.plan.padded_head_dim), run)


@triton.jit
def _load_cached(
    program: Program, slab: tl.tensor, positions: tl.tensor, end: tl.tensor, dim: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Entries written earlier in this launch are ordered before these loads by the fences in `elect`."""
    offsets = positions * program.plan.dims.head_dim + dim
    mask = (positions < end) & (dim < program.plan.dims.head_dim)
    keys = tl.load(program.cache.k + slab + offsets, mask=mask, other=0.0, cache_modifier=".cg")
    return keys, tl.load(program.cache.v + slab + offsets, mask=mask, other=0.0, cache_modifier=".cg")


@triton.jit
def _receive_head(
    program: Program, layer: tl.tensor, position: tl.tensor, head: tl.tensor, kv_head: tl.tensor, tag: tl.tensor
) -> tl.tensor:
    """The new query, key and value, normed and rotated, as rows 0 to 2 of a `[4, 1, head_dim]` tensor."""
    dims: tl.constexpr = program.plan.dims
    half: tl.constexpr = dims.head_dim // 2
    row, _, dim = _head_grid(program, 4, _WORD_RUN)
    real = dim < dims.head_dim
    angle = position * half + dim % half
    cos = tl.load(program.cache.cos + angle, mask=real, other=0.0)
    sin = tl.load(program.cache.sin + angle, mask=real, other=0.0)
    if dims.qk_norm:
        gains = program.model.qk_gain + layer * 2 * dims.head_dim + dim
        query_gain = tl.load(gains, mask=real, other=0.0)
        key_gain = tl.load(gains + dims.head_dim, mask=real, other=0.0)

    source = tl.where(row == 0, head, dims.heads + (row - 1) * dims.kv_heads + kv_head)
    offsets = program.plan.buffers.qkv + source * dims.head_dim + dim
    fresh = to_values(program.exchange.receive(offsets, tag, real & (row < 3)))
    if dims.qk_norm:
        scale = tl.rsqrt(tl.sum(fresh * fresh, 2, keep_dims=True) / dims.head_dim + program.model.norm_eps)
        fresh = tl.where(row < 2, fresh * scale * tl.where(row == 0, query_gain, key_gain).to(tl.float32), fresh)
    across, _ = tl.broadcast((dim + half) % dims.head_dim, row)
    partner = tl.gather(fresh, across, 2)
    return tl.where(row < 2, fresh * cos + tl.where(dim < half, -partner, partner) * sin, fresh)


@triton.jit
def _append_to_cache(program: Program, entry: tl.tensor, fresh: tl.tensor) -> None:
    row, _, dim = _head_grid(program, 4, _WORD_RUN)
    row, dim = tl.broadcast(row, dim)
    real = dim < program.plan.dims.head_dim
    tl.store(program.cache.k + entry + dim, fresh, mask=real & (row == 1))
    tl.store(program.cache.v + entry + dim, fresh, mask=real & (row == 2))


@triton.jit
def _spread(program: Program, fresh: tl.tensor) -> tl.tuple:
    """Give every group of threads its own copy of the query, the key and the value."""
    rows = program.layouts.regrid(fresh.permute(1, 0, 2), _KEY_RUN)
    _, row, _ = program.layouts.grid(1, 4, tl.constexpr(program.plan.padded_head_dim), _KEY_RUN)
    return (
        tl.sum(tl.where(row == 0, rows, 0.0), 1, keep_dims=True),
        tl.sum(tl.where(row == 1, rows, 0.0), 1, keep_dims=True),
        tl.sum(tl.where(row == 2, rows, 0.0), 1, keep_dims=True),
    )


@triton.jit
def _publish_head(program: Program, head: tl.tensor, softmax: Softmax, run: tl.constexpr, tag: tl.tensor) -> None:
    head_dim: tl.constexpr = program.plan.dims.head_dim
    _, _, dim = _head_grid(program, 1, run)
    words = to_words(softmax.weighted / softmax.total)
    program.exchange.publish(program.plan.buffers.attended + head * head_dim + dim, words, tag, dim < head_dim)


@triton.jit
def _partial_at(program: Program, head: tl.tensor, split: tl.tensor) -> tl.tensor:
    return program.plan.buffers.partials + (head * program.plan.max_splits + split) * program.plan.partial_words


@triton.jit
def _publish_split(program: Program, head: tl.tensor, split: tl.tensor, softmax: Softmax, tag: tl.tensor) -> None:
    head_dim: tl.constexpr = program.plan.dims.head_dim
    _, _, dim = _head_grid(program, 1, _KEY_RUN)
    offsets = _partial_at(program, head, split) + dim
    program.exchange.publish(offsets, to_words(softmax.weighted), tag, dim < head_dim)
    summary = tl.where(dim == 0, softmax.top, softmax.total)
    program.exchange.publish(offsets + head_dim, to_words(summary), tag, dim < 4)


@triton.jit
def _merge_splits(program: Program, head: tl.tensor, splits: tl.tensor, tag: tl.tensor) -> None:
    head_dim: tl.constexpr = program.plan.dims.head_dim
    split, _, dim = _head_grid(program, tl.constexpr(program.plan.padded_splits), _WORD_RUN)
    partial, used = _partial_at(program, head, split), split < splits
    weighted = to_values(program.exchange.receive(partial + dim, tag, used & (dim < head_dim)))
    summary = to_values(program.exchange.receive(partial + head_dim + dim, tag, used & (dim < 4)))
    top = tl.where(used, tl.sum(tl.where(dim == 0, summary, 0.0), 2, keep_dims=True), _NO_SCORE)
    total = tl.sum(tl.where(dim == 1, summary, 0.0), 2, keep_dims=True)
    tl.debug_barrier()  # publishing lets the partials be rewritten, so every warp must have read them
    _publish_head(program, head, Softmax(top, total, weighted).merge_rows(), _WORD_RUN, tag)
