"""Times vLLM on rows of the table, for `python -m tests.benchmarks.decode --vllm PYTHON`.

vLLM gets each shape's dimensions and dummy weights. An engine takes one to four minutes to start, so as many as fit the
card start side by side, and are then timed in turn.
"""

import json
import os
import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from kogtune.engine.kvcache.cache import bytes_per_position
from kogtune.engine.loader.shapes import SHAPES
from kogtune.engine.loader.target import resolve

WORKER = Path(__file__).with_name("vllm_worker.py")
SPARE_BYTES = 3 * 10**9  # an engine's CUDA context, activations and graphs
CACHE_MARGIN = 1.5  # vLLM rounds a sequence up to whole blocks, and would preempt one that didn't fit
ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",  # as vLLM sets for its own worker processes
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # greedy decoding doesn't use it, so FlashInfer needn't be installed
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # a second process is slower for small models
}


@dataclass(frozen=True)
class Model:
    """A shape in one weight format, with the rows that one engine times."""

    config: dict
    quantize: str | None
    rows: list[dict]
    weight_bytes: int
    cache_bytes: int

    @property
    def memory_bytes(self):
        return self.weight_bytes + self.cache_bytes + SPARE_BYTES


def model_for(rows):
    spec = resolve(replace(rows[0].options, backend="torch"), check_memory=False).placement.spec
    position_bytes, state_bytes = bytes_per_position(spec, 2), spec.dims.state_bytes(2)
    cached = max(row.requests * (row.workload.context * position_bytes + state_bytes) for row in rows)
    return Model(
        config=dict(SHAPES[rows[0].shape]),
        quantize=rows[0].quantize,
        rows=[{"name": it.work, "requests": it.requests, **asdict(it.workload)} for it in rows],
        weight_bytes=spec.weight_bytes,
        cache_bytes=int(CACHE_MARGIN * cached) + 2**28,
    )


def models_for(rows):
    """Return the engines that the rows need. Rows that differ only in kogtune's backend are timed once."""
    by_weights = defaultdict(dict)
    for row in rows:
        by_weights[row.shape, row.quantize][row.work] = row
    return [model_for(list(each.values())) for each in by_weights.values()]


def in_groups(models, card_bytes):
    """Pack the models, largest first, into groups that fit the card."""
    groups = []
    for model in sorted(models, key=lambda model: -model.memory_bytes):
        fitting = (it for it in groups if sum(other.memory_bytes for other in (*it, model)) <= card_bytes)
        if (group := next(fitting, None)) is None:
            groups.append(group := [])
        group.append(model)
    return groups


@contextmanager
def worker(python):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([python, "-P", WORKER], env=ENVIRONMENT | os.environ, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def start(models, workers):
    """Start the engines side by side, and return the workers whose engines did start."""
    for model, process in zip(models, workers, strict=True):
        with suppress(BrokenPipeError):  # it couldn't import vLLM, and has said so
            os.write(process.stdin.fileno(), json.dumps(asdict(model)).encode() + b"\n")
    return [process for process in workers if process.stdout.readline()]


def finish(process):
    """Have a worker time its rows, and wait until it has freed its memory."""
    print(file=process.stdin, flush=True)
    answer = process.stdout.readline()
    process.kill()
    process.wait()
    return json.loads(answer or "{}")


def vllm_speeds(python, rows, card_bytes):
    """Return the tokens/s for each `Row.work`. If an engine fails, its rows are missing and stderr has the reason."""
    groups, speeds = in_groups(models_for(rows), card_bytes), {}
    with ExitStack() as stack:
        workers = [[stack.enter_context(worker(python)) for _ in group] for group in groups]  # they import meanwhile
        for group, its_workers in zip(groups, workers, strict=True):
            for process in start(group, its_workers):
                speeds |= finish(process)
    if not speeds:
        sys.exit(f"vLLM timed no row. Does {python} have it installed?")
    return speeds
