"""Binds the socket, runs uvicorn on it, and shuts down gracefully."""

import asyncio
import ipaddress
import socket
from collections.abc import Callable
from functools import partial

import uvicorn

from kogtune.engine.errors import KogtuneError
from kogtune.server.app import Routes
from kogtune.server.async_engine import AsyncEngine
from kogtune.server.connections import ACCEPT_BATCH, IDLE_TIMEOUT_S, Connection, Connections, connection_limit

_FLUSH_S = 0.5  # to send the aborted requests' clients an error
_STALL_S = 300  # a client that reads nothing for this long is dropped, and its reply freed
_BACKLOG = 4096
_TICKS_PER_SWEEP = 10  # uvicorn ticks ten times a second


def bind(host: str, port: int) -> socket.socket:
    """Bind without listening. A taken port is then reported at once, and clients are refused until the model loads."""
    bound = None
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        bound = socket.socket(family, kind, protocol)  # asyncio turns off Nagle's delay only if the protocol is named
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bound.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _STALL_S * 1000)
        bound.bind(address)
        return bound
    except (OSError, UnicodeError) as error:
        if bound:
            bound.close()
        raise _cannot_listen(host, port, error) from None


def is_loopback(bound: socket.socket) -> bool:
    return ipaddress.ip_address(bound.getsockname()[0]).is_loopback


def url_of(bound: socket.socket) -> str:
    host, port, *_ = bound.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class Server(uvicorn.Server):
    def __init__(self, engine: AsyncEngine, api_key: str | None, drain_s: float, log_requests: bool) -> None:
        """`drain_s` is how long running and queued requests have to finish after a signal."""
        self._engine, self._connections, self._drain_s = engine, Connections(connection_limit()), drain_s
        config = uvicorn.Config(
            Routes(engine, api_key).app(log_requests),
            lifespan="off",
            ws="none",
            http=partial(Connection, self._connections),  # type: ignore[arg-type]
            backlog=ACCEPT_BATCH,
            log_level="error",  # uvicorn warns of every malformed request
            access_log=False,
            timeout_keep_alive=IDLE_TIMEOUT_S,
        )
        super().__init__(config)

    def run_on(self, bound: socket.socket, when_listening: Callable[[], None]) -> None:
        """Serve until a signal arrives or `should_exit` is set."""
        try:
            bound.listen(_BACKLOG)
        except OSError as error:  # another server started during the load
            raise _cannot_listen(bound.getsockname()[0], bound.getsockname()[1], error) from None
        when_listening()
        asyncio.run(self.serve([bound]))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Restore the socket's backlog, which asyncio sets to the number that it accepts at once."""
        await super().startup(sockets)
        for bound in sockets or ():
            bound.listen(_BACKLOG)
        self._rechecking = asyncio.create_task(self._engine.health.recheck_forever())

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SWEEP == 0:
            self._connections.drop_idle()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Drain, then abort. uvicorn's own timeout would log a traceback for each request and answer in plain text."""
        draining = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=self._drain_s)
        self._rechecking.cancel()
        await self._engine.abort_all()
        await self._let_handlers_end()
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await self._let_handlers_end()
        await draining
        self._engine.close()

    async def _let_handlers_end(self) -> None:
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=_FLUSH_S)


def _cannot_listen(host: str, port: int, error: Exception) -> KogtuneError:
    cause = getattr(error, "strerror", error)
    return KogtuneError(f"can't listen on {host} port {port} ({cause}); choose another --host or --port")
