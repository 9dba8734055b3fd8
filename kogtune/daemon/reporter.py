"""Passes the daemon's state on: to the log, to `kogtune status` and to Prometheus."""

import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from kogtune.daemon.metrics import Metrics
from kogtune.daemon.status import Line, Status, publish, withdraw

log = logging.getLogger("kogtune")

_RESULTS = "probed", "promoted", "kept", "void", "failed"
_REPEAT_S = 300  # on a serving host, the reason to wait changes every few seconds
_LEVELS = {"failed": logging.ERROR, "skipped": logging.WARNING}


class Reporter:
    def __init__(self, folder: Path) -> None:
        self.status = Status(running=True, pid=os.getpid(), doing="starting", jobs=dict.fromkeys(_RESULTS, 0))
        self._folder = folder
        self._published: Status | None = None
        self._is_writable = True
        self._logged: dict[str, tuple[Line, float]] = {}
        self._port: int | None = None
        self._metrics: Metrics | None = None

    def serve_metrics(self, port: int | None) -> None:
        """If the new port can't be had, the old one stays."""
        if port != self._port:
            old, self._metrics = self._metrics, Metrics(port, lambda: self.status) if port else None
            self._port = port
            if old:
                old.close()

    def count(self, result: str) -> None:
        jobs = self.status.jobs
        self.status = self.status.model_copy(update={"jobs": jobs | {result: jobs[result] + 1}})

    def show(self, doing: str, lines: Sequence[Line]) -> None:
        self.status = self.status.model_copy(update={"doing": doing, "items": tuple(lines)})
        self._logged = {line.subject: self._log(line) for line in lines}
        if self.status != self._published:
            self._publish()

    def close(self) -> None:
        self.serve_metrics(None)
        with suppress(OSError):
            withdraw(self._folder)

    def _log(self, line: Line) -> tuple[Line, float]:
        last, at = self._logged.get(line.subject, (None, 0.0))
        if last and last.state == line.state and (last == line or time.monotonic() < at + _REPEAT_S):
            return last, at
        log.log(_LEVELS.get(line.state, logging.INFO), "%s: %s.", line.subject, line.describe())
        return line, time.monotonic()

    def _publish(self) -> None:
        try:
            publish(self._folder, self.status)
        except OSError as error:
            if self._is_writable:
                log.error("Can't write the status in %s (%s).", self._folder, error.strerror)
            self._is_writable = False
            with suppress(OSError):  # none is better than an old one
                withdraw(self._folder)
        else:
            self._published, self._is_writable = self.status, True
