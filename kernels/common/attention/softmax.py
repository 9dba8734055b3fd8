"""Computes a head's online softmax when several threads, or several CTAs, each hold a part of it."""

import triton
import triton.language as tl

from kogtune.kernels.common.attention.rope import output_gates
from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.tile_group import publish_inputs
from kogtune.kernels.common.sync.words import to_values, to_words, unfused
from kogtune.kernels.compiler import record
from kogtune.kernels.hardware import GROUP_WORDS

NO_SCORE = tl.constexpr(-(2.0**100))  # finite and exact in a word, so an empty softmax rescales by 1
WORD_RUN = tl.constexpr(GROUP_WORDS)  # a thread loads this many words at once; a split's summary takes as many


@record
class Softmax:
    """A running softmax-weighted sum of values. `top` is the highest score, and weights are `exp(score - top)`."""

    top: tl.tensor
    total: tl.tensor
    weighted: tl.tensor

    @triton.jit
    def absorb(self, query: tl.tensor, keys: tl.tensor, values: tl.tensor, real: tl.tensor) -> "Softmax":
        """Return this softmax extended by the keys and values that `real` selects."""
        scores = tl.where(real, tl.sum(keys.to(tl.float32) * query, 2, keep_dims=True), float("-inf"))
        top = tl.maximum(self.top, tl.max(scores, 1, keep_dims=True))
        weights, rescale = tl.exp(scores - top), tl.exp(self.top - top)
        return Softmax(
            top,
            self.total * rescale + tl.sum(weights, 1, keep_dims=True),
            self.weighted * rescale + tl.sum(values.to(tl.float32) * weights, 1, keep_dims=True),
        )

    @triton.jit
    def merge(self, other: "Softmax") -> "Softmax":
        """Combine two softmaxes over different keys."""
        top = tl.maximum(self.top, other.top)
        one, two = self.relative_to(top), other.relative_to(top)
        return Softmax(one.top, one.total + two.total, one.weighted + two.weighted)

    @triton.jit
    def relative_to(self, top: tl.tensor) -> "Softmax":
        """Return this softmax rescaled to a new `top`, which is first rounded so that a word carries it exactly."""
        top = to_values(to_words(top))
        rescale = tl.exp(self.top - top)
        return Softmax(top, self.total * rescale, self.weighted * rescale)

    @triton.jit
    def merge_along(self, axis: tl.constexpr) -> "Softmax":
        """Combine the softmaxes along an axis into one."""
        parts = self.relative_to(tl.max(self.top, axis, keep_dims=True))
        total, weighted = tl.sum(parts.total, axis, keep_dims=True), tl.sum(parts.weighted, axis, keep_dims=True)
        return Softmax(parts.top, total, weighted)

    @triton.jit
    def merge_unfused(self, axis: tl.constexpr) -> "Softmax":
        """Like `merge_along`, but every copy of this code gives the same bits."""
        parts = self.relative_to(tl.max(self.top, axis, keep_dims=True))
        total, weighted = unfused(parts.total), unfused(parts.weighted)
        return Softmax(parts.top, tl.sum(total, axis, keep_dims=True), tl.sum(weighted, axis, keep_dims=True))

    @triton.jit
    def output(self) -> tl.tensor:
        return self.weighted / self.total


@triton.jit
def sink_of(cta: CTA, layer: tl.tensor, head: tl.tensor, wanted: tl.tensor) -> Softmax:
    """Return a softmax with only the heads' sinks, which have no values. One split of each head must take it."""
    sinks = tl.load(cta.model.vectors.sinks + layer * cta.attention.heads + head, mask=wanted, other=NO_SCORE)
    return Softmax(sinks, wanted.to(tl.float32), tl.cast(0.0, tl.float32))


