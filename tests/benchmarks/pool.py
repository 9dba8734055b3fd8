"""Times a search by 1 and by 8 workers, which replay a recorded grid and sleep for as long as real ones would work.

It covers the pool and the search, but not Ray's transport, loading the model or the confirmation.
"""

import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

from kogtune.db.records import Trial
from kogtune.tuner.pool import Pool, Site
from kogtune.tuner.search import config_key
from tests.benchmarks.replay import Grid

COMPILE_S, TRIAL_S = 12, 0.5  # with these, 60 trials on one worker take about as long as a small model's on an H100
SHAPE, WORKERS, LENGTHS = "qwen3-0.6b", (1, 8), (60, 150)


class Replayed:
    batch_size = 12

    def __init__(self, grid):
        self._grid = grid

    def try_batch(self, batch):
        time.sleep(COMPILE_S)
        yield from map(self.run, batch)

    def run(self, config):
        time.sleep(TRIAL_S)
        return Trial(config, self._grid.context, "ok", self._grid.speeds[config_key(config)])


def measure(grid, workers, trials):
    """Return the search's seconds, and how far its best falls short of the grid's."""
    search, started = grid.search(), time.monotonic()
    with Pool([Site(str(it), (), nullcontext(Replayed(grid))) for it in range(workers)], grid.default) as pool:
        for trial in pool.search(search.ask, trials, lambda: math.inf):
            search.tell(trial)
    return time.monotonic() - started, 1 - search.best_trials(1)[0].tokens_per_s / max(grid.speeds.values())


if __name__ == "__main__":
    grid, cases = Grid(SHAPE), [(workers, trials) for trials in LENGTHS for workers in WORKERS]
    with ThreadPoolExecutor(len(cases)) as threads:
        for (workers, trials), (seconds, shortfall) in zip(
            cases, threads.map(lambda it: measure(grid, *it), cases), strict=True
        ):
            print(f"{trials} trials, {workers} workers: {seconds:.1f} s, {shortfall:.1%} short of the best", flush=True)
