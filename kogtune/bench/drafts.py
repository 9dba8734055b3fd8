"""Times a step that checks drafts against a plain step. It needs no real weights, and says nothing of acceptance."""

import time
from statistics import median
from typing import Any

import numpy as np

from kogtune.bench.workload import Workload
from kogtune.db.store import Store
from kogtune.engine.backends.base import Backend
from kogtune.engine.backends.batch import BatchEntry, Draft, Lookup
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.loader.target import Target
from kogtune.engine.runtime.core import load_drafter
from kogtune.engine.sampling.sampler import Sampler
from kogtune.engine.speculation.drafter import Drafter, DraftRequest
from kogtune.engine.speculation.lengths import NEVER
from kogtune.engine.speculation.speculator import Speculator
from kogtune.kernels.paging import MAX_BATCH

_NGRAM_DRAFTS, _MODEL_DRAFTS, _MTP_DRAFTS = MAX_BATCH - 1, 4, 3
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
    backend.prefill(prompt := TokenRun(tokens[:-1], 0, pages, next_token=tokens[-1]))
    drafter.prefill(prompt)
    entry = BatchEntry(pages, len(tokens) - 1, tokens[-1], Sampler(room))
    history = np.array(tokens, np.int32)
    plain_s = _time_steps(backend, entry, Lookup(history, []))
    if target.placement.spec.dims.mtp:
        drafted, step_s = _MTP_DRAFTS, _time_steps(backend, entry, Lookup(history, [NEVER] * _MTP_DRAFTS, _MTP_DRAFTS))
    elif drafter.runs_in_kernel:  # any match will do, even none
        drafted, step_s = _NGRAM_DRAFTS, _time_steps(backend, entry, Lookup(history, [0] * _NGRAM_DRAFTS))
    else:
        drafted, step_s = _MODEL_DRAFTS, median(_time_round(backend, drafter, entry, tokens) for _ in range(_STEPS))
    return {"drafted": drafted, "step_ms": step_s * 1e3, "plain_ms": plain_s * 1e3, "plain_steps": step_s / plain_s}


def _time_steps(backend: Backend[Any], entry: BatchEntry, lookup: Lookup) -> float:
    """Return the median seconds of a step whose drafts fill the lookup's rows, including the time to make them."""
    drafted = len(lookup.least_matches)
    steps = backend.verify([entry], [Draft(np.resize(lookup.history, drafted).tolist())], _STEPS, [lookup])
    return median(step.seconds for step in steps if step.seconds is not None and len(step.drafts[0].tokens) == drafted)


def _time_round(backend: Backend[Any], drafter: Drafter, entry: BatchEntry, tokens: list[int]) -> float:
    """Return the seconds of a drafter's longest round, which follows a draft that was wholly accepted."""
    state = Speculator(backend, drafter).new_state(tokens)
    state.computed = max(entry.position - 1, 0)
    started = time.perf_counter()
    drafts = drafter.propose([DraftRequest(entry, state, _MODEL_DRAFTS)])
    list(backend.verify([entry], drafts))
    return time.perf_counter() - started
