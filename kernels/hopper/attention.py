"""Attention for one new token. A program takes one query head, or one split of that head's context.

Tensors are `[keys a thread holds, groups of threads, head_dim]`. Each group runs a softmax of its own
over the keys that it loads, so warps meet only once, at the end.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from kogtune.kernels.compiler import record
from kogtune.kernels.hopper.exchange import to_values, to_words
from kogtune.kernels.hopper.program import Program

_NO_SCORE = gl.constexpr(-(2.0**100))  # finite, and exact in a word: an empty softmax rescales by 1


@gluon.constexpr_function
def _layout(values_per_thread: int, padded_head_dim: int, warps: int) -> gl.BlockedLayout:
    across = min(padded_head_dim // values_per_thread, 32)
    return gl.BlockedLayout([1, 1, values_per_thread], [1, 32 // across, across], [1, warps, 1], [2, 1, 0])


@gluon.jit
def _grid(layers: gl.constexpr, rows: gl.constexpr, width: gl.constexpr, layout: gl.constexpr) -> gl.tuple:
    """Indices along each of the three axes, ready to broadcast."""
    return (
        gl.arange(0, layers, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None, None],
        gl.arange(0, rows, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :, None],
        gl.arange(0, width, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, None, :],
    )


@record
class Softmax:
    """A softmax-weighted sum in progress, with weights relative to `exp(top)`."""

    top: gl.tensor
    total: gl.tensor
    weighted: gl.tensor

    @gluon.jit
    def absorb(self, query: gl.tensor, keys: gl.tensor, values: gl.tensor, real: gl.tensor) -> "Softmax":
        scores = gl.where(real, gl.sum(keys.to(gl.float32) * query, 2, keep_dims=True), float("-inf"))
        top = gl.maximum(self.top, gl.max(scores, 0, keep_dims=True))
        weights, rescale = gl.exp(scores - top), gl.exp(self.top - top)
        return Softmax(
            top,
            self.total * rescale + gl.sum(weights, 0, keep_dims=True),
            self.weighted * rescale + gl.sum(values.to(gl.float32) * weights, 0, keep_dims=True),
        )

    @gluon.jit
    def merge_rows(self) -> "Softmax":
        # The top is rounded to what a word can carry, so that publishing it loses nothing.
        top = to_values(to_words(gl.max(self.top, 1, keep_dims=True)))
        rescale = gl.exp(self.top - top)
        total = gl.sum(self.total * rescale, 1, keep_dims=True)
        return Softmax(top, total, gl.sum(self.weighted * rescale, 1, keep_dims=True))


@gluon.jit
def split_count(program: Program, position: gl.tensor) -> gl.tensor:
    """The same for every layer and never falling, so a split's words, once in use, stay fresh."""
    return gl.minimum(position // program.config.split_positions + 1, program.plan.max_splits)


@gluon.jit
def attend(program: Program, layer: gl.tensor, position: gl.tensor, tag: gl.tensor) -> None:
    heads: gl.constexpr = program.plan.dims.heads
    splits = split_count(program, position)
    oldest = 0
    if program.plan.dims.windowed:
        window = gl.load(program.model.windows + layer)
        oldest = gl.where(window > 0, gl.maximum(position + 1 - window, 0), 0)
    share = gl.cdiv(position - oldest, splits)
    for task in range(gl.program_id(0), heads * splits, program.plan.programs):
        head, split = task % heads, task // heads
        begin = oldest + split * share
        softmax = _attend_span(program, layer, position, head, split, begin, gl.minimum(begin + share, position), tag)
        if splits == 1:
            _publish_head(program, head, softmax, tag)
        else:
            _publish_split(program, head, split, softmax, tag)
    program.exchange.end_phase()
    if program.plan.max_splits > 1 and splits > 1:
        if gl.program_id(0) < heads:
            _merge_splits(program, gl.program_id(0), splits, tag)
        program.exchange.end_phase()


@gluon.jit
def _attend_span(
    program: Program,
    layer: gl.tensor,
    position: gl.tensor,
    head: gl.tensor,
    split: gl.tensor,
    begin: gl.tensor,
    end: gl.tensor,
    tag: gl.tensor,
) -> Softmax:
    """Attend to the cached positions from `begin` to `end`. Split 0 also takes the new token."""
    dims: gl.constexpr = program.plan.dims
    width: gl.constexpr = program.plan.padded_head_dim
    layout: gl.constexpr = _layout(8, width, gl.num_warps())
    groups: gl.constexpr = gl.num_warps() * 256 // width
    block: gl.constexpr = program.config.keys_per_thread * groups
    held, group, dim = _grid(program.config.keys_per_thread, groups, width, layout)
    kv_head = head // (dims.heads // dims.kv_heads)
    slab = (layer * dims.kv_heads + kv_head).to(gl.int64) * program.cache.capacity * dims.head_dim
    offsets = held * groups + group

    # These loads travel while the program waits for its query.
    keys, values = _load_cached(program, slab, begin + offsets, end, dim)
    fresh = _receive_head(program, layer, position, head, kv_head, tag)
    if (split == 0) & (head % (dims.heads // dims.kv_heads) == 0):
        _append_to_cache(program, slab + position * dims.head_dim, fresh)
    query, key, value = _spread(fresh, layout)
    query *= dims.head_dim**-0.5

    takes_new = (group == 0) & (split == 0)
    softmax = Softmax(
        gl.where(takes_new, gl.sum(query * key, 2, keep_dims=True), _NO_SCORE),
        takes_new.to(gl.float32),
        gl.where(takes_new, value, 0.0),
    )
    softmax = softmax.absorb(query, keys, values, begin + offsets < end)
    for start in range(begin + block, end, block):
        more_keys, more_values = _load_cached(program, slab, start + offsets, end, dim)
        gl.thread_barrier()  # or the assembler spreads the loads among their uses, and few are under way
        softmax = softmax.absorb(query, more_keys, more_values, start + offsets < end)
    return softmax.merge_rows()


@gluon.jit
def _load_cached(
    program: Program, slab: gl.tensor, positions: gl.tensor, end: gl.tensor, dim: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """Entries written earlier in this launch are ordered before these loads by the fences in `elect`."""
    offsets = positions * program.plan.dims.head_dim + dim
    mask = (positions < end) & (dim < program.plan.dims.head_dim)
    keys = gl.load(program.cache.k + slab + offsets, mask=mask, other=0.0, cache_modifier=".cg")
    return keys, gl.load(program.cache.v + slab + offsets, mask=mask, other=0.0, cache_modifier=".cg")


@gluon.jit
def _receive_head(
    program: Program, layer: gl.tensor, position: gl.tensor, head: gl.tensor, kv_head: gl.tensor, tag: gl.tensor
) -> gl.tensor:
    """The new query, key and value, normed and rotated, as rows 0 to 2 of a `[1, 4, head_dim]` tensor."""
    dims: gl.constexpr = program.plan.dims
    width: gl.constexpr = program.plan.padded_head_dim
    half: gl.constexpr = dims.head_dim // 2
    _, row, dim = _grid(1, 4, width, _layout(4, width, gl.num_warps()))
    row, dim = gl.broadcast(row, dim)
    real, rotated = dim < dims.head_dim, (dim < dims.head_dim) & (row < 2)
    angle = position * half + dim % half
    cos = gl.load(program.cache.cos + angle, mask=rotated, other=1.0)
    sin = gl.load(program.cache.sin + angle, mask=rotated, other=0.0)
    if dims.qk_norm:
        gain = gl.load(program.model.qk_gain + (layer * 2 + row) * dims.head_dim + dim, mask=rotated, other=0.0)

    source = gl.where(row == 0, head, dims.heads + (row - 1) * dims.kv_heads + kv_head)
    offsets = program.plan.buffers.qkv + source * dims.head_dim + dim
    fresh = to_values(program.exchange.receive(offsets, tag, real & (row < 3)))
    if dims.qk_norm:
        scale = gl.rsqrt(gl.sum(fresh * fresh, 2, keep_dims=True) / dims.head_dim + program.model.norm_eps)
        fresh = gl.where(rotated, fresh * scale * gain.to(gl.float32), fresh)
    partner = gl.gather(fresh, (dim + half) % dims.head_dim, 2)
    return fresh * cos + gl.where(dim < half, -partner, partner) * sin


@gluon.jit
def _append_to_cache(program: Program, entry: gl.tensor, fresh: gl.tensor) -> None:
    _, row, dim = _grid(1, 4, program.plan.padded_head_dim, gl.constexpr(fresh.type.layout))
    row, dim = gl.broadcast(row, dim)
    real = dim < program.plan.dims.head_dim
    gl.store(program.cache.k + entry + dim, fresh, mask=real & (row == 1))
    gl.store(program.cache.v + entry + dim, fresh, mask=real & (row == 2))


@gluon.jit
def _spread(fresh: gl.tensor, layout: gl.constexpr) -> gl.tuple:
    """Give every group of threads its own copy of the query, the key and the value."""
    rows = gl.convert_layout(fresh.permute(1, 0, 2), layout)
    row, _, _ = _grid(4, 1, 1, layout)
    return (
        gl.sum(gl.where(row == 0, rows, 0.0), 0, keep_dims=True),
        gl.sum(gl.where(row == 1, rows, 0.0), 0, keep_dims=True),
        gl.sum(gl.where(row == 2, rows, 0.0), 0, keep_dims=True),
    )


@gluon.jit
def _publish_head(program: Program, head: gl.tensor, softmax: Softmax, tag: gl.tensor) -> None:
    head_dim: gl.constexpr = program.plan.dims.head_dim
    _, _, dim = _grid(1, 1, program.plan.padded_head_dim, gl.constexpr(softmax.weighted.type.layout))
    words = to_words(softmax.weighted / softmax.total)
    program.exchange.publish(program.plan.buffers.attended + head * head_dim + dim, words, tag, dim < head_dim)


@gluon.jit
def _partial_at(program: Program, head: gl.tensor, split: gl.tensor) -> gl.tensor:
    return program.plan.buffers.partials + (head * program.plan.max_splits + split) * program.plan.partial_words


@gluon.jit
def _publish_split(program: Program, head: gl.tensor, split: gl.tensor, softmax: Softmax, tag: gl.tensor) -> None:
    head_dim: gl.constexpr = program.plan.dims.head_dim
    _, _, dim = _grid(1, 1, program.plan.padded_head_dim, gl.constexpr(softmax.weighted.type.layout))
    offsets = _partial_at(program, head, split) + dim
    program.exchange.publish(offsets, to_words(softmax.weighted), tag, dim < head_dim)
    summary = gl.where(dim == 0, softmax.top, softmax.total)
    program.exchange.publish(offsets + head_dim, to_words(summary), tag, dim < 4)


@gluon.jit
def _merge_splits(program: Program, head: gl.tensor, splits: gl.tensor, tag: gl.tensor) -> None:
    head_dim: gl.constexpr = program.plan.dims.head_dim
    width: gl.constexpr = program.plan.padded_head_dim
    _, split, dim = _grid(1, program.plan.padded_splits, width, _layout(4, width, gl.num_warps()))
    partial, used = _partial_at(program, head, split), split < splits
    weighted = to_values(program.exchange.receive(partial + dim, tag, used & (dim < head_dim)))
    summary = to_values(program.exchange.receive(partial + head_dim + dim, tag, used & (dim < 4)))
    top = gl.where(used, gl.sum(gl.where(dim == 0, summary, 0.0), 2, keep_dims=True), _NO_SCORE)
    total = gl.sum(gl.where(dim == 1, summary, 0.0), 2, keep_dims=True)
    gl.thread_barrier()  # publishing lets the partials be rewritten, so every warp must have read them
    _publish_head(program, head, Softmax(top, total, weighted).merge_rows(), tag)
