"""The chunked gated delta rule as one Triton kernel, for prefill on an NVIDIA GPU. deltanet.py has its torch twin.

flash-linear-attention has such kernels too, but it picks their tiles by timing when they first run. That would slow the
first prompt, and could give a prompt other bits in another process.
"""

# Triton's decorators hide the kernels' signatures.
# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from torch import Tensor

from kogtune.kernels.dimensions import ceil_div, power_of_two_above

_CHUNK_LEVELS = tl.constexpr(5)
_CHUNK = tl.constexpr(2**_CHUNK_LEVELS.value)
_VALUE_BLOCK = tl.constexpr(32)
_LEAST_DOT = 16


def delta_rule(
    queries: Tensor, keys: Tensor, values: Tensor, log_decays: Tensor, betas: Tensor, held: Tensor
) -> Tensor:
    """Do what `deltanet.delta_rule` does, with products in TF32."""
    (tokens, heads, value_dim), (_, key_heads, key_dim) = values.shape, keys.shape
    outputs = values.new_empty(values.shape)
    _delta_rule[ceil_div(value_dim, _VALUE_BLOCK.value), heads](
        *(it.contiguous() for it in (queries, keys, values, log_decays, betas)),
        *(held, outputs, tokens, key_heads, heads, key_dim, value_dim),
        max(power_of_two_above(key_dim), _LEAST_DOT),
    )
    return outputs


@triton.jit(do_not_specialize=["tokens"])
def _delta_rule(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    log_decays: tl.tensor,
    betas: tl.tensor,
    held: tl.tensor,
    outputs: tl.tensor,
    tokens: tl.tensor,
    key_heads: tl.constexpr,
    heads: tl.constexpr,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_block: tl.constexpr,
) -> None:
    """Each CTA takes some of a head's values through all the tokens, as no value depends on another."""
    head, value = tl.program_id(1), tl.program_id(0) * _VALUE_BLOCK + tl.arange(0, _VALUE_BLOCK)[None, :]
    key, row, column = tl.arange(0, key_block), tl.arange(0, _CHUNK)[:, None], tl.arange(0, _CHUNK)[None, :]
    held += (head * value_dim + value) * key_dim + key[:, None]
    is_held = (value < value_dim) & (key[:, None] < key_dim)
    matrix = tl.load(held, mask=is_held, other=0.0)
    first = 0
    while first < tokens:
        token = first + row
        of_keys = (token * key_heads + head // (heads // key_heads)) * key_dim + key[None, :]
        of_values, is_value = (token * heads + head) * value_dim + value, (token < tokens) & (value < value_dim)
        q = tl.load(queries + of_keys, mask=(token < tokens) & (key[None, :] < key_dim), other=0.0)
        k = tl.load(keys + of_keys, mask=(token < tokens) & (key[None, :] < key_dim), other=0.0)
        v = tl.load(values + of_values, mask=is_value, other=0.0)
        gated = first + tl.arange(0, _CHUNK)
        beta = tl.load(betas + gated * heads + head, mask=gated < tokens, other=0.0)[:, None]
        log_decay = tl.load(log_decays + gated * heads + head, mask=gated < tokens, other=0.0)

        sums, total = tl.cumsum(log_decay, 0), tl.sum(log_decay, 0)
        so_far = sums[:, None]
        between = tl.exp(tl.where(row >= column, so_far - sums[None, :], float("-inf")))
        inverse = _inverse(tl.where(row > column, beta * between * tl.dot(k, k.trans(1, 0)), 0.0), row, column)
        deltas = tl.dot(inverse, beta * (v - tl.exp(so_far) * tl.dot(k, matrix)))
        output = tl.dot(between * tl.dot(q, k.trans(1, 0)), deltas, tl.exp(so_far) * tl.dot(q, matrix))
        tl.store(outputs + of_values, output, mask=is_value)
        matrix = tl.dot(k.trans(1, 0), deltas * tl.exp(total - so_far), matrix * tl.exp(total))
        first += _CHUNK
    tl.store(held, matrix, mask=is_held)


@triton.jit
def _inverse(lower: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """Invert the identity plus a strictly lower triangle. Each level joins the inverses of two diagonal blocks."""
    inverse = tl.where(row == column, 1.0, tl.where(row ^ column == 1, -lower, 0.0))
    for level in tl.static_range(1, _CHUNK_LEVELS):
        inverse -= tl.dot(tl.dot(inverse, tl.where((row ^ column) >> level == 1, lower, 0.0)), inverse)
    return inverse
