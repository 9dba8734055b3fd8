"""Drafts what followed a sequence's last tokens where they occurred before. It mirrors kernels/common/ops/ngram.py."""

from collections import Counter
from collections.abc import Sequence
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from kogtune.engine.backends.batch import Draft
from kogtune.engine.speculation.drafter import Drafter, DraftRequest
from kogtune.kernels.drafts import CONTENDERS, MAX_MATCH

_COUNTED_MATCHES = 1024  # the latest ones, which bounds the time that a very repetitive context takes


class NgramDrafter(Drafter):
    runs_in_kernel = True

    def propose(self, requests: Sequence[DraftRequest]) -> list[Draft]:
        return [look_up(np.array(request.state.tokens), request.length) for request in requests]

    def prior(self, evidence: int) -> float:
        return evidence / (evidence + 2.5)  # about what SmolLM2 gives, between editing and chat


def look_up(tokens: NDArray[np.int32], count: int) -> Draft:
    """Draft from the longest earlier match, then the one whose next token is the most frequent, then the latest."""
    ends = longer = np.flatnonzero(tokens[:-1] == tokens[-1])
    length = 0
    while len(longer) and length < MAX_MATCH.value:
        ends, length = longer, length + 1
        longer = longer[longer >= length]
        longer = longer[tokens[longer - length] == tokens[-1 - length]]
    if not length:
        return Draft()
    following = tokens[ends + 1]
    votes = Counter(following[::-1][:_COUNTED_MATCHES].tolist())
    winner = max(islice(votes, CONTENDERS.value), key=votes.__getitem__)
    start = ends[following == winner][-1] + 1
    return Draft(np.resize(tokens[start:][:count], count).tolist(), length)  # a match that reaches the end repeats
