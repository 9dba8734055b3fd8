"""Log-probabilities in torch. kernels/common/ops/logprobs.py computes the same on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class TokenLogprobs(NamedTuple):
    """A token's log-probability as the model gives it: before bias, penalties, grammar and temperature."""

    id: int
    logprob: float
    top: tuple[tuple[int, float], ...]  # the ids and log-probabilities of the likeliest tokens, the likeliest first


def token_logprobs(logits: Tensor, token_ids: Sequence[int], count: int) -> list[TokenLogprobs]:
    """Score a token for each row of `logits`, along with the `count` likeliest."""
    logprobs = logits.log_softmax(1)
    chosen = logprobs.gather(1, torch.tensor(token_ids, device=logits.device)[:, None])[:, 0]
    top = logprobs.topk(min(count, logits.shape[1]))
    rows = zip(token_ids, chosen.tolist(), top.indices.tolist(), top.values.tolist(), strict=True)
    return [TokenLogprobs(token, value, tuple(zip(ids, values, strict=True))) for token, value, ids, values in rows]
