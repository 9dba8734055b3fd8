"""Keeps slow and silent clients from using up the server's file descriptors.

When there are too many connections, the server drops the one that has waited longest for its client. It never drops
a connection that is waiting for the engine.
"""

import asyncio
import resource
import time
from contextlib import suppress
from typing import Any

import psutil
from uvicorn.protocols.http.h11_impl import H11Protocol

IDLE_TIMEOUT_S = 75  # longer than clients keep an idle connection, so that none sends just as the server closes
# Small, because an accepted connection holds a descriptor for a few turns of the event loop before it is counted.
ACCEPT_BATCH = 4
_MOST_CONNECTIONS = 4096
_WANTED_FILES = 2 * _MOST_CONNECTIONS


def connection_limit() -> int:
    """Return how many connections to allow, leaving a quarter of the free file descriptors for the engine.

    It first raises this process's limit of open files, if that is permitted.
    """
    files, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if files < (wanted := min(most, _WANTED_FILES)):
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, most))
            files = wanted
    return max(min((files - psutil.Process().num_fds()) * 3 // 4, _MOST_CONNECTIONS), 1)


class Connections:
    """Tracks the open connections, and drops one whenever there are more than `limit`."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._since: dict[Connection, float] = {}  # when each opened or last accepted output; oldest first

    def add(self, connection: "Connection") -> None:
        self._since[connection] = time.monotonic()
        if len(self._since) > self._limit:
            self._drop(next(each for each in self._since if each.waits_for_client))  # the new one always qualifies

    def renew(self, connection: "Connection") -> None:
        if self._since.pop(connection, None) is not None:
            self._since[connection] = time.monotonic()

    def remove(self, connection: "Connection") -> None:
        self._since.pop(connection, None)

    def drop_idle(self) -> None:
        """Close the connections that have been idle for `IDLE_TIMEOUT_S`.

        uvicorn's own timeout isn't enough: it starts only after a response, and any byte from the client cancels it.
        """
        cutoff = time.monotonic() - IDLE_TIMEOUT_S
        for connection in [each for each, since in self._since.items() if since < cutoff and each.is_idle]:
            connection.transport.close()  # unlike abort(), this first sends the rest of the last response

    def _drop(self, connection: "Connection") -> None:
        self.remove(connection)
        connection.transport.abort()


class Connection(H11Protocol):
    """uvicorn's HTTP/1.1 connection, extended to report its activity to `Connections`."""

    def __init__(self, connections: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._connections = connections

    @property
    def is_idle(self) -> bool:
        """Return whether the connection is still waiting for the complete headers of its next request."""
        return self.cycle is None or self.cycle.response_complete

    @property
    def waits_for_client(self) -> bool:
        """Return whether the client has yet to send headers or a body, or to read its response."""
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
