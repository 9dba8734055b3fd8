"""Records tests/data on a Hopper GPU, so that the locality analysis and the search can be tested without one.

kogtune probe --json > tests/data/probe-h100.json
python -m tests.record atomics tests/data/atomics-h100.npz
python -m tests.record grid qwen3-0.6b > tests/data/grid-qwen3-0.6b.json
"""

import json
import sys
from dataclasses import asdict
from functools import partial
from itertools import product

import numpy as np

from kogtune.bench.workload import Workload
from kogtune.engine.backends.hopper import HopperBackend
from kogtune.engine.loader.target import Options, resolve
from kogtune.kernels.hopper.config import HopperConfig
from kogtune.probes.gpu import locality
from kogtune.probes.gpu.harness import Gpu
from kogtune.probes.identity import identify
from kogtune.tuner.executor import LocalExecutor
from kogtune.tuner.trial import TrialRunner

WORKLOAD, BATCH, ADDRESSES = Workload(32, 48), 15, 256
GRID = {
    "tile_width": (1024, 2048),
    "copy_kib": (8, 16),
    "in_flight_kib": (16, 24, 32, 48),
    "catch_up_kib": (32, 48, 64),
    "protocol": ("tagged", "counter"),
    "copies": (1, 2),
}


def atomics(path):
    timings = locality.scan(Gpu(identify("cuda:0")))
    cycles = timings.cycles[:, :, :ADDRESSES].round().clip(0, 65535).astype(np.uint16)
    np.savez_compressed(path, cycles=cycles, sites=timings.sites, stride_bytes=timings.stride_bytes)


def grid(shape):
    options = Options(f"shape:{shape}", max_context=WORKLOAD.context)
    placement = resolve(options).placement
    default = asdict(HopperBackend.default_config(placement))
    every = (default | dict(zip(GRID, values, strict=True)) for values in product(*GRID.values()))
    configs = [config for config in every if HopperBackend.is_legal(config, placement)]

    def build(config):
        return HopperBackend.build(HopperConfig(**config), placement)

    with LocalExecutor(partial(TrialRunner, options, WORKLOAD), build, WORKLOAD.context, 30, BATCH) as executor:
        trials = [
            trial for at in range(0, len(configs), BATCH) for trial in executor.try_batch(configs[at : at + BATCH])
        ]
    header = {"shape": shape, "context": WORKLOAD.context, "columns": [*GRID, "tokens_per_s"]}
    rows = ([*(trial.config[name] for name in GRID), round(trial.tokens_per_s or 0, 1)] for trial in trials)
    print(json.dumps(header)[:-1] + ', "rows": [\n' + ",\n".join(map(json.dumps, rows)) + "\n]}")


if __name__ == "__main__":
    {"atomics": atomics, "grid": grid}[sys.argv[1]](sys.argv[2])
