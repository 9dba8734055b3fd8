"""A child process that does one kind of work, and can crash, hang or be killed without harming its parent."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from tempfile import TemporaryFile
from typing import Any, Generic, ParamSpec, TypeVar

from kogtune.engine.errors import KogtuneError, first_line

_SET_UP_TIMEOUT_S = 1800  # enough to load a large model from a slow disk

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Crashed(Exception):
    """The call raised, or its process died."""


class Hung(Exception):
    """The call didn't return in time."""


class Worker(Generic[Arguments, Result]):
    """Calls `set_up()` in a child process, then runs calls on the function that it returned.

    After any failure the child is killed, and the next call starts a new one.
    """

    def __init__(self, set_up: Callable[[], Callable[Arguments, Result]]) -> None:
        self._set_up = set_up
        self._child: _Child | None = None
        self._closed = False

    def start(self) -> "_Child":
        """Start the child's set-up, without waiting for it."""
        if self._closed:
            raise KogtuneError("the worker was closed")
        self._child = self._child or _Child(self._set_up)
        return self._child

    def call(self, timeout_s: float, /, *arguments: Arguments.args, **named: Arguments.kwargs) -> Result:
        """Run one call. The timeout starts after set-up, and a failed set-up raises KogtuneError, not `Crashed`."""
        self.submit(*arguments, **named)
        return self.result(timeout_s)

    def submit(self, *arguments: Arguments.args, **named: Arguments.kwargs) -> None:
        """Start a call without waiting for its result."""
        child = self.start()
        with self._stopping_on_failure():
            child.await_ready()
            child.send((arguments, named))

    def result(self, timeout_s: float) -> Result:
        with self._stopping_on_failure():
            result: Result = self.start().receive(timeout_s)
        return result

    def fileno(self) -> int:
        """Return a descriptor that is readable once the result is ready."""
        return self.start().connection.fileno()

    def stop(self) -> None:
        child, self._child = self._child, None
        if child:
            child.kill()

    def close(self) -> None:
        """Kill the child, and refuse later calls. Another thread may be inside `call`."""
        self._closed = True
        self.stop()

    @contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.stop()
            raise


class _Child:
    def __init__(self, set_up: object) -> None:
        self.connection, theirs = Pipe()
        self._log = TemporaryFile()  # noqa: SIM115 (lives as long as the child)
        self._ready = False
        with theirs:
            # Its own process group shields it from Ctrl-C, and lets one kill reach its subprocesses too.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[theirs.fileno()],
                process_group=0,
                env=os.environ | {"TRITON_INTERPRET": "0"},  # kernels/interpreter.py sets up the interpreter
            )
        self.connection.send(sys.path)
        self.connection.send(set_up)

    def await_ready(self) -> None:
        if not self._ready:
            try:
                self.receive(_SET_UP_TIMEOUT_S)
            except (Crashed, Hung) as error:
                raise KogtuneError(f"a worker process couldn't start: {error}") from None
            self._ready = True

    def send(self, request: object) -> None:
        with suppress(OSError):  # it died while idle, which receiving will report
            self.connection.send(request)

    def kill(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        self._log.close()

    def receive(self, timeout_s: float) -> Any:
        try:
            if not self.connection.poll(timeout_s):
                raise Hung(f"no answer in {timeout_s:.0f} s")
            failure, result = self.connection.recv()
        except (EOFError, OSError):
            raise Crashed(f"the process ended with status {self._process.wait()}{self._last_log_line()}") from None
        if failure:
            raise Crashed(failure)
        return result

    def _last_log_line(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        return f": {lines[-1]}" if lines else ""


def _serve(connection: Connection) -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    sys.path[:] = connection.recv()
    try:
        work = connection.recv()()
        connection.send((None, None))
        while True:
            arguments, named = connection.recv()
            connection.send((None, work(*arguments, **named)))
    except Exception as error:
        connection.send((first_line(error), None))


def _die_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent's end closes, even after `kill -9`
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
