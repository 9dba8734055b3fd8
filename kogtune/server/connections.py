"""Keeps slow and silent clients from using up the server's file descriptors.

When there are too many connections, the one that has waited longest for its client is dropped. One that waits for
the engine never is.
"""

import asyncio
import resource
import time
from contextlib import suppress
from typing import Any

import psutil
from uvicorn.protocols.http.h11_impl import H11Protocol

IDLE_TIMEOUT_S = 75  # longer than clients keep an idle connection, or one could send as we close
ACCEPT_BATCH = 4  # connections hold a descriptor from when they are accepted, a few turns of the loop before we count
_MOST_CONNECTIONS = 4096
_WANTED_FILES = 2 * _MOST_CONNECTIONS


def connection_limit() -> int:
    """Raise this process's limit of open files if it may, and leave a quarter of those that are free to the engine."""
    files, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files < (wanted := min(most, _WANTED_FILES)):
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
            files = wanted
    return max(min((files - psutil.Process().num_fds()) * 3 // 4, _MOST_CONNECTIONS), 1)


class Connections:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._since: dict[Connection, float] = {}  # when each opened, or last took a response; oldest first

    def add(self, connection: "Connection") -> None:
        self._since[connection] = time.monotonic()
        if len(self._since) > self._limit:
            self._drop(next(each for each in self._since if each.waits_for_client))  # at worst, the new one

    def renew(self, connection: "Connection") -> None:
        if self._since.pop(connection, None) is not None:
            self._since[connection] = time.monotonic()

    def remove(self, connection: "Connection") -> None:
        self._since.pop(connection, None)

    def drop_idle(self) -> None:
        """uvicorn's own timeout starts only after a response, and any byte cancels it."""
        cutoff = time.monotonic() - IDLE_TIMEOUT_S
        for connection in [each for each, since in self._since.items() if since < cutoff and each.is_idle]:
            connection.transport.close()  # after the end of its last response has been sent

    def _drop(self, connection: "Connection") -> None:
        self.remove(connection)
        connection.transport.abort()


class Connection(H11Protocol):
    def __init__(self, connections: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._connections = connections

    @property
    def is_idle(self) -> bool:
        """The headers of its next request haven't all arrived."""
        return self.cycle is None or self.cycle.response_complete

    @property
    def waits_for_client(self) -> bool:
        return self.is_idle or self.cycle.more_body or self.flow.write_paused

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._connections.remove(self)
        super().connection_lost(exc)

    def on_response_complete(self) -> None:
        self._connections.renew(self)
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._connections.renew(self)
        super().resume_writing()
