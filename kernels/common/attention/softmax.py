"""Computes a head's online softmax when several threads, or several CTAs, each hold a part of it."""

import triton
import triton.language as tl

from kogtune.kernels.common.cta import CTA
from kogtune.kernels.common.ops.tile_group import publish_pairs
from kogtune.kernels.common.sync.words import to_values, to_words
from kogtune.kernels.compiler import record
from kogtune.kernels.plan import GROUP_WORDS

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
def head_grid(cta: CTA, rows: tl.constexpr, run: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    return cta.layouts.grid(rows, 1, tl.constexpr(cta.plan.padded_head_dim), run)


@triton.jit
def publish_heads(
    cta: CTA, row: tl.tensor, head: tl.tensor, dim: tl.tensor, real: tl.tensor, softmax: Softmax, tag: tl.tensor
) -> None:
    """Normalise a finished softmax, and publish it as the attention phase's output for a batch row.

    `head` is one head, or a column of heads of which `real` selects some.
    """
    head_dim: tl.constexpr = cta.plan.dims.head_dim
    width: tl.constexpr = cta.plan.dims.heads * head_dim
    values, wanted = softmax.weighted / softmax.total, real & (dim < head_dim)
    if cta.plan.batch_rows > 1:
        publish_pairs(cta, cta.plan.attention.writes, width, row, head * head_dim + dim, values, wanted, tag)
    else:
        cta.exchange.publish_groups(cta.plan.attention.writes + head * head_dim + dim, to_words(values), tag, wanted)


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
    head_dim: tl.constexpr = cta.plan.dims.head_dim
    partial = _partial_at(cta, row, head, split)
    cta.exchange.publish_groups(partial + dim, to_words(softmax.weighted), tag, real & (dim < head_dim))
    summary = tl.where(dim == 0, softmax.top, softmax.total)
    cta.exchange.publish_groups(partial + head_dim + dim, to_words(summary), tag, real & (dim < WORD_RUN))


@triton.jit
def merge_splits(cta: CTA, row: tl.tensor, head: tl.tensor, splits: tl.tensor, tag: tl.tensor) -> None:
    """Wait for a head's split-KV partial results, combine them, and publish the head's output."""
    head_dim: tl.constexpr = cta.plan.dims.head_dim
    split, _, dim = head_grid(cta, tl.constexpr(cta.plan.padded_splits), WORD_RUN)
    partial, used = _partial_at(cta, row, head, split), split < splits
    if cta.plan.has_ring:  # read both parts in one wait; plain Triton would spread the extra axis over warps
        _, part, _ = cta.layouts.grid(split.shape[0], 2, dim.shape[2], WORD_RUN)
        wanted = used & (dim < tl.where(part == 0, head_dim, WORD_RUN))
        received = to_values(cta.exchange.receive(partial + part * head_dim + dim, tag, wanted))
        weighted = tl.sum(tl.where(part == 0, received, 0.0), 1, keep_dims=True)
        summary = tl.sum(tl.where(part == 1, received, 0.0), 1, keep_dims=True)
    else:
        weighted = to_values(cta.exchange.receive(partial + dim, tag, used & (dim < head_dim)))
        summary = to_values(cta.exchange.receive(partial + head_dim + dim, tag, used & (dim < WORD_RUN)))
    top = tl.where(used, tl.sum(tl.where(dim == 0, summary, 0.0), 2, keep_dims=True), NO_SCORE)
    total = tl.sum(tl.where(dim == 1, summary, 0.0), 2, keep_dims=True)
    tl.debug_barrier()  # publishing allows the partials to be overwritten, so every warp must have read them
    publish_heads(cta, row, head, dim, True, Softmax(top, total, weighted).merge_along(0), tag)


@triton.jit
def _partial_at(cta: CTA, row: tl.tensor, head: tl.tensor, split: tl.tensor) -> tl.tensor:
    """Return the offset of a partial result. The first splits lie together, as short contexts use no others."""
    plan: tl.constexpr = cta.plan
    return plan.buffers.partials + ((split * plan.batch_rows + row) * plan.dims.heads + head) * plan.partial_words
