"""Decodes a batch in rounds. In each, a drafter proposes tokens, and one launch of the backend verifies them.

A model's MTP head drafts beside the n-gram drafter, for the sequences whose match is too short to beat it.
"""

import time
from array import array
from collections.abc import Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from kogtune.engine.backends.base import Backend
from kogtune.engine.backends.batch import BatchEntry, Draft, Lookup, StepOutput, VerifiedStep
from kogtune.engine.kvcache.token_run import TokenRun
from kogtune.engine.speculation import mtp
from kogtune.engine.speculation.drafter import Drafter, DraftRequest, DraftState
from kogtune.engine.speculation.lengths import NEVER, Acceptance, DraftCost
from kogtune.kernels.drafts import MAX_DRAFTING_STEPS, MAX_MATCH
from kogtune.kernels.paging import MAX_BATCH

_PLAIN_STEPS = 32  # after this many, a drafter that wasn't worth its cost is considered again
_TIMING_STEPS = 2  # the first step of a launch isn't timed


class _Round(NamedTuple):
    drafts: list[Draft]
    steps: int = 1
    lookups: list[Lookup] | None = None


class Speculator:
    def __init__(self, backend: Backend[Any], drafter: Drafter) -> None:
        self._backend, self.drafter = backend, drafter
        dims = backend.placement.spec.dims
        self._cost, self._pass_cost = DraftCost(dims), mtp.pass_cost(dims) if dims.mtp else None

    def new_state(self, prompt: Sequence[int]) -> DraftState:
        return DraftState(array("i", prompt), Acceptance(self.drafter.prior), Acceptance(mtp.prior))

    def run(self, batch: Sequence[BatchEntry], states: Sequence[DraftState]) -> Generator[list[StepOutput], None, None]:
        """Like `Backend.run`, with the same tokens. A step may give a sequence several."""
        for entry, state in zip(batch, states, strict=True):
            state.computed = entry.position
        self._cost.start_batch()
        with suppress(GeneratorExit):
            left = dict(enumerate(batch))
            while left:
                yield from self._run_round(left, [states[index] for index in left])
                if self._backend.is_paused:
                    break
                left = {index: rest for index in left if (rest := _rest_of(batch[index], states[index]))}
        # The prefix cache will offer these pages to other requests, so the drafter must have every token too.
        for entry, state in zip(batch, states, strict=True):
            if missing := state.tokens[state.computed : -1]:
                self.drafter.prefill(TokenRun(missing, state.computed, entry.pages))

    def _run_round(
        self, left: dict[int, BatchEntry], states: Sequence[DraftState]
    ) -> Generator[list[StepOutput], None, None]:
        indices, entries, started = list(left), list(left.values()), time.perf_counter()
        drafts, most_steps, lookups = self._plan(entries, states)
        steps = 0
        with closing(self._backend.verify(entries, drafts, most_steps, lookups)) as verified:
            for step in verified:
                steps += 1
                is_whole_round = most_steps == 1 and self._backend.runs_ahead
                self._learn(step, states, time.perf_counter() - started if is_whole_round else step.seconds)
                yield [StepOutput(indices[output.entry], *output[1:]) for output in step.outputs]
        for state in states:
            state.acceptance.age(steps)
            state.mtp_acceptance.age(steps)

    def _plan(self, entries: Sequence[BatchEntry], states: Sequence[DraftState]) -> _Round:
        """Give the spare rows to the sequences that can use them, and draft for the first step."""
        in_kernel = self.drafter.runs_in_kernel and self._backend.runs_ahead
        if self._backend.runs_ahead and self._cost.needs_plain_step and not in_kernel:
            return _Round([Draft()] * len(entries), _TIMING_STEPS)
        cost = self._cost.value * len(entries)  # every sequence waits for each one's drafts
        spare, depth = MAX_BATCH - len(entries), 0
        if self._pass_cost is not None:
            depth = mtp.best_depth(states, spare, cost, self._pass_cost)
            self._cost.start_batch()  # a plain step's time includes the passes, and their number may have changed
        each = zip(entries, states, strict=True)
        rows = deal_rows([self._most_worthwhile(entry, state, cost, depth) for entry, state in each], spare)
        depth = min(depth, max(rows))
        # Nothing may delay a reply's first token.
        counts = [count * state.has_replied for state, count in zip(states, rows, strict=True)]
        drafts = self._draft(list(map(DraftRequest, entries, states, counts)), cost, depth)
        if not in_kernel:
            return _Round(drafts, 1 if any(rows) else _PLAIN_STEPS)
        lookups = [
            Lookup(np.array(state.tokens if count else ()), _least_matches(state, count, cost, depth), depth)
            for state, count in zip(states, rows, strict=True)
        ]
        return _Round(drafts, MAX_DRAFTING_STEPS, lookups)

    def _most_worthwhile(self, entry: BatchEntry, state: DraftState, cost: float, depth: int) -> int:
        """Return the longest draft that a sequence could want. No row may pass its last position."""
        most = min(entry.sampler.max_tokens, MAX_BATCH) - 1
        if self.drafter.runs_in_kernel:
            return max(sum(match < NEVER for match in state.acceptance.least_matches(most, cost)), min(depth, most))
        return state.acceptance.best_length(0, most, cost)

    def _draft(self, requests: Sequence[DraftRequest], cost: float, depth: int) -> list[Draft]:
        """Return each request's draft: the tokens that its grammar forces, or else the drafter's or the MTP head's."""
        drafts = [_forced_draft(request.entry) if request.length else Draft() for request in requests]
        if asked := [index for index, request in enumerate(requests) if request.length and not drafts[index].tokens]:
            for index, draft in zip(asked, self.drafter.propose([requests[index] for index in asked]), strict=True):
                drafts[index] = draft
        for index, ((entry, state, most), (tokens, match)) in enumerate(zip(requests, drafts, strict=True)):
            drafts[index] = Draft(tokens[: state.acceptance.best_length(match, most, cost)], match)
            is_weak = most and depth and match < mtp.least_better_match(state, most, depth)
            if is_weak and (guessed := self._backend.guess(entry, min(depth, most))).tokens:
                drafts[index] = guessed
        return drafts

    def _learn(self, step: VerifiedStep, states: Sequence[DraftState], seconds: float | None) -> None:
        drafted = 0
        for entry, draft in step.drafts.items():
            state, tokens = states[entry], [output.token for output in step.outputs if output.entry == entry]
            state.tokens.extend(tokens)
            state.has_replied = True
            state.computed = min(state.computed, len(state.tokens) - 1)  # it may hold rejected drafts
            is_guessed = self._pass_cost is not None and not draft.match
            (state.mtp_acceptance if is_guessed else state.acceptance).record(draft, len(tokens) - 1)
            drafted += len(draft.tokens)
        if seconds is not None:
            self._cost.record(len(step.drafts), drafted, seconds)


def deal_rows(wanted: Sequence[int], spare: int) -> list[int]:
    """Deal spare rows one at a time to the sequences that want more, the oldest first."""
    turns = [index for turn in range(spare) for index, count in enumerate(wanted) if turn < count][:spare]
    return [turns.count(index) for index in range(len(wanted))]


def _least_matches(state: DraftState, rows: int, cost: float, depth: int) -> list[int]:
    least = mtp.least_better_match(state, rows, depth) if depth else 0
    return [max(match, least) for match in state.acceptance.least_matches(rows, cost)]


def _forced_draft(entry: BatchEntry) -> Draft:
    matcher = entry.processor.matcher if entry.processor else None
    return Draft(matcher.forced_tokens() if matcher else (), MAX_MATCH.value)


def _rest_of(entry: BatchEntry, state: DraftState) -> BatchEntry | None:
    """Return the entry that continues one from its state's last token, or None if it has ended."""
    position, token = len(state.tokens) - 1, state.tokens[-1]
    if (made := position - entry.position) and not entry.sampler.goes_on(made, token):
        return None
    sampler = replace(entry.sampler, max_tokens=entry.sampler.max_tokens - made)
    return replace(entry, position=position, token=token, sampler=sampler)
