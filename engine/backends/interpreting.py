"""The portable kernel on a CPU: a process for each program, in Triton's interpreter, over shared memory."""

import os
import weakref
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from math import prod
from typing import Any

import torch
from torch import Tensor

from kogtune.engine.backends.launching import Launcher
from kogtune.engine.worker import Worker
from kogtune.kernels.common.build import Build
from kogtune.kernels.interpreter import SharedAddress
from kogtune.kernels.portable.build import interpreter_entry
from kogtune.kernels.portable.config import INTERPRETER_CARD


class InterpreterLauncher(Launcher):
    default_timeout_ms = 120_000  # one phase of a real model takes seconds

    def __init__(self) -> None:
        self._workers: list[Worker[..., None]] = []
        self._threads = ThreadPoolExecutor(INTERPRETER_CARD.sm_count)
        self._running: dict[Future[None], Worker[..., None]] = {}
        self._timeout_s = 0.0
        weakref.finalize(self, _close, self._workers)

    def place(self, tensor: Tensor) -> Tensor:
        span = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)) + 1
        return self.empty((span,), tensor.dtype).as_strided(tensor.shape, tensor.stride()).copy_(tensor)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, watched: bool = False) -> Tensor:
        # Unlike /dev/shm, an anonymous file is not capped in a container, and no crash leaves it behind.
        file = os.memfd_create("kogtune")
        tensor = torch.from_file(f"/proc/{os.getpid()}/fd/{file}", shared=True, size=prod(shape), dtype=dtype)
        weakref.finalize(tensor.untyped_storage(), os.close, file)
        return tensor.view(shape)

    def prepare(self, build: Build) -> None:
        """All are ready before any starts, or the first would time out waiting for the last."""
        programs = build.plan.programs
        self._workers.extend(Worker(interpreter_entry) for _ in range(len(self._workers), programs))
        for child in [worker.start() for worker in self._workers[:programs]]:
            child.await_ready()

    def start(self, build: Build, arguments: tuple[Any, ...]) -> None:
        self.prepare(build)  # replaces any that the last launch lost
        *_, timeout_ms = arguments
        self._timeout_s, addresses = timeout_ms / 1e3, _addresses(arguments)
        self._running = {
            self._threads.submit(worker.call, None, build, addresses, program): worker
            for program, worker in enumerate(self._workers[: build.plan.programs])
        }

    def has_ended(self) -> bool:
        if self._running and not any(program.done() for program in self._running):
            return False
        self.wait()
        return True

    def wait(self) -> None:
        """Programs end together. One that outlasts the first by the timeout is stuck, and is killed."""
        running, self._running = self._running, {}
        try:
            first, _ = wait(running, return_when=FIRST_COMPLETED)
            failure = next(filter(None, (program.exception() for program in first)), None)
            if failure:
                raise RuntimeError(f"a program's process failed: {failure}")
            wait(running, self._timeout_s)
        finally:
            for program, worker in running.items():
                if not program.done():
                    worker.stop()
            wait(running)


def _addresses(value: Any) -> Any:
    if isinstance(value, Tensor):
        return SharedAddress(str(value.untyped_storage().filename), int(value.storage_offset()) * value.element_size())
    if isinstance(value, tuple):
        return tuple(map(_addresses, value))
    return value


def _close(workers: list[Worker[..., None]]) -> None:
    for worker in workers:
        worker.close()
