import gc
from pathlib import Path

import pytest
import triton
from filelock import FileLock

from kogtune.engine.backends import interpreter
from kogtune.engine.worker import Worker
from kogtune.kernels.portable.build import interpreter_entry
from tests.kernels.builds import BUILDS


@pytest.fixture
def compiled(request):
    """`compiled(build)` returns the compiled kernel. Only a slow test may ask for a build that isn't in BUILDS."""

    def compile_once(build):
        name = next((name for name, listed in BUILDS.items() if listed == build), None)
        if name is None:
            assert request.node.get_closest_marker("slow"), "use a build from BUILDS, or mark the test slow"
            return build.compile()
        # The first xdist worker compiles. The others wait here, and then find the kernel in Triton's cache on disk.
        with FileLock(Path(triton.knobs.cache.dir) / f"kogtune-{name}.lock"):
            return build.compile()

    return compile_once


@pytest.fixture(scope="module")
def idle_ctas():
    """The CTAs' processes that earlier tests left idle. Starting one costs as much as several of its steps."""
    workers = []
    yield workers
    for worker in workers:
        worker.close()


@pytest.fixture
def in_interpreter(loaded, idle_ctas, monkeypatch):
    """`in_interpreter(folder, ranks, key=value)` returns a portable backend on the CPU. Later tests reuse its CTAs."""
    reusable, launchers = [], []

    def worker_for(entry):
        if entry is not interpreter_entry:  # it is sabotaged
            return Worker(entry)
        reusable.append(idle_ctas.pop() if idle_ctas else Worker(entry))
        return reusable[-1]

    def load(folder, ranks=1, **changes):
        kernel = loaded(folder, "portable", ["cpu"] * ranks, **changes)
        launchers.append(kernel._launcher)
        return kernel

    monkeypatch.setattr(interpreter, "Worker", worker_for)
    yield load
    while launchers:
        launchers[-1].interrupt()  # ends any CTA that is still running
        workers = launchers.pop()._workers
        idle_ctas.extend(worker for worker in workers if worker in reusable)
        workers[:] = [worker for worker in workers if worker not in reusable]
    gc.collect()  # ends the other processes