@triton.jit
def head_grid(cta: CTA, rows: tl.constexpr, run: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return cta.layouts.grid(rows, 1, tl.constexpr(cta.attention.padded_head_dim), run)


@triton.jit
def publish_heads(
    cta: CTA, row: tl.tensor, head: tl.tensor, dim: tl.tensor, real: tl.tensor, values: tl.tensor, tag: tl.tensor
) -> None:
    """Publish the attention phase's output for a batch row.

    `head` is one head, or a column of heads of which `real` selects some.
    """
    head_dim: tl.constexpr = cta.attention.head_dim
    width: tl.constexpr = cta.attention.heads * head_dim
    wanted = real & (dim < head_dim)
    publish_inputs(cta, cta.attention.writes, width, row, head * head_dim + dim, values, wanted, tag)


@triton.jit
def publish_split(
    cta: CTA,
    row: tl.tensor,
    head: tl.tensor,
    split: tl.tensor,
    dim: tl.tensor,
    real: tl.tensor,
    softmax: Softmax,
    tag: tl.tensor,
) -> None:
    """Publish a split-KV partial result, for heads given as in `publish_heads`."""
    head_dim: tl.constexpr = cta.attention.head_dim
    partial = _partial_at(cta, row, head, split)
    cta.exchange.publish_groups(partial + dim, to_words(softmax.weighted), tag, real & (dim < head_dim))
    summary = tl.where(dim == 0, softmax.top, softmax.total)
    cta.exchange.publish_groups(partial + head_dim + dim, to_words(summary), tag, real & (dim < WORD_RUN))


@triton.jit
def merge_splits(
    cta: CTA, row: tl.tensor, head: tl.tensor, splits: tl.tensor, most: tl.constexpr, tag: tl.tensor
) -> None:
    """Wait for a head's split-KV partial results, combine them, and publish the head's output."""
    _, _, dim = head_grid(cta, 1, WORD_RUN)
    gates = output_gates(cta, row, head, dim, True, tag)
    if cta.plan.has_ring:
        output = _merge_within_warps(cta, row, head, splits, triton.next_power_of_2(most), tag)
    else:
        output = _merge_across_warps(cta, row, head, splits, triton.next_power_of_2(most), tag)
    tl.debug_barrier()  # publishing allows the partials to be overwritten, so every warp must have read them
    publish_heads(cta, row, head, dim, True, output * gates, tag)


@triton.jit
def _merge_across_warps(
    cta: CTA, row: tl.tensor, head: tl.tensor, splits: tl.tensor, padded_splits: tl.constexpr, tag: tl.tensor
) -> tl.tensor:
    """Have every warp work out the splits' shares, with a thread for each, so that only the last sum crosses warps."""
    head_dim: tl.constexpr = cta.attention.head_dim
    warp_size: tl.constexpr = cta.layouts.warp_size
    field, warp, thread = cta.layouts.grid(2, cta.layouts.threads // warp_size, warp_size, 1)
    offsets = _partial_at(cta, row, head, thread) + head_dim + field + warp * 0
    summary = to_values(cta.exchange.receive(offsets, tag, thread < splits))
    split, _, dim = head_grid(cta, padded_splits, WORD_RUN)
    words = cta.exchange.receive(_partial_at(cta, row, head, split) + dim, tag, (split < splits) & (dim < head_dim))

    top = tl.where(thread < splits, tl.sum(tl.where(field == 0, summary, 0.0), 0, keep_dims=True), NO_SCORE)
    rescale = tl.exp(top - tl.max(top, 2, keep_dims=True))
    total = tl.sum(tl.sum(tl.where(field == 1, summary, 0.0), 0, keep_dims=True) * rescale, 2, keep_dims=True)
    shares = cta.layouts.shared_row(cta.layouts.share_rows(rescale / total), 0, split)
    return tl.sum(to_values(words) * shares, 0, keep_dims=True)


@triton.jit
def _merge_within_warps(
    cta: CTA, row: tl.tensor, head: tl.tensor, splits: tl.tensor, padded_splits: tl.constexpr, tag: tl.tensor
) -> tl.tensor:
    """Give each warp a piece of the head from every split, which needs explicit layouts.

    Triton's sum across warps conflicts in shared memory's banks, and would take a microsecond.
    """
    head_dim: tl.constexpr = cta.attention.head_dim
    width: tl.constexpr = cta.attention.padded_head_dim
    piece: tl.constexpr = max(32 * width // cta.layouts.threads, WORD_RUN)
    pieces: tl.constexpr = width // piece
    abreast: tl.constexpr = 32 * WORD_RUN // piece  # the splits that a warp reads with one load
    loads: tl.constexpr = max(padded_splits // abreast, 1)
    at, part, column = cta.layouts.grid(loads * pieces * abreast, 2, piece, WORD_RUN)  # the values, and the summary
    split, dim = at // (pieces * abreast) * abreast + at % abreast, at // abreast % pieces * piece + column
    wanted = (split < splits) & tl.where(part == 0, dim < head_dim, column < WORD_RUN)
    offsets = _partial_at(cta, row, head, split) + tl.where(part == 0, dim, head_dim + column)
    received = to_values(cta.exchange.receive(offsets, tag, wanted))

    weighted = tl.sum(tl.where(part == 0, received, 0.0), 1, keep_dims=True)
    summary = tl.sum(tl.where(part == 1, received, 0.0), 1, keep_dims=True)
    top = _by_piece(tl.where(column == 0, tl.where(split < splits, summary, NO_SCORE), 0.0), loads, pieces)
    total = _by_piece(tl.where(column == 1, summary, 0.0), loads, pieces)
    top, total = tl.sum(top, 2, keep_dims=True), tl.sum(total, 2, keep_dims=True)
    parts = Softmax(top, total, _by_piece(weighted, loads, pieces))
    return cta.layouts.regrid(parts.merge_along(1).output().reshape(1, 1, width), width, WORD_RUN)


@triton.jit
def _by_piece(values: tl.tensor, loads: tl.constexpr, pieces: tl.constexpr) -> tl.tensor:
    """View what `_merge_within_warps` received as `[pieces, splits, piece]`."""
    splits: tl.constexpr = values.shape[0] // pieces
    by_load = values.reshape(loads, pieces, splits // loads, values.shape[2])
    return by_load.permute(1, 0, 2, 3).reshape(pieces, splits, values.shape[2])


@triton.jit
def _partial_at(cta: CTA, row: tl.tensor, head: tl.tensor, split: tl.tensor) -> tl.tensor:
    """Return the offset of a partial result. The first splits lie together, as short contexts use no others."""
    plan: tl.constexpr = cta.attention
    return plan.partials + ((split * plan.batch_rows + row) * plan.heads + head) * plan.partial_words
