"""Checks a config on a loaded backend. Each check returns a message about the fault that it finds, or None."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from typing import Any

import torch

from kogtune.bench.workload import Workload
from kogtune.engine.backends.base import Backend
from kogtune.engine.backends.batch import BatchEntry
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.model.weights import Weights
from kogtune.engine.reference.accuracy import Yardstick
from kogtune.engine.reference.routing import empty_choices
from kogtune.engine.sampling.sampler import Sampler

_POSITIONS = 16  # that each check decodes
_FILTERS = Sampler(_POSITIONS, temperature=0.8, seed=1, top_k=40, top_p=0.9, min_p=0.05)
_NEAR_TIES = 1  # the kernel and torch round a draw differently, so this many tokens may differ


class AccuracyCheck:
    """Holds the logits of a context's last positions to the accuracy rule."""

    def __init__(self, backend: Backend[Any], weights: Sequence[Weights], context: int) -> None:
        spec = backend.placement.spec
        self._backend, self._token_ids = backend, Workload(context, 0).token_ids(spec.dims.vocab)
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


def filter_problem(backend: Backend[Any], context: int) -> str | None:
    """Check that top-k, top-p and min-p in the kernel choose the tokens that torch does from the same logits."""
    [prompt] = _prompts(backend, [min(context - _POSITIONS, _POSITIONS)])
    reply, last = list(backend.decode(prompt, _FILTERS)), len(prompt) - 1
    logits = backend.logits(prompt + reply[:-1], last)
    wrong = sum(token != _FILTERS.choose(logits[step], last + step) for step, token in enumerate(reply))
    return f"{wrong} of {len(reply)} filtered tokens aren't the reference's" if wrong > _NEAR_TIES else None


def rows_problem(backend: Backend[Any], context: int) -> str | None:
    """Check that a full batch of unequal lengths and samplers gives each request the reply that it gets alone."""
    count = backend.placement.max_batch
    prompts = _prompts(backend, [(context - _POSITIONS) * (row + 1) // count for row in range(count)])
    samplers = [_FILTERS if row % 2 else Sampler(_POSITIONS - row, seed=row) for row in range(count)]

    def replies(rows: Sequence[int]) -> list[list[int]]:
        batch, tokens = [], [list[int]() for _ in rows]
        for place, row in enumerate(rows):
            *start, last = prompts[row]
            pages = backend.own_pages(context - 1, place)
            backend.prefill(TokenRun(start, 0, pages, place, last))
            batch.append(BatchEntry(pages, len(start), last, samplers[row], state=place))
        with closing(backend.run(batch)) as steps:
            for output in (output for outputs in steps for output in outputs):
                tokens[output.entry].append(output.token)
        return tokens

    together = replies(range(count))
    wrong = next((row for row in range(count) if replies([row]) != [together[row]]), None)
    return None if wrong is None else f"row {wrong} of a batch got other tokens than it does alone"


def _prompts(backend: Backend[Any], lengths: Sequence[int]) -> list[list[int]]:
    vocab = backend.placement.spec.dims.vocab
    return [Workload(max(length, 1), 0).prompt(vocab, seed) for seed, length in enumerate(lengths)]
