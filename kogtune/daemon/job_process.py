"""Work that needs torch, in a process that ends with it. So the daemon stays small, and holds no GPU memory."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal, Self

from kogtune.engine.worker import Crashed, Worker

_NICENESS = 10


@dataclass(frozen=True)
class Done:
    result: Literal["probed", "promoted", "kept"]
    detail: str


@dataclass(frozen=True)
class Void:
    """Something else used the device, so the trial under way says nothing."""

    reason: str


class JobProcess:
    """Calls a function of this package, such as "jobs.tune". It is named, as importing it would bring in torch."""

    def __init__(self, timeout_s: float, function: str, *arguments: object) -> None:
        self._timeout_s, self._deadline = timeout_s, time.monotonic() + timeout_s
        self._worker = Worker(_set_up)
        self._worker.submit(function, *arguments)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self._worker.close()

    def fileno(self) -> int:
        """Readable once `result` wouldn't wait."""
        return self._worker.fileno()

    def check_deadline(self) -> None:
        if time.monotonic() > self._deadline:
            raise Crashed(f"it didn't end in {self._timeout_s:.0f} s")

    def result(self) -> Any:
        """Raises Crashed if the function raised."""
        return self._worker.result(timeout_s=0)


def _set_up() -> Callable[..., Any]:
    os.nice(_NICENESS)
    return _call


def _call(function: str, *arguments: object) -> Any:
    module, name = function.split(".")
    return getattr(import_module(f"{__package__}.{module}"), name)(*arguments)
