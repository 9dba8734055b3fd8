"""Checks a config on a loaded backend. Each check returns a message about the fault that it finds, or None."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

from kogtune.bench.workload import Workload
from kogtune.engine.backends.base import Backend
from kogtune.engine.backends.batch import BatchEntry
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.sampling.sampler import Sampler

_POSITIONS = 16  # that each check decodes
_FILTERS = Sampler(_POSITIONS, temperature=0.8, seed=1, top_k=40, top_p=0.9, min_p=0.05)
_NEAR_TIES = 1  # the kernel and torch round a draw differently, so this many tokens may differ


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
