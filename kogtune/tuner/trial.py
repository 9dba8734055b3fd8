"""Runs one trial inside the worker process: checks a config's logits, then times real decoding."""

from dataclasses import replace
from statistics import median

import torch

from kogtune.bench.workload import Workload
from kogtune.db.records import Parameters, Trial
from kogtune.engine.backends.accuracy_check import AccuracyCheck
from kogtune.engine.backends.monokernel import MonokernelBackend
from kogtune.engine.errors import KogtuneError
from kogtune.engine.loader.memory import needed_bytes
from kogtune.engine.loader.target import Options, Target, resolve
from kogtune.engine.parallel.placement import Placement
from kogtune.tuner.checks import filter_problem, rows_problem

# A config takes other paths through attention from `split_positions` and from `stream_positions` on. These contexts
# are below and above every value of both.
_SHORT_CONTEXT, _LONG_CONTEXT = 32, 2304


class TrialRunner:
    """Loads the model once, then runs one trial for each call."""

    def __init__(self, options: Options, workload: Workload) -> None:
        target = _with_room(resolve(options))
        self._workload, self._prompts = workload, workload.prompts(target.placement.spec.dims, target.tuned_batch)
        self._backend, self._weights = target.load()
        self._accuracy = AccuracyCheck(self._backend, self._weights, workload.context)
        self._replies: dict[object, list[list[int]]] = {}  # the first replies of each config that passed the check

    def __call__(self, parameters: Parameters, runs: int, is_winner: bool = False) -> Trial:
        """Check the config's logits if it is new, then time `runs` batches, in which a prompt's reply must not vary.

        The rows either share a prompt or swap prompts between runs, so a fault in any row shows as a differing reply.
        A winner is also checked on what the workload leaves out. If it passes, `detail` names any check left out.
        """
        context = self._workload.context
        config = self._backend.config_type(**parameters)
        self._backend.configure(config)
        if self._backend.config != config:
            return Trial(parameters, context, "crashed", detail="the config's buffers couldn't be placed")
        if config not in self._replies and (problem := self._accuracy.problem()):  # also the warm-up
            return Trial(parameters, context, "wrong", detail=problem)
        speeds = []
        for run in range(runs):
            moved, tokens_per_s = self._workload.decode_batch(self._backend, _rotated(self._prompts, run))
            replies = _rotated(moved, -run)
            if replies != [replies[self._prompts.index(prompt)] for prompt in self._prompts]:
                return Trial(parameters, context, "wrong", detail="two rows with one prompt gave different tokens")
            if replies != self._replies.setdefault(config, replies):
                return Trial(parameters, context, "wrong", detail="two runs gave different tokens")
            speeds.append(tokens_per_s)
        trial = Trial(parameters, context, "ok", median(speeds))
        # The torch backend's config has no bearing on attention's paths, on sampling or on rows.
        return self._checked_as_winner(trial) if is_winner and isinstance(self._backend, MonokernelBackend) else trial

    def _checked_as_winner(self, trial: Trial) -> Trial:
        placement, context = self._backend.placement, self._workload.context
        problem = None
        if context >= _SHORT_CONTEXT:
            problem = self._problem_at(_SHORT_CONTEXT) or filter_problem(self._backend, context)
            problem = problem or (rows_problem(self._backend, context) if placement.max_batch > 1 else None)
        no_room = replace(trial, detail=f"{placement.device.name} has no memory to check it at a long context")
        if not problem and context < (long := _longest_checked(placement)):
            try:
                if long > placement.max_context:
                    return no_room
                problem = self._problem_at(long)
            except torch.OutOfMemoryError:
                return no_room
        return Trial(trial.config, context, "wrong", detail=problem) if problem else trial

    def _problem_at(self, context: int) -> str | None:
        problem = AccuracyCheck(self._backend, self._weights, context).problem()
        return problem and f"at a context of {context:,}, {problem}"


def _rotated(rows: list[list[int]], places: int) -> list[list[int]]:
    return [rows[(row + places) % len(rows)] for row in range(len(rows))]


def _longest_checked(placement: Placement) -> int:
    """Return the context to check a winner at. On a CPU, the interpreter would take too long for a long one."""
    return min(_LONG_CONTEXT, placement.spec.context) if placement.device.is_gpu else 0


def _with_room(target: Target) -> Target:
    """Return the target with KV pages for every sequence of the batch at once, and for a winner's check if they fit."""
    whole_pool = replace(target.placement, max_pool_pages=None)
    longest = max(whole_pool.max_context, _longest_checked(whole_pool))
    copied_bytes = target.backend.copied_bytes(whole_pool.spec, whole_pool.device)
    for_winner = replace(whole_pool, max_context=longest, max_pool_pages=whole_pool.pool_pages)
    for placement in for_winner, whole_pool, whole_pool.with_room_for_a_batch:
        if needed_bytes(placement, copied_bytes, placement.max_context) <= placement.free_bytes:
            return replace(target, placement=placement)
    raise KogtuneError(
        f"{whole_pool.device.name} has no memory for {whole_pool.max_batch} sequences of "
        f"{whole_pool.max_context:,} tokens; lower --context"
    )
