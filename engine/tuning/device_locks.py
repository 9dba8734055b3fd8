"""How engines and the daemon see each other at work: locks on single bytes of empty files.

The kernel drops a lock when its process dies, so no mark goes stale. Shared locks never wait, and asking about one
takes none, so nothing here can hold up a request. flock offers neither the asking nor the counting.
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
_FIRST_SEAT, _SEATS = 16, 1 << 60
_SALT = secrets.randbelow(_SEATS)  # process ids repeat across containers, and this across forks
_JOB_EXIT_TIMEOUT_S = 5
_JOB_EXIT_POLL_S = 0.01


class LockKind(IntEnum):
    BUSY = 0  # on a device: an engine is serving a request. On the host: one is loading
    JOB = 1  # on the host: a process of the daemon's may hold a device's memory
    DAEMON = 2  # on the host


class DeviceLocks:
    """One file's marks. An object sees those of every other, but not its own."""

    def __init__(self, folder: Path, device_uuid: str | None = None) -> None:
        """With no device, the host's."""
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / _file_name(device_uuid)
        is_readers = path.exists() and not os.access(path, os.W_OK)  # a shared lock needs no more
        self._file = os.open(path, os.O_RDONLY if is_readers else os.O_RDWR | os.O_CREAT, 0o666)
        self.close = weakref.finalize(self, os.close, self._file)
        self.close.atexit = False  # a stream that is open at exit still lowers its mark

    def show(self, kind: LockKind) -> None:
        self._lock(fcntl.F_RDLCK, kind)

    def claim(self, kind: LockKind) -> bool:
        """Show it unless another does."""
        try:
            self._lock(fcntl.F_WRLCK, kind)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def shows(self, kind: LockKind) -> bool:
        return self._first_locked(kind, kind + 1) is not None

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
        """A request that came and went between two looks still shows here."""
        return os.fstat(self._file).st_mtime_ns

    def register_engine(self) -> None:
        """Count this process among the device's engines."""
        self._lock(fcntl.F_RDLCK, _FIRST_SEAT + (_SALT + os.getpid()) % _SEATS)

    def engine_count(self) -> int:
        count, spans = 0, [(_FIRST_SEAT, _FIRST_SEAT + _SEATS)]
        while spans:
            start, stop = spans.pop()
            if start < stop and (seat := self._first_locked(start, stop)) is not None:
                count += 1
                spans += (start, seat), (seat + 1, stop)
        return count

    def _touch(self) -> None:
        with suppress(OSError):  # another user's file
            os.utime(self._file)

    def _lock(self, kind: int, at: int) -> None:
        fcntl.fcntl(self._file, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, os.SEEK_SET, at, 1, 0))

    def _first_locked(self, start: int, stop: int) -> int | None:
        """Or any other: the kernel names whichever it meets."""
        question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, stop - start, 0)
        kind, _, at, _, _ = _FLOCK.unpack(fcntl.fcntl(self._file, fcntl.F_OFD_GETLK, question))
        return None if kind == fcntl.F_UNLCK else max(int(at), start)


@cache  # pathlib interns each name, and Python's table of those grows if they keep coming and going
def _file_name(device_uuid: str | None) -> str:
    return f"{quote(device_uuid or 'host', safe='')}.marks"


def engine_locks(folder: Path, device_uuid: str | None = None) -> DeviceLocks | None:
    """None where they can't be kept. The daemon then takes the engine for a stranger, and keeps off its GPU."""
    try:
        locks = DeviceLocks(folder, device_uuid)
        locks.shows(LockKind.BUSY)  # some file systems have no locks
    except (OSError, ValueError):
        return None
    return locks


@contextmanager
def loading(folder: Path) -> Iterator[None]:
    """Sends the daemon's job away first, or the engine would count its memory as taken and cut its own context."""
    if not (host := engine_locks(folder)):
        yield
        return
    with host.busy():
        deadline = time.monotonic() + _JOB_EXIT_TIMEOUT_S
        while host.shows(LockKind.JOB) and time.monotonic() < deadline:
            time.sleep(_JOB_EXIT_POLL_S)
        yield
