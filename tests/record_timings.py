"""Records tests/data/timings.json on a Hopper GPU: every config of a grid, for replaying the search without one.

python tests/record_timings.py > tests/data/timings.json
"""

import json
from dataclasses import asdict
from functools import partial
from itertools import product

from kogtune.engine.backends.hopper import HopperBackend
from kogtune.engine.target import Options, resolve
from kogtune.kernels.hopper.config import HopperConfig
from kogtune.probes.measure import measure
from kogtune.tuner.lab import Lab
from kogtune.tuner.trial import Rig
from kogtune.workload import Workload

MODEL, WORKLOAD, BATCH = "shape:llama-3.2-1b", Workload(32, 48), 15
GRID = {
    "tile_width": (1024, 2048),
    "copy_kib": (8, 16),
    "in_flight_kib": (16, 24, 32, 48),
    "catch_up_kib": (32, 48, 64),
    "evict_first": (False, True),
    "protocol": ("tagged", "counter"),
}

if __name__ == "__main__":
    options = Options(MODEL, max_context=WORKLOAD.context)
    placement = resolve(options).placement
    default = asdict(HopperBackend.default_config(placement))
    grid = (default | dict(zip(GRID, values, strict=True)) for values in product(*GRID.values()))
    configs = [config for config in grid if HopperBackend.is_legal(config, placement)]
    probes = measure(placement.device).to_json(placement.device) | {"uuid": ""}

    def build(config):
        return HopperBackend.build(HopperConfig(**config), placement)

    with Lab(partial(Rig, options, WORKLOAD), build, WORKLOAD.context, 30, BATCH) as lab:
        trials = [trial for at in range(0, len(configs), BATCH) for trial in lab.try_batch(configs[at : at + BATCH])]
    header = {"model": MODEL, "context": WORKLOAD.context, "probes": probes, "columns": [*GRID, "tokens_per_s"]}
    rows = ([*(trial.config[name] for name in GRID), round(trial.tokens_per_s or 0, 1)] for trial in trials)
    print(json.dumps(header)[:-1] + ', "rows": [\n' + ",\n".join(map(json.dumps, rows)) + "\n]}")
