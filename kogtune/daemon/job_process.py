"""Runs work that needs torch in a short-lived process, so that the daemon stays small and holds no GPU memory."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal, Self

from kogtune.engine.worker import Crashed, Worker

_NICENESS = 10


@dataclass(frozen=True)
class JobResult:
    """The result of a job that ran to its end."""

    result: Literal["probed", "promoted", "kept", "taken", "refused"]
    detail: str


@dataclass(frozen=True)
class Preempted:
    """The result of a job that was stopped early, usually because something else used its device.

    The trial in progress is discarded. The status and the metrics count such jobs as `void`.
    """

    reason: str


class JobProcess:
    """Calls one function of this package, such as "jobs.tune", in a new process at low priority.

    The function is given by name, because importing it here would import torch.
    """

    def __init__(self, timeout_s: float, function: str, *arguments: object) -> None:
        self._timeout_s, self._deadline = timeout_s, time.monotonic() + timeout_s
        self._worker = Worker(_set_up)
        self._worker.submit(function, *arguments)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self._worker.close()

    def fileno(self) -> int:
        """Return a file descriptor that becomes readable when `result` is ready."""
        return self._worker.fileno()

    def check_deadline(self) -> None:
        if time.monotonic() > self._deadline:
            raise Crashed(f"the worker process didn't finish in {self._timeout_s:.0f} s")

    def result(self) -> Any:
        """Return the function's result. Raise Crashed if the function raised or the process died."""
        return self._worker.result(timeout_s=0)


def _set_up() -> Callable[..., Any]:
    os.nice(_NICENESS)
    return _call


def _call(function: str, *arguments: object) -> Any:
    module, name = function.split(".")
    return getattr(import_module(f"{__package__}.{module}"), name)(*arguments)
