"""An engine's one background thread. It leaves the engine's notes, and gets new tunings ready for it."""

import logging
import threading
import weakref
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict, replace

from kogtune.db.records import CONTEXT_RANGES, Parameters
from kogtune.db.store import Store
from kogtune.engine.backends.monokernel import gpu_builder
from kogtune.engine.compiling import Compilers
from kogtune.engine.errors import KogtuneError, first_line
from kogtune.engine.presence import Presence
from kogtune.engine.startup import Tunings

log = logging.getLogger("kogtune")

PERIOD_S = 1.0
_EXIT_TIMEOUT_S = 2  # for the last note; a stuck disk mustn't keep the program from ending


class Upkeep:
    def __init__(self, tunings: Tunings, store: Store, presence: Presence, offer: Callable[[Tunings], None]) -> None:
        """`offer` is a method of the engine, and is given tunings that are compiled. It ends when the engine does."""
        self._tunings, self._store, self._presence = tunings, Store(store.path.absolute()), presence
        self._stamp, self._offer = tunings.stamp, weakref.WeakMethod(offer)
        self._target = replace(tunings.target, candidates=(tunings.target.backend,), pool=())
        self._compilers: Compilers | None = None
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="kogtune-upkeep", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if compilers := self._compilers:
            compilers.close()
        if self._thread is not threading.current_thread():
            self._thread.join(_EXIT_TIMEOUT_S)

    def _run(self) -> None:
        self._presence.report()
        while not self._stopping.wait(PERIOD_S):
            self._presence.report()
            try:
                self._follow_store()
            except Exception as error:  # whatever it is, the engine goes on as it was
                if not self._stopping.is_set():
                    log.warning("Keeping the config in use, as the new one failed: %s.", first_line(error))
        self._presence.report()

    def _follow_store(self) -> None:
        if self._store.stamp() == self._stamp:
            return
        tunings = Tunings(self._target, self._store)
        self._stamp = tunings.stamp
        ends = [int(min(end, self._target.placement.max_context)) for end in CONTEXT_RANGES.values()]
        old, new = ([each.choose(context) for context in ends] for each in (self._tunings, tunings))
        if tunings.fault or old == new:
            return
        for config in {choice.config for choice in new} - {choice.config for choice in old}:
            self._compile(asdict(config))
        if offer := self._offer():
            offer(tunings)
        self._tunings = tunings

    def _compile(self, config: Parameters) -> None:
        """In another process, as compiling would keep the interpreter's lock from a request for seconds."""
        if build_for := gpu_builder(self._target.backend, self._target.placement):
            with closing(Compilers(1)) as self._compilers:
                if problem := self._compilers.compile([build_for(config)])[0]:
                    raise KogtuneError(problem)
