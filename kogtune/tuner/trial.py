"""Runs one trial inside the worker process: checks a config's logits, then times real decoding."""

from dataclasses import replace
from statistics import median

from kogtune.bench.workload import Workload
from kogtune.db.records import Parameters, Trial
from kogtune.engine.errors import KogtuneError
from kogtune.engine.loader.memory import needed_bytes
from kogtune.engine.loader.target import Options, Target, resolve
from kogtune.engine.reference.accuracy import Yardstick

_CHECKED_POSITIONS = 16


class TrialRunner:
    """Loads the model and computes its reference logits once, then runs one trial for each call."""

    def __init__(self, options: Options, workload: Workload) -> None:
        target = _with_whole_pool(resolve(options))
        spec = target.placement.spec
        self._workload, self._sequences = workload, target.tuned_batch
        self._token_ids = workload.token_ids(spec.dims.vocab)
        self._prompt = workload.prompt(spec.dims.vocab)
        self._prefilled = max(workload.context - _CHECKED_POSITIONS, 0)
        self._backend, weights = target.load()
        self._yardstick = Yardstick.measure(spec, weights, self._token_ids, self._prefilled)
        self._replies: dict[object, list[int]] = {}  # the first reply of each config that passed the check

    def __call__(self, parameters: Parameters, runs: int) -> Trial:
        """Check the config's logits if it is new, then time `runs` batches, whose replies must all be identical.

        Every sequence of a batch has the same prompt, so a fault in any row shows as a reply that differs.
        """
        context = self._workload.context
        config = self._backend.config_type(**parameters)
        self._backend.configure(config)
        if self._backend.config != config:
            return Trial(parameters, context, "crashed", detail="the config's buffers couldn't be placed")
        if config not in self._replies:
            logits = self._backend.logits(self._token_ids, self._prefilled)  # also the warm-up
            if problem := self._yardstick.problem(logits):
                return Trial(parameters, context, "wrong", detail=problem)
        speeds = []
        for _ in range(runs):
            (reply, *others), tokens_per_s = self._workload.decode_batch(self._backend, self._prompt, self._sequences)
            if any(other != reply for other in others):
                return Trial(parameters, context, "wrong", detail="two rows with one prompt gave different tokens")
            if reply != self._replies.setdefault(config, reply):
                return Trial(parameters, context, "wrong", detail="two runs gave different tokens")
            speeds.append(tokens_per_s)
        return Trial(parameters, context, "ok", median(speeds))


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
