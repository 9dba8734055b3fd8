"""Compares a short search's winner with a long one's, on a GPU.

    python -m tests.benchmarks.short_search shape:qwen3-1.7b

Each search is a whole command, with an empty store and an empty Triton cache. The two winners and the default config
are then timed in turn.
"""

import json
import os
import subprocess
import sys
import time
from dataclasses import asdict
from tempfile import TemporaryDirectory

from kogtune.engine.loader.target import Options
from kogtune.tuner.confirm import RETEST_ROUNDS, time_interleaved
from kogtune.tuner.trial import TrialRunner
from kogtune.tuner.workloads import resolve_for_trials, workload_for

SEARCHES = {"short": ["--budget", "40s"], "long": ["--trials", "100", "--budget", "10m"]}


def winner(model, flags):
    with TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "kogtune", "tune", model, *flags, "--db", f"{folder}/store.duckdb", "--json"]
        started = time.monotonic()
        output = subprocess.check_output(command, env=os.environ | {"TRITON_CACHE_DIR": folder})
        result = json.loads(output)
        print(*flags, f"took {time.monotonic() - started:.1f} s for {result['trials']} trials:", result["config"])
    return result["config"]


if __name__ == "__main__":
    [model] = sys.argv[1:]
    configs = {name: winner(model, flags) for name, flags in SEARCHES.items()}
    target = resolve_for_trials(Options(model), None)
    configs["default"] = asdict(target.backend.default_config(target.placement))
    runner = TrialRunner(target.options, workload_for(target, None))
    timed = time_interleaved(list(configs.values()), lambda config: runner(config, 1).tokens_per_s, RETEST_ROUNDS)
    for name, config in configs.items():
        print(f"{name}: {next(it.tokens_per_s for it in timed if it.config == config):,.1f} tokens/s")
