"""Runs a real daemon in its own process, for tests and benchmarks. This module doesn't import torch."""

import subprocess
import sys
import time
from contextlib import contextmanager
from tempfile import NamedTemporaryFile

import psutil

from kogtune.daemon.status import of_running_daemon
from kogtune.db.store import Store


class RunningDaemon:
    """A daemon's process, with ways to read its log and status and to wait for either."""

    def __init__(self, process, log, db):
        self.process, self._log, self.store = process, log, Store(db)

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def status(self):
        return of_running_daemon(self.store.folder)

    def workers(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def until(self, condition, timeout_s=240, period_s=0.05):
        """Poll `condition` and return its first true value. Fail if the daemon exits or the time runs out."""
        deadline = time.monotonic() + timeout_s
        while not (value := condition()):
            assert self.process.poll() is None, self.log()
            assert time.monotonic() < deadline, self.log()
            time.sleep(period_s)
        return value

    def until_all(self, state):
        """Wait until the daemon is idle with every item in `state`, and return its status."""

        def reached():
            status = self.status()
            return status and status.doing == "idle" and {it.state for it in status.items} == {state} and status

        return self.until(reached)


@contextmanager
def daemon(*arguments, db=None, **popen):
    """Start `kogtune daemon` with `arguments`, and kill it when the block ends."""
    command = [sys.executable, "-P", "-m", "kogtune", "daemon", *map(str, arguments)]
    command += ["--db", str(db)] if db else []
    with (
        NamedTemporaryFile("a+") as log,
        subprocess.Popen(command, stdout=log, stderr=log, **popen) as process,
    ):
        try:
            yield RunningDaemon(process, log, db)
        finally:
            process.kill()


def ended(processes):
    """Return whether all of `processes` end within 30 seconds."""
    for _ in range(300):
        try:
            processes = [one for one in processes if one.is_running() and one.status() != psutil.STATUS_ZOMBIE]
        except psutil.NoSuchProcess:
            continue
        if not processes:
            return True
        time.sleep(0.1)
    return False
