"""How long the store's commands take on large inputs, start-up included. It uses stores of its own, and prints JSON.

python -m tests.benchmarks.store
"""

import json
import random
import statistics
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from kogtune.db import bundle
from kogtune.db.store import Store
from kogtune.kernels.hopper.config import CHOICES

RUNS, KEYS, TRIALS_PER_KEY = 5, 400, 270
SHIPPED = bundle.read(bundle.SHIPPED)


def tunings(count):
    """Copy the shipped tunings, giving each copy its own model key."""
    for number in range(count):
        tuning = SHIPPED.tunings[number % len(SHIPPED.tunings)]
        model = json.dumps(json.loads(tuning.key.model) | {"vocab": 1000 + number})
        yield replace(tuning, key=replace(tuning.key, model=model), origin="tuned")


def trial_rows(tuning, chance):
    """Make trials that each differ from the winner in one to three parameters, as a search's do."""
    for _ in range(TRIALS_PER_KEY):
        changed = {name: chance.choice(CHOICES[name]) for name in chance.sample(list(CHOICES), chance.randint(1, 3))}
        speed = tuning.tokens_per_s * chance.uniform(0.7, 1)
        trial = {"context": tuning.context, "outcome": "ok", "tokens_per_s": speed, "detail": ""}
        yield vars(tuning.key) | trial | {"config": json.dumps({**tuning.config, **changed})}


def seconds(commands):
    times = []
    for command in commands:
        started = time.perf_counter()
        subprocess.run([sys.executable, "-m", "kogtune", *command], check=True, stdout=subprocess.DEVNULL)
        times.append(round(time.perf_counter() - started, 2))
    return {"median_s": statistics.median(times), "range_s": [min(times), max(times)]}


def time_import(folder, probes):
    file = folder / f"{len(probes)}.parquet"
    file.write_bytes(bundle.pack(bundle.Bundle(probes, list(tunings(bundle.MAX_ROWS - len(probes))))))
    return seconds(["import", file, "--db", f"{file}.{run}.duckdb"] for run in range(RUNS))


def time_report(folder):
    store, winners, chance = Store(folder / "years.duckdb"), list(tunings(KEYS)), random.Random(0)
    store.import_rows([], winners)
    store._insert("trials", *(row for tuning in winners for row in trial_rows(tuning, chance)))
    return seconds([["report", "-o", folder / "report.html", "--db", store.path]] * RUNS)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        found = {
            "import_tunings": time_import(Path(scratch), []),
            "import_with_probes": time_import(Path(scratch), SHIPPED.probes),
            "report": time_report(Path(scratch)),
        }
    print(json.dumps(found))
