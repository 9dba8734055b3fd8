"""Records on a Hopper GPU what the locality analysis is tested on, and the grids that a search learns from.

kogtune probe --json > tests/data/probe-h100.json
python -m tests.record atomics tests/data/atomics-h100.npz
python -m tests.record grid qwen3-0.6b > db/grids/qwen3-0.6b.json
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
RUNS = 5  # a small model's reply takes 12 ms, so one stall of the host would make a false best
COPY_GRID = {
    "tile_width": (1024, 2048),
    "copy_kib": (8, 16),
    "in_flight_kib": (16, 24, 32, 48),
    "catch_up_kib": (32, 48, 64),
    "protocol": ("tagged", "counter"),
    "copies": (1, 2),
}
LANE_GRID = {
    "tile_width": (1024, 2048),
    "warps": (4, 8),
    "programs": (128, 132),
    "keys_per_thread": (4, 8),
    "in_flight_kib": (16, 32, 48),
    "catch_up_kib": (48, 64),
    "copies": (1, 2),
}
GRIDS = {"llama-3.2-1b": COPY_GRID, "qwen3-0.6b": COPY_GRID, "smollm2-135m": LANE_GRID, "qwen3-8b": LANE_GRID}


def atomics(path):
    timings = locality.scan(Gpu(identify("cuda:0")))
    cycles = timings.cycles[:, :, :ADDRESSES].round().clip(0, 65535).astype(np.uint16)
    np.savez_compressed(path, cycles=cycles, sites=timings.sites, stride_bytes=timings.stride_bytes)


def grid_options(shape):
    return Options(f"shape:{shape}", max_context=WORKLOAD.context)


def grid_configs(shape, placement):
    default, axes = asdict(HopperBackend.default_config(placement)), GRIDS[shape]
    every = (default | dict(zip(axes, values, strict=True)) for values in product(*axes.values()))
    return [config for config in every if HopperBackend.is_legal(config, placement)]


def grid(shape):
    target = resolve(options := grid_options(shape))
    placement = target.placement
    configs, axes = grid_configs(shape, placement), GRIDS[shape]

    def build(config):
        return HopperBackend.build(HopperConfig(**config), placement)

    with LocalExecutor(partial(TrialRunner, options, WORKLOAD), build, WORKLOAD.context, 30, BATCH) as executor:
        batches = (executor.try_batch(configs[at : at + BATCH]) for at in range(0, len(configs), BATCH))
        trials = [executor.run(it.config, RUNS) for batch in batches for it in batch if it.outcome == "ok"]
    key, default = asdict(target.key(WORKLOAD.context)), asdict(HopperBackend.default_config(placement))
    header = {"key": key, "context": WORKLOAD.context, "config": default, "columns": list(axes)}
    rows = ([*(it.config[name] for name in axes), round(it.tokens_per_s, 1)] for it in trials if it.tokens_per_s)
    print(json.dumps(header)[:-1] + ', "rows": [\n' + ",\n".join(map(json.dumps, rows)) + "\n]}")


if __name__ == "__main__":
    {"atomics": atomics, "grid": grid}[sys.argv[1]](sys.argv[2])
