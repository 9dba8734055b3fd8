"""Turns signals into flags, so that the daemon handles them only between its steps."""

import os
import select
import signal
from contextlib import ExitStack
from typing import Self

from kogtune.daemon.job_process import JobProcess


class Signals:
    """While entered, SIGTERM and SIGINT set `stop`, and SIGHUP sets `reload`."""

    def __init__(self) -> None:
        self.stop = self.reload = False
        self._undo = ExitStack()

    def __enter__(self) -> Self:
        self._wakeup_read, wakeup_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        for end in (self._wakeup_read, wakeup_write):
            self._undo.callback(os.close, end)
        self._undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(wakeup_write, warn_on_full_buffer=False))
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            self._undo.callback(signal.signal, number, signal.signal(number, self._set_flag))
        return self

    def __exit__(self, *_exception: object) -> None:
        self._undo.close()

    def wait(self, timeout_s: float, process: JobProcess | None = None) -> bool:
        """Wait for a signal, the end of `process` or the timeout. Return whether `process` has ended."""
        ended = [process.fileno()] if process else []
        ready, _, _ = select.select([self._wakeup_read, *ended], [], [], timeout_s)
        if self._wakeup_read in ready:
            os.read(self._wakeup_read, 1024)
        return any(file in ready for file in ended)

    def _set_flag(self, number: int, _frame: object) -> None:
        if number == signal.SIGHUP:
            self.reload = True
        else:
            self.stop = True
