"""Runs one trial inside the worker process: checks a config's logits, then times real decoding."""

from dataclasses import replace
from functools import partial
from statistics import median

import torch

from kogtune.bench.workload import Workload
from kogtune.db.records import Parameters, Trial
from kogtune.engine.errors import KogtuneError
from kogtune.engine.loader.memory import needed_bytes
from kogtune.engine.loader.target import Options, Target, resolve
from kogtune.engine.reference.accuracy import Yardstick
from kogtune.engine.reference.routing import empty_choices

_CHECKED_POSITIONS = 16


class TrialRunner:
    """Loads the model once, then runs one trial for each call."""

    def __init__(self, options: Options, workload: Workload) -> None:
        target = _with_whole_pool(resolve(options))
        spec = target.placement.spec
        self._workload, self._prompts = workload, workload.prompts(spec.dims, target.tuned_batch)
        self._token_ids = workload.token_ids(spec.dims.vocab)
        self._prefilled = max(workload.context - _CHECKED_POSITIONS, 0)
        self._backend, weights = target.load()
        self._measure = partial(Yardstick.measure, spec, weights, self._token_ids, self._prefilled)
        self._yardstick = None if spec.dims.experts else self._measure()
        self._choices = torch.empty(0, dtype=torch.int64)  # with experts, the routing that the yardstick was forced to
        self._replies: dict[object, list[list[int]]] = {}  # the first replies of each config that passed the check

    def __call__(self, parameters: Parameters, runs: int) -> Trial:
        """Check the config's logits if it is new, then time `runs` batches, in which a prompt's reply must not vary.

        The rows either share a prompt or swap prompts between runs, so a fault in any row shows as a differing reply.
        """
        context = self._workload.context
        config = self._backend.config_type(**parameters)
        self._backend.configure(config)
        if self._backend.config != config:
            return Trial(parameters, context, "crashed", detail="the config's buffers couldn't be placed")
        if config not in self._replies and (problem := self._accuracy_problem()):  # also the warm-up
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
        return Trial(parameters, context, "ok", median(speeds))

    def _accuracy_problem(self) -> str | None:
        """Apply the accuracy rule. With experts, the reference runs again whenever the routing changes."""
        choices = empty_choices(self._backend.placement.spec.dims, len(self._token_ids))
        if choices is None:
            logits = self._backend.logits(self._token_ids, self._prefilled)
        else:
            logits = self._backend.logits(self._token_ids, self._prefilled, choices=choices)
            if not torch.equal(choices := choices.sort().values, self._choices):
                self._yardstick, self._choices = self._measure(choices), choices
        assert self._yardstick
        return self._yardstick.problem(logits)


def _rotated(rows: list[list[int]], places: int) -> list[list[int]]:
    return [rows[(row + places) % len(rows)] for row in range(len(rows))]


def _with_whole_pool(target: Target) -> Target:
    """Return the target with KV pages for every sequence of the batch at once. An engine may make do with fewer."""
    placement = replace(target.placement, max_pool_pages=None)
    copied_bytes = target.backend.copied_bytes(placement.spec, placement.device)
    if needed_bytes(placement, copied_bytes, placement.max_context) > placement.free_bytes:
        raise KogtuneError(
            f"{placement.device.name} has no memory for {placement.max_batch} sequences of "
            f"{placement.max_context:,} tokens; lower --context"
        )
    return replace(target, placement=placement)
