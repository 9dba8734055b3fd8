"""Attends to a share's tiles on the matrix units, with plain loads. Narrow heads load a tile ahead."""

import triton
import triton.language as tl

from kogtune.kernels.common.attention.pages import within_entry
from kogtune.kernels.common.attention.shares import Share
from kogtune.kernels.common.attention.softmax import NO_SCORE, Softmax
from kogtune.kernels.common.cta import CTA
from kogtune.kernels.portable.dense import halves

_MFMA_ROWS = tl.constexpr(16)  # with fewer queries, Triton would multiply them with scalar FMAs on AMD


@triton.jit
def load_tile(cta: CTA, share: Share, start: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Load the keys and values from a position on, as words of `[runs of 8 values, keys, 4]`. See dense.py for why."""
    plan: tl.constexpr = cta.attention
    dim, word = 8 * tl.arange(0, plan.key_width // 8)[:, None, None], tl.arange(0, 4)[None, None, :]
    positions = start + tl.arange(0, plan.tile_keys)[None, :, None]
    runs = share.cached.offsets(cta, positions) + within_entry(cta, dim)
    real = share.covers(positions) & (dim < plan.head_dim)
    keys = tl.load((cta.cache.k + runs).to(tl.pointer_type(tl.int32)) + word, real, 0, cache_modifier=".cg")
    return keys, tl.load((cta.cache.v + runs).to(tl.pointer_type(tl.int32)) + word, real, 0, cache_modifier=".cg")


@triton.jit
def attend(cta: CTA, share: Share, tile: tl.tuple, queries: tl.tensor, row_queries: tl.constexpr) -> Softmax:
    """Return the softmax over a share, given the `tile` of `begin_share`. Scores are `[queries, keys]`."""
    if cta.exchange.routes.shape.machine.is_amd and queries.shape[0] < _MFMA_ROWS:
        twice = tl.join(queries, queries).permute(0, 3, 1, 2).reshape(2 * queries.shape[0], 1, queries.shape[2])
        doubled = _attend(cta, share, tile, twice, 2 * row_queries)
        return Softmax(_first_of_two(doubled.top), _first_of_two(doubled.total), _first_of_two(doubled.weighted))
    else:
        return _attend(cta, share, tile, queries, row_queries)


@triton.jit
def _attend(cta: CTA, share: Share, tile: tl.tuple, queries: tl.tensor, row_queries: tl.constexpr) -> Softmax:
    heads: tl.constexpr = queries.shape[0]
    width: tl.constexpr = queries.shape[2]
    dtype: tl.constexpr = cta.cache.k.dtype.element_ty
    queries, key = queries.reshape(heads, width).to(dtype), tl.arange(0, cta.attention.tile_keys)[None, :]
    ahead = tl.arange(0, heads)[:, None] // row_queries
    top, weighted = tl.full([heads, 1], NO_SCORE, tl.float32), tl.zeros([heads, width], tl.float32)
    totals = tl.zeros([heads, key.shape[1]], tl.float32)  # summed at the end, as that takes barriers
    for start in range(share.start, share.end, share.stride):
        if cta.attention.loads_early:
            words, tile = tile, load_tile(cta, share, start + share.stride)
        else:
            words = load_tile(cta, share, start)
        keys, values = _by_key(words[0], dtype), _by_key(words[1], dtype)
        scores = tl.dot(queries, keys.trans(1, 0)) * cta.attention.scale
        scores = tl.where(share.is_visible(start + key, ahead), scores, float("-inf"))
        before, top = top, tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        weights, rescale = tl.exp(scores - top).to(dtype), tl.exp(before - top)
        totals = totals * rescale + weights.to(tl.float32)
        weighted = tl.dot(weights, values, weighted * rescale)
    return Softmax(top[:, None, :], tl.sum(totals, 1)[:, None, None], weighted[:, None, :])


@triton.jit
def _by_key(words: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return halves(words, dtype).permute(1, 0, 2, 3).reshape(words.shape[1], 8 * words.shape[0])


@triton.jit
def _first_of_two(values: tl.tensor) -> tl.tensor:
    first, _ = values.reshape(values.shape[0] // 2, 1, 2, values.shape[2]).permute(0, 1, 3, 2).split()
    return first
