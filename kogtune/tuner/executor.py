"""Runs trials in a worker process, so that a config that crashes or hangs costs only its own trial."""

from collections.abc import Callable, Iterator, Sequence
from typing import Self

from kogtune.db.records import Parameters, Trial
from kogtune.engine.backends.compiler_pool import CompilerPool
from kogtune.engine.worker import Crashed, Hung, Worker
from kogtune.kernels.common.build import Build

SEARCH_RUNS = 2  # two runs are compared, which can reveal a race condition


class LocalExecutor:
    """Compiles configs in parallel, and runs their trials one at a time in a worker process on this host."""

    def __init__(
        self,
        make_runner: Callable[[], Callable[..., Trial]],
        build_for: Callable[[Parameters], Build] | None,
        context: int,
        timeout_s: float,
        batch_size: int,
        precompile: Sequence[Parameters] = (),
    ) -> None:
        """`make_runner` is called in each new worker. `build_for` is None for a backend with nothing to compile.

        The configs in `precompile` are compiled beside the first batch, so that the confirmation needn't wait for them.
        """
        self.batch_size = batch_size
        self._build_for, self._context, self._timeout_s = build_for, context, timeout_s
        self._worker = Worker(make_runner)
        self._compilers = CompilerPool(batch_size + len(precompile))
        self._uncompiled = precompile

    def __enter__(self) -> Self:
        self._worker.start()  # the worker loads the model while the first batch compiles
        return self

    def __exit__(self, *_exception: object) -> None:
        self._worker.close()
        self._compilers.close()

    def try_batch(self, batch: Sequence[Parameters]) -> Iterator[Trial]:
        """Compile up to `batch_size` configs at once, then yield their trials. Each runs only when it is asked for."""
        problems: Sequence[str | None] = [None] * len(batch)
        if self._build_for:
            configs, self._uncompiled = [*batch, *self._uncompiled], ()
            problems = self._compilers.compile(list(map(self._build_for, configs)))[: len(batch)]
        for config, problem in zip(batch, problems, strict=True):
            yield (
                Trial(config, self._context, "uncompilable", detail=problem)
                if problem
                else self.run(config, SEARCH_RUNS)
            )

    def run(self, config: Parameters, runs: int = 1) -> Trial:
        """Run one trial of `runs` timed replies."""
        return self._trial(config, runs)

    def check(self, config: Parameters) -> Trial:
        """Run a trial that also checks what a winner will serve besides the timed workload."""
        return self._trial(config, 1, is_winner=True)

    def _trial(self, config: Parameters, runs: int, **options: bool) -> Trial:
        """After any failure, the next trial gets a new worker."""
        try:
            trial = self._worker.call(self._timeout_s, config, runs, **options)
        except Crashed as error:
            return Trial(config, self._context, "crashed", detail=str(error))
        except Hung as error:
            return Trial(config, self._context, "hung", detail=str(error))
        if trial.outcome != "ok":
            self._worker.stop()  # a wrong kernel may have written over the weights
        return trial
