"""Triton kernels that choose each token's experts and group the tokens by expert, without the host.

A choice is numbered `place * tokens + token`, where `place` counts a token's `top_k` experts.
"""

# Triton's decorators hide the kernels' signatures.
# mypy: allow-untyped-decorators

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kogtune.engine.reference.routing import Routes
from kogtune.kernels.dimensions import Experts, power_of_two_above

_GROUP_BLOCK = 512  # tokens


class Groups(NamedTuple):
    """Which choices name each expert."""

    choices: Tensor  # [top_k, tokens]: the expert of each
    members: Tensor  # int32 [experts, tokens]: the numbers of an expert's choices, in the order of their tokens
    counts: Tensor  # int32 [experts]: how much of each row of `members` is filled


def route(scores: Tensor, experts: Experts) -> Routes:
    """Do what `routing.route` does. Any scores give `top_k` different experts, and a NaN counts as the highest."""
    shape = experts.top_k, len(scores)
    choices, weights = scores.new_empty(shape, dtype=torch.int64), scores.new_empty(shape)
    _route[(len(scores),)](
        *(scores.contiguous(), choices, weights, experts.count, experts.top_k, experts.renormalised),
        power_of_two_above(experts.count),
        num_warps=1,
    )
    return Routes(choices.T, weights.T)


def group(routes: Routes, experts: int) -> Groups:
    """Group the choices by expert. This uses no atomics, so the order is always the same."""
    choices = routes.choices.T.contiguous()
    top_k, tokens = choices.shape
    members, counts = (choices.new_empty(shape, dtype=torch.int32) for shape in ((experts, tokens), (experts,)))
    _group[(experts,)](choices, members, counts, tokens, top_k, _GROUP_BLOCK)
    return Groups(choices, members, counts)


@triton.jit
def _route(
    scores: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    experts: tl.constexpr,
    top_k: tl.constexpr,
    renormalised: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Each CTA takes one token."""
    token, expert = tl.program_id(0), tl.arange(0, block)
    score = tl.load(scores + token * experts + expert, mask=expert < experts, other=-float("inf"))
    key = tl.where(score == score, score, float("inf"))
    place = tl.full((block,), -1, tl.int32)
    for turn in range(top_k):
        best = tl.max(tl.where(place < 0, key, -float("inf")), 0)
        winner = tl.min(tl.where((place < 0) & (key == best), expert, block), 0)
        place = tl.where(expert == winner, turn, place)
    weight = tl.exp(score - tl.max(key, 0))
    weight /= tl.sum(tl.where(place >= 0, weight, 0.0) if renormalised else weight, 0)
    choice = place * tl.num_programs(0) + token
    tl.store(choices + choice, expert, mask=place >= 0)
    tl.store(weights + choice, weight, mask=place >= 0)


@triton.jit(do_not_specialize=["tokens"])
def _group(
    choices: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    top_k: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Each CTA finds the choices of one expert, of which a token has one at most."""
    expert, count = tl.program_id(0), 0
    for first in range(0, tokens, block):
        token, member = first + tl.arange(0, block), tl.full((block,), -1, tl.int32)
        for place in tl.static_range(top_k):
            choice = place * tokens + token
            member = tl.where(tl.load(choices + choice, mask=token < tokens, other=-1) == expert, choice, member)
        found = (member >= 0).to(tl.int32)
        tl.store(members + expert * tokens + count + tl.cumsum(found, 0) - 1, member, mask=member >= 0)
        count += tl.sum(found, 0)
    tl.store(counts + expert, count)
