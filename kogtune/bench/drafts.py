"""Times a step that checks drafts against a plain step. It needs no real weights, and says nothing of acceptance."""

import time
from array import array
from statistics import median
from typing import Any

import numpy as np

from kogtune.bench.workload import Workload
from kogtune.db.store import Store
from kogtune.engine.backends.base import Backend
from kogtune.engine.backends.batch import BatchEntry, Draft, Lookup
from kogtune.engine.loader.target import Target
from kogtune.engine.runtime.core import load_drafter
from kogtune.engine.sampling.sampler import Sampler
from kogtune.engine.speculation.drafter import Drafter, DraftRequest, DraftState
from kogtune.engine.speculation.lengths import Acceptance
from kogtune.kernels.paging import MAX_BATCH

_NGRAM_DRAFTS, _MODEL_DRAFTS = MAX_BATCH - 1, 4
_STEPS = 16
_LEAST_TOKENS = 2 * MAX_BATCH  # the first step of a launch isn't timed


def time_drafts(target: Target, config: Any, store: Store, workload: Workload) -> dict[str, Any]:
    """Return the times of both kinds of step, in the middle of the workload's reply."""
    if not target.backend.runs_ahead:
        return {"reason": f"the {target.backend.name} backend checks drafts one at a time, so they save no time"}
    if workload.new_tokens < 2 * _LEAST_TOKENS:
        return {"reason": f"timing them takes a reply of {2 * _LEAST_TOKENS} tokens or more"}
    backend, _ = target.load()
    backend.configure(config)
    drafter = load_drafter(target, store)
    assert drafter
    drafter.configure(workload.context)
    room = workload.new_tokens // 2
    tokens, pages = workload.token_ids(target.placement.spec.dims.vocab)[:-room], backend.own_pages(workload.context)
    backend.prefill(tokens[:-1], 0, pages)
    drafter.prefill(tokens[:-1], 0, pages)
    entry = BatchEntry(pages, len(tokens) - 1, tokens[-1], Sampler(room))
    plain_s = _time_steps(backend, entry, tokens, 0)
    if drafter.runs_in_kernel:
        drafted, step_s = _NGRAM_DRAFTS, _time_steps(backend, entry, tokens, _NGRAM_DRAFTS)
    else:
        drafted, step_s = _MODEL_DRAFTS, median(_time_round(backend, drafter, entry, tokens) for _ in range(_STEPS))
    return {"drafted": drafted, "step_ms": step_s * 1e3, "plain_ms": plain_s * 1e3, "plain_steps": step_s / plain_s}


def _time_steps(backend: Backend[Any], entry: BatchEntry, tokens: list[int], drafted: int) -> float:
    """Return the median seconds of a step with this many n-gram drafts, including the search for them."""
    lookup = Lookup(np.array(tokens, np.int32), [0] * drafted)  # any match will do, even none
    steps = backend.verify([entry], [Draft(np.resize(tokens, drafted).tolist())], _STEPS, [lookup])
    return median(step.seconds for step in steps if step.seconds is not None and len(step.drafts[0].tokens) == drafted)


def _time_round(backend: Backend[Any], drafter: Drafter, entry: BatchEntry, tokens: list[int]) -> float:
    """Return the seconds of a drafter's longest round, which follows a draft that was wholly accepted."""
    state = DraftState(array("i", tokens), Acceptance(drafter.prior), computed=max(entry.position - 1, 0))
    started = time.perf_counter()
    drafts = drafter.propose([DraftRequest(entry, state, _MODEL_DRAFTS)])
    list(backend.verify([entry], drafts))
    return time.perf_counter() - started
