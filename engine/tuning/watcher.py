"""A background thread that polls the store for new tunings, compiles them, and writes the engine's usage reports."""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import closing, suppress
from dataclasses import asdict, replace

from kogtune.db.records import CONTEXT_RANGES, Parameters
from kogtune.db.store import Store
from kogtune.engine.backends.compiler_pool import CompilerPool
from kogtune.engine.backends.monokernel import gpu_builder
from kogtune.engine.errors import KogtuneError, first_line
from kogtune.engine.tuning.reporter import UsageReporter
from kogtune.engine.tuning.selection import Choice, Tunings

log = logging.getLogger("kogtune")

PERIOD_S = 1.0
_RETRY_S = 60  # before reading an unreadable store again
_EXIT_TIMEOUT_S = 2  # for the last usage report, so that a stuck disk can't block the exit


class TuningWatcher:
    def __init__(
        self, tunings: Tunings, store: Store, reporter: UsageReporter, switch: Callable[[Tunings], None]
    ) -> None:
        """`switch` is called with new tunings once their kernels are compiled."""
        self._store, self._reporter, self._switch = Store(store.path.absolute()), reporter, switch
        self._stamp, self._retry_at = tunings.stamp, math.inf
        self._target = replace(tunings.target, candidates=(tunings.target.backend,), pool=())
        self._seen = self._applied = self._choices(tunings)  # they differ after a config has failed to compile
        self._compilers: CompilerPool | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kogtune-watcher", daemon=True)
        self._thread.start()

    @property
    def is_current_thread(self) -> bool:
        return self._thread is threading.current_thread()

    def stop(self) -> None:
        self._stopping.set()
        if compilers := self._compilers:
            compilers.close()
        if not self.is_current_thread:
            self._thread.join(_EXIT_TIMEOUT_S)

    def _run(self) -> None:
        self._report()
        while not self._stopping.wait(PERIOD_S):
            self._report()
            try:
                self._poll_store()
            except CancelledError:  # the scheduler has closed
                break
            except Exception as error:  # no failure here may stop the engine
                if not self._stopping.is_set():
                    log.warning("Keeping the config in use, as the new one failed: %s.", first_line(error))
        self._report()

    def _report(self) -> None:
        with suppress(Exception):  # such as a full disk; the daemon can do without a report
            self._reporter.report()

    def _poll_store(self) -> None:
        if self._store.stamp() == self._stamp and time.monotonic() < self._retry_at:
            return
        tunings = Tunings(self._target, self._store)
        self._stamp, self._retry_at = tunings.stamp, time.monotonic() + _RETRY_S if tunings.fault else math.inf
        if tunings.fault or (choices := self._choices(tunings)) == self._seen:
            return
        self._seen = choices
        for config in {new.config for old, new in zip(self._applied, choices, strict=True) if new.config != old.config}:
            self._compile(asdict(config))
        self._switch(tunings)
        self._applied = choices

    def _choices(self, tunings: Tunings) -> list[Choice]:
        """Return the choice for each context range."""
        return [tunings.choose(int(min(end, self._target.placement.max_context))) for end in CONTEXT_RANGES.values()]

    def _compile(self, config: Parameters) -> None:
        """Compile in another process, since compiling here would hold the GIL for seconds."""
        if build_for := gpu_builder(self._target.backend, self._target.placement):
            with closing(CompilerPool(1)) as self._compilers:
                if problem := self._compilers.compile([build_for(config)])[0]:
                    raise KogtuneError(problem)
