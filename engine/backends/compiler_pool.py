"""Compiles kernels in parallel processes, into Triton's disk cache. The processes need neither torch nor a GPU."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from kogtune.engine.worker import Crashed, Hung, Worker
from kogtune.kernels.common.build import Build

_TIMEOUT_S = 120


def _compile(build: Build) -> None:
    build.compile()


def _set_up() -> Callable[[Build], None]:
    return _compile


class CompilerPool:
    def __init__(self, count: int) -> None:
        self._workers = [Worker(_set_up) for _ in range(count)]
        self._threads = ThreadPoolExecutor(count)

    def compile(self, builds: Sequence[Build]) -> list[str | None]:
        """Compile up to `count` builds at once. Return each one's error, or None if it compiled."""

        def attempt(worker: Worker[[Build], None], build: Build) -> str | None:
            try:
                worker.call(_TIMEOUT_S, build)
            except (Crashed, Hung) as error:
                return str(error)
            return None

        return list(self._threads.map(attempt, self._workers, builds))

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        self._threads.shutdown()
