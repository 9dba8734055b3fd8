"""Runs the portable kernel on a CPU, in Triton's interpreter. Each CTA is a process, and they share memory."""

import os
import weakref
from collections.abc import Sequence
from itertools import product
from math import prod
from multiprocessing import connection
from typing import Any

import torch
from torch import Tensor

from kogtune.engine.backends.launcher import Launcher
from kogtune.engine.worker import Crashed, Worker
from kogtune.kernels.common.build import Build
from kogtune.kernels.interpreter import SharedAddress
from kogtune.kernels.portable.build import interpreter_entry
from kogtune.probes.results import Skipped


class InterpreterLauncher(Launcher):
    default_timeout_ms = 120_000  # one phase of a real model takes seconds

    def __init__(self, ranks: int) -> None:
        self._ranks = ranks
        self._workers: list[Worker[..., None]] = []
        self._running: list[Worker[..., None]] = []
        self._timeout_s = 0.0
        weakref.finalize(self, _stop, self._workers)
        weakref.finalize(self, _stop, self._running)  # so that nothing waits for a killed CTA at exit

    def place(self, tensor: Tensor, device: torch.device) -> Tensor:
        span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
        return self.empty((span,), tensor.dtype, device).as_strided(tensor.shape, tensor.stride()).copy_(tensor)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | None) -> Tensor:
        # Unlike /dev/shm, an anonymous file is not capped in a container, and no crash leaves it behind.
        file = os.memfd_create("kogtune")
        tensor = torch.from_file(f"/proc/{os.getpid()}/fd/{file}", shared=True, size=prod(shape), dtype=dtype)
        weakref.finalize(tensor.untyped_storage(), os.close, file)
        return tensor.view(shape)

    def map_pages(self, pages: Tensor) -> Skipped:
        return Skipped("the interpreter has no chiplets")

    def prepare(self, build: Build) -> None:
        """Start every CTA's process and wait for all of them, or the first CTA would time out waiting for the last."""
        ctas = self._ranks * build.plan.grid_size
        self._workers.extend(Worker(interpreter_entry) for _ in range(len(self._workers), ctas))
        for child in [worker.start() for worker in self._workers[:ctas]]:
            child.await_ready()

    def start(self, build: Build, arguments: Sequence[tuple[Any, ...]], timeout_ms: int) -> None:
        self.prepare(build)  # replaces any process that the last launch killed
        self._timeout_s = timeout_ms / 1e3
        ctas = product(map(_addresses, arguments), range(build.plan.grid_size))
        for worker, (addresses, cta) in zip(self._workers, ctas, strict=False):
            self._running.append(worker)
            worker.submit(build, addresses, cta)

    def has_ended(self) -> bool:
        if self._running and not self._finished(timeout_s=0):
            return False
        self.wait()
        return True

    def wait(self) -> None:
        """Wait for the CTAs, which normally end together. If none ends within the timeout, kill the rest."""
        try:
            while self._running and (finished := self._finished(self._timeout_s)):
                self._running.remove(finished[0])
                finished[0].result(timeout_s=0)
        except Crashed as error:
            raise RuntimeError(f"a CTA's process failed: {error}") from None
        finally:
            self.interrupt()

    def interrupt(self) -> None:
        _stop(self._running)

    def _finished(self, timeout_s: float) -> list[Worker[..., None]]:
        ready = connection.wait([worker.fileno() for worker in self._running], timeout_s)
        return [worker for worker in self._running if worker.fileno() in ready]


def _addresses(value: Any) -> Any:
    """Replace each tensor in a launch's arguments with its address in shared memory."""
    if isinstance(value, Tensor):
        return SharedAddress(str(value.untyped_storage().filename), int(value.storage_offset()) * value.element_size())
    if isinstance(value, tuple):
        return tuple(map(_addresses, value))
    return value


def _stop(workers: list[Worker[..., None]]) -> None:
    while workers:
        workers.pop().stop()
