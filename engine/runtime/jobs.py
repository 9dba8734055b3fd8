"""The scheduler's jobs, and the thread-safe queue through which they arrive, are aborted, and end."""

import threading
from collections import OrderedDict, deque
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import islice
from queue import SimpleQueue
from typing import Any

from kogtune.engine.backends.base import Backend
from kogtune.engine.errors import KogtuneError
from kogtune.engine.runtime.sequence import Sequence
from kogtune.engine.tuning.selection import Tunings
from kogtune.kernels.paging import MAX_BATCH


class Task:
    """A job that is a single call, made between launches."""

    is_aborted = False


@dataclass(eq=False)
class Logits(Task):
    token_ids: list[int]


class WarmUp(Task):
    pass


@dataclass(eq=False)
class NewTunings(Task):
    tunings: Tunings


Job = Sequence | Task


class JobQueue:
    """Holds each job's future from `put` until `deliver`.

    A job doesn't refer to its future. Otherwise an error's traceback would form a cycle that holds the GPU's memory.
    """

    def __init__(self, backend: Backend[Any]) -> None:
        self._backend = backend
        # Garbage collection can call `abort` or `close` on any thread at any point, so the next two must be reentrant.
        self._news: SimpleQueue[None] = SimpleQueue()
        self.lock = threading.RLock()  # guards changes to the fields below
        self._futures: dict[Job, Future[Any]] = {}
        self._by_key: dict[object, Job] = {}  # by the argument to `abort`
        self._waiting: OrderedDict[Job, bool] = OrderedDict()
        self._running_task: Task | None = None
        self._outcomes: deque[tuple[Job, object]] = deque()
        self.is_closed = False

    def __len__(self) -> int:
        """Count the jobs that haven't started."""
        return len(self._waiting)

    def put(self, jobs: Iterable[Job], is_urgent: bool = False) -> list[Future[Any]]:
        """Queue jobs, so that the scheduler's thread sees all of them or none."""
        futures: dict[Job, Future[Any]] = {job: Future() for job in jobs}
        with self.lock:
            if self.is_closed:
                raise KogtuneError("the engine has shut down")
            for job, future in futures.items():
                self._futures[job], self._by_key[_key(job, future)], self._waiting[job] = future, job, True
                self._waiting.move_to_end(job, last=not is_urgent)
        self._news.put(None)
        return list(futures.values())

    def abort(self, key: object) -> Future[Any] | None:
        """Cancel a waiting job, or tell a started one to stop and return its future."""
        with self.lock:
            if (job := self._by_key.get(key)) is None:
                return None
            job.is_aborted, future = True, self._futures.get(job)
            cancelled = self._forget(job) if self._waiting.pop(job, False) else None
            if job is self._running_task:  # it is one call to the backend, which must stop it itself
                self._backend.abandon()
        self._news.put(None)
        if cancelled:
            cancelled.cancel()
            cancelled.set_running_or_notify_cancel()  # `futures.wait` sees a cancellation only after this
            return None
        return future

    def close(self) -> None:
        """Abort every job, and refuse new ones."""
        with self.lock:
            self.is_closed = True
            keys = list(self._by_key)
        for key in reversed(keys):  # the waiting ones first, so that none of them starts
            self.abort(key)
        self._backend.abandon()
        self._news.put(None)

    def fail_all(self, error: BaseException) -> None:
        """Fail every job without taking the lock, which a thread that is gone after a fork may hold."""
        for job in list(self._futures):
            self._waiting.pop(job, False)
            if (future := self._forget(job)) and not future.done():
                future.set_exception(error)

    # Everything below runs on the scheduler's thread.

    def has_news(self) -> bool:
        """Return whether a job has arrived or been aborted since `clear_news`."""
        return not self._news.empty()

    def clear_news(self) -> None:
        """Call this before looking at the jobs, so that no change is missed."""
        while not self._news.empty():
            self._news.get()

    def wait_for_news(self) -> None:
        self._news.get()

    def waiting(self) -> list[Job]:
        """Return the head of the queue. No job behind a whole batch can be the next to start."""
        with self.lock:
            return list(islice(self._waiting, MAX_BATCH + 1))

    def start(self, job: Job) -> bool:
        """Take a job out of the queue. Return False if it was aborted first."""
        with self.lock:
            if is_waiting := self._waiting.pop(job, False):
                self._running_task = job if isinstance(job, Task) else None
            return is_waiting

    def finish(self, job: Job, outcome: object) -> None:
        """Keep a job's result or exception for `deliver`."""
        with self.lock:
            if job is self._running_task:
                self._running_task, self._backend.is_abandoned = None, self.is_closed
            self._outcomes.append((job, outcome))

    def deliver(self) -> None:
        """Complete the futures of the finished jobs."""
        while self._outcomes:
            job, outcome = self._outcomes.popleft()
            if future := self._futures.get(job):
                if isinstance(outcome, BaseException):
                    future.set_exception(outcome)
                else:
                    future.set_result(outcome)
                self._forget(job)  # last, so that `abort` has a future to wait for until now

    def _forget(self, job: Job) -> Future[Any] | None:
        future = self._futures.pop(job, None)
        if future and self._by_key.get(key := _key(job, future)) is job:  # its request may have been submitted again
            del self._by_key[key]
        return future


def _key(job: Job, future: Future[Any]) -> object:
    return job.request if isinstance(job, Sequence) else future
