"""Runs one trial inside the worker process: checks a config's logits, then times real decoding."""

from statistics import median

from kogtune.bench.workload import Workload
from kogtune.db.records import Parameters, Trial
from kogtune.engine.loader.target import Options, resolve
from kogtune.engine.reference.accuracy import Yardstick

_CHECKED_POSITIONS = 16


class TrialRunner:
    """Loads the model and computes its reference logits once, then runs one trial for each call."""

    def __init__(self, options: Options, workload: Workload) -> None:
        target = resolve(options)
        spec = target.placement.spec
        self._workload = workload
        self._token_ids = workload.token_ids(spec.dims.vocab)
        self._prompt = workload.prompt(spec.dims.vocab)
        self._prefilled = max(workload.context - _CHECKED_POSITIONS, 0)
        self._backend, weights = target.load()
        self._yardstick = Yardstick.measure(spec, weights, self._token_ids, self._prefilled)
        self._replies: dict[object, list[int]] = {}  # the first reply of each config that passed the check

    def __call__(self, parameters: Parameters, runs: int) -> Trial:
        """Check the config's logits if it is new, then time `runs` replies, which must all be identical."""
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
            reply, tokens_per_s = self._workload.decode(self._backend, self._prompt)
            if reply != self._replies.setdefault(config, reply):
                return Trial(parameters, context, "wrong", detail="two runs gave different tokens")
            speeds.append(tokens_per_s)
        return Trial(parameters, context, "ok", median(speeds))
