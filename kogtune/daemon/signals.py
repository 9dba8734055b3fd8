"""Signals as flags, so that none cuts into the daemon between two steps."""

import os
import select
import signal
from contextlib import ExitStack
from typing import Self

from kogtune.daemon.job_process import JobProcess


class Signals:
    def __init__(self) -> None:
        self.stop = self.reload = False
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        self._alarm, bell = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        for end in (self._alarm, bell):
            self._undo.callback(os.close, end)
        self._undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(bell, warn_on_full_buffer=False))
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            self._undo.callback(signal.signal, number, signal.signal(number, self._note))
        return self

    def __exit__(self, *_exception: object) -> None:
        self._undo.close()

    def wait(self, timeout_s: float, process: JobProcess | None = None) -> bool:
        """Until a signal comes or the errand has ended. Returns whether it has."""
        ended = [process.fileno()] if process else []
        ready, _, _ = select.select([self._alarm, *ended], [], [], timeout_s)
        if self._alarm in ready:
            os.read(self._alarm, 1024)
        return any(file in ready for file in ended)

    def _note(self, number: int, _frame: object) -> None:
        if number == signal.SIGHUP:
            self.reload = True
        else:
            self.stop = True
