"""The scheduler: one thread that owns the queue, the prefix cache and the backend.

Requests run one at a time, first come, first served. Any thread may call the public methods.
"""

import os
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Callable, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple

from torch import Tensor

from kogtune.db.lookup import Source
from kogtune.engine.backends.base import Backend
from kogtune.engine.errors import KogtuneError
from kogtune.engine.kvcache.prefix_cache import PrefixCache
from kogtune.engine.reference.transformer import chunks
from kogtune.engine.runtime.request import Request
from kogtune.engine.tuning.live_config import LiveConfig
from kogtune.engine.tuning.reporter import TokenTimes, UsageReporter
from kogtune.engine.tuning.selection import Tunings


class Token(NamedTuple):
    id: int
    elapsed_s: float  # since the request's prefill began


class RunInfo(NamedTuple):
    """How a request was run."""

    config_source: Source
    cached_tokens: int
    queue_ms: float = 0.0  # from `submit` to the start of prefill


@dataclass(frozen=True)
class SchedulerStats:
    """The scheduler's load at one moment."""

    running: int
    waiting: int
    pool_pages: int
    used_pages: int  # held by running requests
    cached_pages: int  # held only by the prefix cache
    preemptions: int  # a total since the engine started


@dataclass
class _Job:
    work: Callable[[], Any]
    request: Request | None = None
    future: Future[Any] = field(default_factory=Future)

    @property
    def key(self) -> object:
        """The argument to `abort` that stops this job."""
        return self.request or self.future


