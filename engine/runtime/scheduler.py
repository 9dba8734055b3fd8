"""The scheduler: one thread that owns the KV pool and the backend, and decodes up to `max_batch` requests together.

Any thread may call its methods. Jobs reach the thread through jobs.py. There, policy.py decides what runs next, and
runner.py runs it.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kogtune.engine.backends.base import Backend
from kogtune.engine.errors import KogtuneError
from kogtune.engine.runtime.jobs import Job, JobQueue, Logits, NewTunings, WarmUp
from kogtune.engine.runtime.request import Request
from kogtune.engine.runtime.runner import Runner
from kogtune.engine.runtime.sequence import RunInfo, Sequence, Token
from kogtune.engine.speculation.speculator import Speculator
from kogtune.engine.tuning.live_config import LiveConfig
from kogtune.engine.tuning.reporter import UsageReporter
from kogtune.engine.tuning.selection import Tunings

__all__ = ["RunInfo", "Scheduler", "SchedulerStats", "Token"]

OnToken = Callable[[Token], object]


@dataclass(frozen=True)
class SchedulerStats:
    """The scheduler's load at one moment."""

    running: int
    waiting: int  # including the preempted
    pool_pages: int  # including the null page, which is never used
    used_pages: int  # held by running requests
    cached_pages: int  # held only by the prefix cache
    preemptions: int  # a total since the engine started


class Scheduler:
    def __init__(
        self, backend: Backend[Any], config: LiveConfig, reporter: UsageReporter, speculator: Speculator | None = None
    ) -> None:
        self._backend, self._config, self._reporter, self._speculator = backend, config, reporter, speculator
        self._thread: threading.Thread | None = None  # started by the first job
        self._queue = JobQueue(backend)
        self._runner = self._new_runner()
        _schedulers.add(self)

    def submit(self, request: Request, on_token: OnToken) -> Future[RunInfo]:
        """Queue a request. The future completes after its last token.

        `on_token` runs on the scheduler's thread, so it must not block. It may call `abort`.
        """
        return self.submit_all([(request, on_token)])[0]

    def submit_all(self, requests: Iterable[tuple[Request, OnToken]]) -> list[Future[RunInfo]]:
        """Like `submit`, but no request starts before all are queued."""
        sequences = [Sequence(request, on_token) for request, on_token in requests]
        runs = self._put(sequences)
        if sequences and len(sequences[0].request.prompt) <= self._runner.admissible_tokens:
            self._backend.pause()  # the runner would do so too, but only after the next step
        return runs

    def abort(self, key: Request | Future[Any], wait: bool = False) -> None:
        """Stop a request, or the job of a future that `logits` returned. With `wait`, block until it has stopped.

        If it is still queued, its future is cancelled. A running request stops at its next token or chunk of prefill.
        """
        if (started := self._queue.abort(key)) and wait and self._other_thread():
            futures.wait([started])

    def stats(self) -> SchedulerStats:
        """Return the current load. It takes no lock, so a count may be a moment behind another."""
        policy, kv = self._runner.policy, self._runner.policy.kv
        waiting = len(self._queue) + len(policy.preempted)
        return SchedulerStats(
            len(policy.running), waiting, kv.pool.size, kv.used_pages, kv.cached_pages, policy.preemptions
        )

    def logits(self, token_ids: Iterable[int]) -> Future[Tensor]:
        """Queue a pass through the decode path that returns each position's logits. Running requests wait for it."""
        return self._put([Logits(list(token_ids))])[0]

    def warm_up(self) -> Future[None]:
        """Queue the backend's one-time work, such as capturing prefill's CUDA graphs. It empties the prefix cache."""
        return self._put([WarmUp()])[0]

    def update_tunings(self, tunings: Tunings) -> Future[None]:
        """Switch to new tunings ahead of the queue: between launches, or with `max_batch=1` between requests."""
        return self._put([NewTunings(tunings)], is_urgent=True)[0]

    def close(self, wait: bool = True) -> None:
        """Cancel the queue, stop the running jobs, and end the thread."""
        self._queue.close()
        if wait and (thread := self._other_thread()):
            thread.join()

    def _put(self, jobs: Iterable[Job], is_urgent: bool = False) -> list[Future[Any]]:
        with self._queue.lock:
            queued = self._queue.put(jobs, is_urgent)
            if not self._thread:
                self._thread = threading.Thread(target=self._loop, name="kogtune-scheduler", daemon=True)
                self._thread.start()
        return queued

    def _other_thread(self) -> threading.Thread | None:
        """Return the scheduler's thread if the caller can wait for it.

        A finalizer may run on that thread, or on one that holds the lock which that thread needs.
        """
        holds_lock = self._queue.lock._is_owned()  # type: ignore[attr-defined]
        thread = self._thread
        return None if holds_lock or thread is threading.current_thread() else thread

    def _new_runner(self) -> Runner:
        return Runner(self._backend, self._config, self._reporter, self._queue, self._speculator)

    def _loop(self) -> None:
        while not (self._runner.is_idle and self._queue.is_closed):
            try:
                self._runner.step()
            except BaseException as error:  # the runner's own state is in doubt, and no client may be left waiting
                self._runner.release_device()
                self._runner = self._new_runner()
                self._queue.fail_all(error)
            if self._runner.is_idle and not self._queue.is_closed:
                self._queue.wait_for_news()

    def _reset_after_fork(self) -> None:
        """Fail the parent's jobs in a forked child, which has no scheduler thread until it submits its own."""
        parents, self._queue, self._thread = self._queue, JobQueue(self._backend), None
        self._queue.is_closed = self._backend.is_abandoned = parents.is_closed
        self._runner = self._new_runner()
        parents.fail_all(KogtuneError("this reply began before a fork; read it in the parent process"))


def _reset_all_after_fork() -> None:
    for scheduler in _schedulers:
        scheduler._reset_after_fork()


_schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()
os.register_at_fork(after_in_child=_reset_all_after_fork)
