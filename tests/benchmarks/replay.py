"""Replays the search on grids of configs that record.py timed on an H100.

`python -m tests.benchmarks.replay` compares it with a random search.
"""

import json
import random
from dataclasses import asdict, replace
from statistics import mean

from kogtune.db.records import Trial
from kogtune.engine.backends.hopper import HopperBackend
from kogtune.engine.loader.shapes import SHAPES
from kogtune.engine.model.families import read_spec
from kogtune.engine.parallel.placement import Placement
from kogtune.probes.results import Skipped
from kogtune.tuner.search import Search, config_key
from kogtune.tuner.space import Space, hopper_space
from tests.support import recorded

H100, PROBES = recorded.probe("h100").device, recorded.probe("h100").found
NO_PROBES = replace(PROBES, **dict.fromkeys(("bandwidth", "latency", "exchange"), Skipped("none")))
LENGTHS = 1, 5, 10, 25
RANDOM_SEARCHES = 1000


def placement_of(shape, device=H100):
    return Placement(read_spec(SHAPES[shape]), (device,), 160, 80 << 30)


class Grid:
    def __init__(self, shape):
        timed = json.loads((recorded.DATA / f"grid-{shape}.json").read_text())
        self.placement, self.context = placement_of(shape), timed["context"]
        self.default = asdict(HopperBackend.default_config(self.placement))
        self.speeds = {
            config_key(self.default | dict(zip(timed["columns"][:-1], row, strict=True))): speed
            for *row, speed in timed["rows"]
        }

    def space(self, probes=PROBES):
        """Restrict the tuner's space to the configs that were recorded."""
        space, seen = hopper_space(self.placement, probes, self.context), set().union(*self.speeds)
        choices = {
            name: tuple(value for value in values if (name, value) in seen) for name, values in space.choices.items()
        }
        return Space(choices, space.seeds, lambda config: config_key(config) in self.speeds)

    def replay(self, search, count, batch=4, fails=lambda config: False):
        trials = []
        while configs := search.ask(min(batch, count - len(trials))):
            for config in configs:
                result = ("crashed",) if fails(config) else ("ok", self.speeds[config_key(config)])
                trials.append(Trial(config, self.context, *result))
                search.tell(trials[-1])
        return trials


def compare(grid, searches):
    """Return how far the seeded and the random search fall short of the best, after each number of trials."""
    every = list(grid.speeds.values())
    seeded = [
        [trial.tokens_per_s for trial in grid.replay(Search(grid.space(), seed=seed), max(LENGTHS), batch=12)]
        for seed in range(searches)
    ]
    at_random = [random.Random(seed).sample(every, max(LENGTHS)) for seed in range(RANDOM_SEARCHES)]
    return [
        {length: [1 - max(run[:length]) / max(every) for run in runs] for length in LENGTHS}
        for runs in (seeded, at_random)
    ]


if __name__ == "__main__":
    for shape in ("llama-3.2-1b", "qwen3-0.6b"):
        for name, shortfalls in zip(("seeded", "random"), compare(Grid(shape), searches=20), strict=True):
            cells = (f"{length}: {mean(runs):.1%} (worst {max(runs):.1%})" for length, runs in shortfalls.items())
            print(shape, name, *cells, sep="  ")