class Scheduler:
    def __init__(self, backend: Backend[Any], config: LiveConfig, reporter: UsageReporter) -> None:
        self._backend, self._config, self._reporter = backend, config, reporter
        self._prefix_cache = PrefixCache()
        self._thread: threading.Thread | None = None  # started by the first job
        # Garbage collection can call `abort` or `close` on any thread at any point, so the next two must be reentrant.
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._lock = threading.RLock()  # guards changes to the four fields below
        self._waiting: OrderedDict[object, _Job] = OrderedDict()
        self._running: _Job | None = None
        self._is_aborted = False  # whether the running job should stop
        self._is_closed = False
        _schedulers.add(self)

    def submit(self, request: Request, on_token: Callable[[Token], object]) -> Future[RunInfo]:
        """Queue a request. The future completes after its last token, once its kernel has ended.

        `on_token` runs on the scheduler's thread, so it must not block. It may call `abort`.
        """
        return self._enqueue(_Job(partial(self._generate, request, on_token, time.perf_counter()), request))

    def stats(self) -> SchedulerStats:
        """Return the current load."""
        return SchedulerStats(int(bool(self._running)), len(self._waiting), self._backend.placement.pool_pages, 0, 0, 0)

    def abort(self, key: Request | Future[Any], wait: bool = False) -> None:
        """Stop a request, or the job of a future that `logits` returned. With `wait`, block until its kernel has ended.

        If it is still queued, its future is cancelled. A running request stops at its next token or chunk of prefill.
        """
        with self._lock:
            queued = self._waiting.pop(key, None)
            if running := self._running if self._running and self._running.key is key else None:
                self._is_aborted = True
                if not running.request:  # such a job is one call to the backend, which must stop it itself
                    self._backend.abandon()
        if queued:
            queued.future.cancel()
        elif running and wait and self._other_thread():
            futures.wait([running.future])

    def logits(self, token_ids: Sequence[int]) -> Future[Tensor]:
        """Queue a pass through the decode path that returns each position's logits."""
        return self._enqueue(_Job(partial(self._logits, token_ids)))

    def warm_up(self) -> Future[None]:
        """Queue the backend's one-time work, such as capturing prefill's CUDA graphs."""
        return self._enqueue(_Job(self._warm_up))

    def update_tunings(self, tunings: Tunings) -> Future[None]:
        """Switch to new tunings as soon as the running request ends, ahead of the queue."""
        return self._enqueue(_Job(partial(self._update_tunings, tunings)), is_urgent=True)

    def close(self, wait: bool = True) -> None:
        """Cancel the queue, stop the running job, and end the thread."""
        with self._lock:
            self._is_closed = self._is_aborted = True
            queued, self._waiting = self._waiting, OrderedDict()
            self._backend.abandon()
        self._wakeups.put(None)
        for job in queued.values():
            job.future.cancel()
        if wait and (thread := self._other_thread()):
            thread.join()

    def _enqueue(self, job: _Job, is_urgent: bool = False) -> Future[Any]:
        with self._lock:
            if self._is_closed:
                raise KogtuneError("the engine has shut down")
            self._waiting[job.key] = job
            self._waiting.move_to_end(job.key, last=not is_urgent)
            if not self._thread:
                self._thread = threading.Thread(target=self._loop, name="kogtune-scheduler", daemon=True)
                self._thread.start()
        self._wakeups.put(None)
        return job.future

    def _reset_after_fork(self) -> None:
        """Fail the parent's jobs in a forked child, which has no scheduler thread until it submits its own."""
        jobs = [*filter(None, [self._running]), *self._waiting.values()]
        self._thread, self._running, self._waiting = None, None, OrderedDict()
        self._lock, self._wakeups = threading.RLock(), SimpleQueue()
        self._prefix_cache.clear()
        for job in jobs:
            if not job.future.done():
                job.future.set_exception(KogtuneError("this reply began before a fork; read it in the parent process"))

    def _other_thread(self) -> threading.Thread | None:
        """Return the scheduler's thread if the caller can wait for it. A finalizer may run on any thread."""
        thread = self._thread
        return thread if thread is not threading.current_thread() else None

    # Everything below runs on the scheduler's thread.

    def _loop(self) -> None:
        while job := self._next_job():
            try:
                job.future.set_result(job.work())
            except BaseException as error:
                self._prefix_cache.clear()  # a kernel that failed may have written anywhere
                job.future.set_exception(error)
            del job  # don't keep its result alive while idle

    def _next_job(self) -> _Job | None:
        """Wait for a job and mark it as running. Return None once the scheduler is closed."""
        self._running = None
        while True:
            self._wakeups.get()
            with self._lock, suppress(KeyError):  # the queue is empty if the job that sent this wakeup was aborted
                if self._is_closed:
                    return None
                self._is_aborted = self._backend.is_abandoned = False
                _, self._running = self._waiting.popitem(last=False)
                return self._running

    def _generate(self, request: Request, on_token: Callable[[Token], object], submitted: float) -> RunInfo:
        with self._reporter.busy():
            choice = self._config.apply(request.context)
            cached = self._prefix_cache.match(request.prompt, (request.cache_key, self._backend.cache_epoch))
            times = TokenTimes()
            self._prefill(request.prompt[cached:-1], cached)
            if not self._is_aborted:
                self._decode(request, on_token, times)
            self._reporter.record(choice, request.context, len(request.prompt), times)
        return RunInfo(choice.source, cached, (times.started - submitted) * 1e3)

    def _prefill(self, token_ids: Sequence[int], start: int) -> None:
        for position, chunk in chunks(token_ids, start):
            if self._is_aborted:
                return
            self._backend.prefill(chunk, position)
            self._prefix_cache.extend(chunk)

    def _decode(self, request: Request, on_token: Callable[[Token], object], times: TokenTimes) -> None:
        """Run the whole reply in one call to the backend. Closing its generator cancels the launch."""
        prompt, step_input = request.prompt, request.prompt[-1]
        with closing(self._backend.decode(prompt, request.sampler, cached=len(prompt) - 1)) as tokens:
            for token in times.timed(tokens):
                self._prefix_cache.extend([step_input])  # a step caches its input, not its output
                step_input = token
                on_token(Token(token, time.perf_counter() - times.started))
                if self._is_aborted:
                    return

    def _logits(self, token_ids: Sequence[int]) -> Tensor:
        self._prefix_cache.clear()
        with self._reporter.busy():
            self._config.apply(len(token_ids))
            return self._backend.logits(token_ids)

    def _warm_up(self) -> None:
        self._prefix_cache.clear()
        with self._reporter.busy():
            self._backend.warm_up()

    def _update_tunings(self, tunings: Tunings) -> None:
        with self._reporter.busy() if self._config.would_change(tunings) else nullcontext():
            self._config.update(tunings)


def _reset_all_after_fork() -> None:
    for scheduler in _schedulers:
        scheduler._reset_after_fork()


_schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()
os.register_at_fork(after_in_child=_reset_all_after_fork)
