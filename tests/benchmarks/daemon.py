"""What the daemon costs a host. Each benchmark uses a store of its own, and prints JSON.

python -m tests.benchmarks.daemon take-back MODEL   # on a GPU: requests during a job, against those with no job
python -m tests.benchmarks.daemon idle MODEL        # processor and memory with nothing to do, and while it waits
python -m tests.benchmarks.daemon cycles MODEL      # memory and open files over 100,000 cycles
"""

import json
import os
import random
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from kogtune.daemon.loop import Daemon
from kogtune.daemon.settings import Settings
from kogtune.db.store import Store
from kogtune.engine.tuning import usage_reports
from kogtune.engine.tuning.device_locks import DeviceLocks, LockKind
from tests.support.daemons import daemon

ROUNDS, IDLE_S, CYCLES = 3, 30, 100_000


def always_due(folder, model):
    config = folder / "daemon.toml"
    config.write_text(f'models = [{json.dumps(model)}]\nmax_age = 1\nquiet = 0.25\ntrials = 10000\nbudget = "1h"\n')
    return config


def take_back(folder, model):
    import torch

    from kogtune import Engine

    engine, speck = Engine(model, max_context=4096), torch.zeros(1, device="cuda")

    def request():
        started = time.perf_counter()
        stream = engine.stream(random.choices(range(1000), k=32), 128, ignore_end=True)
        next(stream)
        first_token_ms = (time.perf_counter() - started) * 1e3
        figures = {"first_token_ms": round(first_token_ms, 1), "tokens_per_s": round(stream.reply().tokens_per_s, 1)}
        print(figures, file=sys.stderr)
        return figures

    def is_kept_waiting():
        """Detect another process's kernel by whether ours has to wait for a time slice."""
        started = time.perf_counter()
        speck.add_(1).item()
        return time.perf_counter() - started > 0.001

    def after_a_pause():
        time.sleep(1)
        return request()

    request()
    found = {"alone": [after_a_pause() for _ in range(ROUNDS)], "in_a_trial": [], "the_next": [], "at_random": []}
    host, chance = DeviceLocks(Store().folder), random.Random(0)
    with daemon("--config", always_due(folder, model)) as running:
        for _ in range(ROUNDS):
            running.until(lambda: host.shows(LockKind.JOB) and running.status().doing.startswith("tune"))
            before = Store().stamp()
            running.until(lambda before=before: len(running.workers()) > 1 and Store().stamp() != before)
            before = Store().stamp()
            running.until(lambda before=before: Store().stamp() != before)  # a trial has ended, so more follow
            running.until(lambda: all(is_kept_waiting() for _ in range(3)), period_s=0.005)
            found["in_a_trial"].append(request())
            found["the_next"].append(request())
            running.until(lambda: not host.shows(LockKind.JOB))
        for _ in range(ROUNDS):
            running.until(lambda: host.shows(LockKind.JOB))
            time.sleep(chance.uniform(0, 6))
            found["at_random"].append(request())
            running.until(lambda: not host.shows(LockKind.JOB))
        return found | {"jobs": running.status().jobs}


def idle(folder, model):
    def cost(running, state):
        waiting = running.until_all(state).items[-1].waiting
        process = psutil.Process(running.process.pid)
        process.cpu_percent()
        time.sleep(IDLE_S)
        figures = {"core_percent": process.cpu_percent(), "resident_mb": round(process.memory_info().rss / 1e6, 1)}
        return figures | {"workers": len(running.workers()), "gpu_processes": gpu_processes(), "waiting": waiting}

    with daemon("--model", model, "--trials", 1, "--metrics-port", 19465) as running:
        found = {"nothing_due": cost(running, "ok")}
    # On a GPU this is an unknown process, which the daemon keeps polling. On a CPU it is an engine that is loading.
    holds = (
        "import torch; torch.zeros(1, device='cuda') if torch.cuda.is_available() else 0; print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", holds], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        host = DeviceLocks(Store().folder)
        if not gpu_processes():
            host.show(LockKind.BUSY)
        with daemon("--config", always_due(folder, model)) as running:
            found["waiting"] = cost(running, "waiting")
        other.kill()
    return found


def gpu_processes():
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return None
    return len(pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(0)))


def cycles(_folder, model):
    """Run cycles with no pause. An engine writes a usage report in each, and is busy in every other, so a job waits."""
    process, store, found = psutil.Process(), Store(), {}
    report = usage_reports.UsageReport(
        model=model, uuids=("cpu",), backend="torch", dtype="bfloat16", max_context=64, spare_bytes=0, samples={}
    )
    engine = DeviceLocks(store.folder, "cpu")
    engine.register_engine()
    with Daemon(store, lambda: Settings(quiet=1e6)) as running:
        for number in range(1, CYCLES + 1):
            sample = usage_reports.Sample(at=time.time(), position=32, config={}, tokens_per_s=number)
            usage_reports.write(store.folder, report.model_copy(update={"samples": {"1k": (sample,)}}))
            with engine.busy() if number % 2 else nullcontext():
                running.cycle()
            if number in (1000, 10_000, 50_000, CYCLES):
                found[number] = {"resident_mb": round(process.memory_info().rss / 1e6, 1), "files": process.num_fds()}
    return found


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        os.environ["KOGTUNE_DB"] = f"{scratch}/store.duckdb"
        benchmark = {"take-back": take_back, "idle": idle, "cycles": cycles}[sys.argv[1]]
        print(json.dumps(benchmark(Path(scratch), sys.argv[2])))
