"""Device locks: how engines and the daemon see each other, through locks on single bytes of empty files.

Linux drops a lock when its process dies, so none goes stale. Taking a shared lock never blocks, and neither does
testing one, so nothing here can delay a request. These are OFD locks, since flock can't be tested or counted.
The files' suffix (`.marks`) and the byte offsets are shared with released versions, and must not change.
"""

import fcntl
import os
import secrets
import struct
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from functools import cache
from pathlib import Path
from urllib.parse import quote

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_FIRST_ENGINE, _ENGINES = 16, 1 << 60  # each process with an engine locks one byte in this range
_SALT = secrets.randbelow(_ENGINES)  # added to the pid, since pids repeat across containers; forks share the salt
_JOB_EXIT_TIMEOUT_S = 5
_JOB_EXIT_POLL_S = 0.01


class LockKind(IntEnum):
    """What a lock means. The value is its byte offset."""

    BUSY = 0  # on a device: an engine is running a request. On the host: an engine is loading
    JOB = 1  # on the host: a daemon's job process may hold GPU memory
    DAEMON = 2  # on the host: a daemon is running


class DeviceLocks:
    """The locks on one device's file. An instance sees the locks of every other instance, but not its own."""

    def __init__(self, folder: Path, device_uuid: str | None = None) -> None:
        """With no `device_uuid`, open the file for the whole host."""
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / _file_name(device_uuid)
        is_read_only = path.exists() and not os.access(path, os.W_OK)  # reading is enough for a shared lock
        self._file = os.open(path, os.O_RDONLY if is_read_only else os.O_RDWR | os.O_CREAT, 0o666)
        self.close = weakref.finalize(self, os.close, self._file)
        self.close.atexit = False  # a request that is running at exit still has a lock to release

    def show(self, kind: LockKind) -> None:
        """Take a shared lock, and hold it until this object is closed."""
        self._lock(fcntl.F_RDLCK, kind)

    def claim(self, kind: LockKind) -> bool:
        """Take an exclusive lock. Return False if anyone else holds it."""
        try:
            self._lock(fcntl.F_WRLCK, kind)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def shows(self, kind: LockKind) -> bool:
        """Return whether anyone else holds this lock."""
        return self._any_locked(kind, kind + 1) is not None

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._touch()
        self.show(LockKind.BUSY)
        try:
            yield
        finally:
            self._touch()
            self._lock(fcntl.F_UNLCK, LockKind.BUSY)

    def last_busy_ns(self) -> int:
        """Return when the busy lock last changed. This reveals a request that ran between two polls."""
        return os.fstat(self._file).st_mtime_ns

    def register_engine(self) -> None:
        """Count this process among the device's engines."""
        self._lock(fcntl.F_RDLCK, _FIRST_ENGINE + (_SALT + os.getpid()) % _ENGINES)

    def engine_count(self) -> int:
        """Count the other processes that have an engine on the device."""
        count, ranges = 0, [(_FIRST_ENGINE, _FIRST_ENGINE + _ENGINES)]
        while ranges:
            start, stop = ranges.pop()
            if start < stop and (offset := self._any_locked(start, stop)) is not None:
                count += 1
                ranges += (start, offset), (offset + 1, stop)
        return count

    def _touch(self) -> None:
        with suppress(OSError):  # another user's file
            os.utime(self._file)

    def _lock(self, kind: int, at: int) -> None:
        fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, at, 1, 0))

    def _any_locked(self, start: int, stop: int) -> int | None:
        """Return any locked offset in [start, stop), or None."""
        question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, stop - start, 0)
        kind, _, at, _, _ = _FLOCK.unpack(fcntl.fcntl(self._file, fcntl.F_OFD_GETLK, question))
        return None if kind == fcntl.F_UNLCK else max(int(at), start)


@cache  # pathlib interns each name, and repeated interning and freeing grows Python's table
def _file_name(device_uuid: str | None) -> str:
    return f"{quote(device_uuid or 'host', safe='')}.marks"


def engine_locks(folder: Path, device_uuid: str | None = None) -> DeviceLocks | None:
    """Open the locks, or return None if that fails. The daemon then sees an unknown process, and avoids its GPU."""
    try:
        locks = DeviceLocks(folder, device_uuid)
        locks.shows(LockKind.BUSY)  # some file systems have no locks
    except (OSError, ValueError):
        return None
    return locks


@contextmanager
def loading(folder: Path) -> Iterator[None]:
    """Stop the daemon's job while a model loads. Otherwise the job's GPU memory would shorten the engine's context."""
    if not (host := engine_locks(folder)):
        yield
        return
    with host.busy():
        deadline = time.monotonic() + _JOB_EXIT_TIMEOUT_S
        while host.shows(LockKind.JOB) and time.monotonic() < deadline:
            time.sleep(_JOB_EXIT_POLL_S)
        yield
