"""Finds the earlier trials that a search can learn from, and says how alike two searches' tasks are."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import exp, log2
from typing import Self

from kogtune.db.bundle import shipped_tunings
from kogtune.db.records import Key, Trial, Tuning
from kogtune.db.shipped_trials import shipped_trials
from kogtune.db.store import Store

_BAD_KEY = ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError  # imports hold any text
_MIN_SIMILARITY = 0.05
_MAX_TRIALS = 400  # the surrogate's time grows with the cube of this
_TRIALS_PER_STUDY = 80
# What a doubling of each size adds to the distance between two tasks, and what a difference in each label adds.
_SIZE_WEIGHTS = {"hidden": 0.2, "layer": 0.1, "context": 0.04, "max_batch": 0.1}
_LABEL_WEIGHTS = {
    "key": 0.05,
    "architecture": 1.0,
    "hardware": 0.3,
    "kernel": 0.05,
    "lanes": 0.7,
    "is_unbatched_16_bit": 0.7,  # batches and quantised models run another build of `hopper`
    "quantization": 0.2,
    "is_sparse": 0.2,
    "is_hybrid": 0.1,
}


@dataclass(frozen=True)
class Task:
    """What a search times, as far as that decides which configs are fast."""

    sizes: Mapping[str, float]  # as their log2
    labels: Mapping[str, object]

    @classmethod
    def of(cls, key: Key, context: int) -> Self:
        model = json.loads(key.model)
        experts = model.get("experts", {})
        ffn = model["ffn"] + experts.get("top_k", 0) * experts.get("ffn", 0) + experts.get("shared_ffn", 0)
        layer = model["hidden"] * (3 * ffn + 2 * (model["heads"] + model["kv_heads"]) * model["head_dim"])
        sizes = {"hidden": model["hidden"], "layer": layer, "context": context, "max_batch": key.max_batch}
        labels = vars(key) | {
            "key": key,
            "is_unbatched_16_bit": not (key.is_batched or key.quantization),
            "quantization": key.quantization,
            "is_sparse": bool(experts),
            "is_hybrid": "deltanet" in model,
        }
        return cls({name: log2(size) for name, size in sizes.items()}, labels)

    def similarity(self, other: "Task") -> float:
        """Return the assumed correlation of the two tasks' speeds over configs, from 0 to 1."""
        sizes = sum(weight * abs(self.sizes[name] - other.sizes[name]) for name, weight in _SIZE_WEIGHTS.items())
        labels = sum(weight for name, weight in _LABEL_WEIGHTS.items() if self.labels[name] != other.labels[name])
        return exp(-sizes - labels)


@dataclass(frozen=True)
class Study:
    """Another task's successful trials, fastest first. A winner from another host is a study of one trial."""

    task: Task
    trials: Sequence[Trial]


@dataclass(frozen=True)
class Experience:
    """A search's own task, and the studies that are most like it, nearest first."""

    task: Task
    studies: Sequence[Study]


def experience_for(key: Key, context: int, store: Store) -> Experience:
    """Return what the store and the shipped files know about tasks like this one."""
    winners = [*store.current_tunings(), *shipped_tunings()]
    return gather(key, context, [*shipped_trials().items(), *store.all_trials().items()], winners)


def gather(
    key: Key, context: int, trials: Iterable[tuple[Key, Sequence[Trial]]], winners: Iterable[Tuning]
) -> Experience:
    """Return the nearest studies of the key's backend. The search's own trials aren't among them."""
    groups: dict[tuple[Key, int], list[Trial]] = defaultdict(list)
    for other, tried in trials:
        for trial in tried:
            if trial.tokens_per_s and (other, trial.context) != (key, context):
                groups[other, trial.context].append(trial)
    for winner in winners:
        groups.setdefault((winner.key, winner.context), [Trial(winner.config, winner.context, "ok", 1.0)])

    task, studies = Task.of(key, context), []
    for (other, at), group in groups.items():
        with suppress(*_BAD_KEY):
            if other.backend == key.backend:
                studies.append(Study(Task.of(other, at), _thinned(group)))
    nearest, room = [], _MAX_TRIALS
    for study in sorted(studies, key=lambda study: -task.similarity(study.task)):
        if len(study.trials) <= room and task.similarity(study.task) >= _MIN_SIMILARITY:
            nearest.append(study)
            room -= len(study.trials)
    return Experience(task, nearest)


def _thinned(trials: Sequence[Trial]) -> list[Trial]:
    """Return the fastest trials, and an even sample of the rest, which show what to avoid."""
    ranked, half = sorted(trials, key=lambda trial: -(trial.tokens_per_s or 0)), _TRIALS_PER_STUDY // 2
    return ranked[:half] + ranked[half :: -(-max(len(ranked) - half, 1) // half)]
