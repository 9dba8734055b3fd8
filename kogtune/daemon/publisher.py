"""Publishes the daemon's status to the log, to `kogtune status` and to Prometheus."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from kogtune.daemon.metrics import Metrics
from kogtune.daemon.status import JobStatus, Status, publish, withdraw

log = logging.getLogger("kogtune")

_RESULTS = "probed", "promoted", "kept", "taken", "refused", "void", "failed"
_REPEAT_S = 300  # on a serving host, the reason to wait changes every few seconds
_LEVELS = {"failed": logging.ERROR, "skipped": logging.WARNING}


class StatusPublisher:
    """Holds the daemon's current `Status`, and publishes each change."""

    def __init__(self, folder: Path) -> None:
        self.status = Status(running=True, pid=os.getpid(), doing="starting", jobs=dict.fromkeys(_RESULTS, 0))
        self._folder = folder
        self._published: Status | None = None
        self._is_writable = True
        self._logged: dict[str, tuple[JobStatus, float]] = {}
        self._address: tuple[str, int] | None = None
        self._metrics: Metrics | None = None

    def serve_metrics(self, host: str, port: int | None) -> None:
        """Move the metrics server, or stop it if `port` is None. If that fails, raise and keep the old one."""
        if (address := (host, port) if port else None) != self._address:
            old, self._metrics = self._metrics, Metrics(port, lambda: self.status, host) if port else None
            self._address = address
            if old:
                old.close()

    def count(self, result: str) -> None:
        """Count a job that ended with `result`."""
        jobs = self.status.jobs
        self.status = self.status.model_copy(update={"jobs": jobs | {result: jobs[result] + 1}})

    def show(self, doing: str, jobs: Sequence[JobStatus]) -> None:
        """Set what the daemon is doing and each job's status. Log what has changed, and rewrite the status file."""
        self.status = self.status.model_copy(update={"doing": doing, "items": tuple(jobs)})
        self._logged = {job.subject: self._log(job) for job in jobs}
        if self.status != self._published:
            self._publish()

    def close(self) -> None:
        if self._metrics:
            self._metrics.close()
        with suppress(OSError):
            withdraw(self._folder)

    def _log(self, job: JobStatus) -> tuple[JobStatus, float]:
        """Log a new state at once, and a new reason at most every `_REPEAT_S`. Return the last entry and its time."""
        last, at = self._logged.get(job.subject, (None, 0.0))
        if last and last.state == job.state and (last == job or time.monotonic() < at + _REPEAT_S):
            return last, at
        log.log(_LEVELS.get(job.state, logging.INFO), "%s: %s.", job.subject, job.describe())
        return job, time.monotonic()

    def _publish(self) -> None:
        try:
            publish(self._folder, self.status)
        except OSError as error:
            if self._is_writable:
                log.error("Can't write the status in %s (%s).", self._folder, error.strerror)
            self._is_writable = False
            with suppress(OSError):  # a missing status is better than a stale one
                withdraw(self._folder)
        else:
            self._published, self._is_writable = self.status, True
