"""Checks a loaded backend's logits against the torch reference's."""

import random
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from kogtune.engine.backends.base import Backend
from kogtune.engine.model.weights import Weights
from kogtune.engine.reference.accuracy import Yardstick
from kogtune.engine.reference.routing import empty_choices

_POSITIONS = 16  # that it decodes


class AccuracyCheck:
    """Holds the logits of a context's last positions to the accuracy rule."""

    def __init__(self, backend: Backend[Any], weights: Sequence[Weights], context: int) -> None:
        spec = backend.placement.spec
        self._backend, self._token_ids = backend, random.Random(0).choices(range(spec.dims.vocab), k=context)
        self._prefilled = max(context - _POSITIONS, 0)
        self._measure = partial(Yardstick.measure, spec, weights, self._token_ids, self._prefilled)
        self._yardstick = None if spec.dims.experts else self._measure()
        self._choices = torch.empty(0, dtype=torch.int64)  # with experts, the routing that the yardstick was forced to

    def problem(self) -> str | None:
        """With experts, the reference runs again whenever the routing changes."""
        choices = empty_choices(self._backend.placement.spec.dims, len(self._token_ids))
        if choices is None:
            logits = self._backend.logits(self._token_ids, self._prefilled)
        else:
            logits = self._backend.logits(self._token_ids, self._prefilled, choices=choices)
            if not torch.equal(choices := choices.sort().values, self._choices):
                self._yardstick, self._choices = self._measure(choices), choices
        assert self._yardstick
        return self._yardstick.problem(logits)
