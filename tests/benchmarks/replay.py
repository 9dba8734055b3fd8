"""Replays the search on the grids of configs that record.py timed on an H100.

`python -m tests.benchmarks.replay` compares it with a search that has no experience, and with a random one. A grid's
search learns from the other shapes' grids and shipped tunings, and never from its own shape's.
"""

import random
from dataclasses import asdict, replace
from functools import partial
from statistics import median
from types import SimpleNamespace

from kogtune.db.bundle import shipped_tunings
from kogtune.db.records import Trial
from kogtune.db.shipped_trials import FOLDER, read_grid, shipped_trials
from kogtune.engine.backends.hopper import HopperBackend
from kogtune.engine.loader.shapes import SHAPES
from kogtune.engine.model.families import read_spec
from kogtune.engine.parallel.placement import Placement
from kogtune.probes.results import Skipped
from kogtune.tuner.experience import gather
from kogtune.tuner.prediction import predicted_speed
from kogtune.tuner.search import Search, config_key
from kogtune.tuner.space import Space, hopper_space
from tests.support import recorded

H100, PROBES = recorded.probe("h100").device, recorded.probe("h100").found
NO_PROBES = replace(PROBES, **dict.fromkeys(("bandwidth", "latency", "exchange"), Skipped("none")))
RECORDED = sorted(path.stem for path in FOLDER.glob("*.json"))
LENGTHS, BATCHES = (1, 4, 12, 24), (12, 4)
NOT_RECORDED = {"preload": False}  # no grid has timings with preloading
NOISE = 0.002  # of a timing. The search sees it, but is judged by the recorded speed of the config that it would pick.
SEARCHES, RANDOM_SEARCHES = 9, 1001


def placement_of(shape, device=H100):
    return Placement(read_spec(SHAPES[shape]), (device,), 160, 80 << 30)


class Grid:
    def __init__(self, shape):
        self.key, trials = read_grid(FOLDER / f"{shape}.json")
        self.placement, self.context = placement_of(shape), trials[0].context
        self.default = asdict(HopperBackend.default_config(self.placement)) | NOT_RECORDED
        self.speeds = {config_key(trial.config): trial.tokens_per_s for trial in trials}

    def space(self, probes=PROBES):
        """Restrict the tuner's space to the configs that were recorded."""
        space, seen = hopper_space(self.placement, probes, self.context), set().union(*self.speeds)
        choices = {
            name: tuple(value for value in values if (name, value) in seen) for name, values in space.choices.items()
        }
        seeds = tuple({config_key(it): it for it in (seed | NOT_RECORDED for seed in space.seeds)}.values())
        return Space(choices, seeds, lambda config: config_key(config) in self.speeds)

    def search(self, learns=True, seed=0):
        """Return the search that `tune` would make if kogtune shipped nothing for this shape, in any format."""
        own = self.key.model.removesuffix("}")
        trials = [(key, tried) for key, tried in shipped_trials().items() if not key.model.startswith(own)]
        winners = [tuning for tuning in shipped_tunings() if not tuning.key.model.startswith(own)]
        experience = gather(self.key, self.context, trials, winners) if learns else None
        target = SimpleNamespace(backend=HopperBackend, placement=self.placement, tuned_batch=1)
        return Search(self.space(), (), experience, partial(predicted_speed, target, PROBES, self.context), seed)

    def replay(self, search, count, batch=4, fails=lambda config: False, noise=lambda: 1):
        trials = []
        while configs := search.ask(min(batch, count - len(trials))):
            for config in configs:
                result = ("crashed",) if fails(config) else ("ok", self.speeds[config_key(config)] * noise())
                trials.append(Trial(config, self.context, *result))
                search.tell(trials[-1])
        return trials

    def shortfall(self, trials):
        """Return how far the config with the fastest of these trials is from the grid's best."""
        picked = max(trials, key=lambda trial: trial.tokens_per_s)
        return 1 - self.speeds[config_key(picked.config)] / max(self.speeds.values())


def searched(grid, learns, batch, seed, count=LENGTHS[-1]):
    return grid.replay(grid.search(learns, seed), count, batch, noise=partial(random.Random(seed).gauss, 1, NOISE))


def at_random(grid, seed):
    drawn = random.Random(seed).sample(list(grid.speeds.items()), LENGTHS[-1])
    return [Trial(dict(config), grid.context, "ok", speed) for config, speed in drawn]


if __name__ == "__main__":
    for shape in RECORDED:
        grid = Grid(shape)
        runs = {
            f"{name}, batches of {batch}": [searched(grid, learns, batch, seed) for seed in range(SEARCHES)]
            for name, learns in (("learning", True), ("no experience", False))
            for batch in BATCHES
        } | {"random": [at_random(grid, seed) for seed in range(RANDOM_SEARCHES)]}
        for name, searches in runs.items():
            cells = (f"{length}: {median(grid.shortfall(it[:length]) for it in searches):.2%}" for length in LENGTHS)
            print(f"{shape:13} {name:29}", *cells, sep="  ", flush=True)
