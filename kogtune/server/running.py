"""The socket, and uvicorn on it."""

import asyncio
import ipaddress
import socket
from collections.abc import Callable
from functools import partial

import uvicorn

from kogtune.engine.errors import KogtuneError
from kogtune.server.app import Routes
from kogtune.server.connections import ACCEPT_BATCH, IDLE_TIMEOUT_S, Connection, Connections, connection_limit
from kogtune.server.model import ServedModel
from kogtune.server.turns import AsyncEngine

_GRACE_S = 5  # for replies that are under way when a signal comes
_LAST_WORDS_S = 0.5  # to tell their clients why they end
_STALL_S = 300  # a client that takes nothing for so long is dropped, and its reply freed
_BACKLOG = 4096
_TICKS_PER_SWEEP = 10  # uvicorn ticks ten times a second


def bind(host: str, port: int) -> socket.socket:
    """It doesn't listen yet, so a taken port shows at once, and clients are refused until the model has loaded."""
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
    def __init__(self, model: ServedModel, waiting_limit: int, api_key: str | None) -> None:
        self._engine, self._connections = AsyncEngine(model, waiting_limit), Connections(connection_limit())
        config = uvicorn.Config(
            Routes(model, self._engine, api_key).app(),
            lifespan="off",
            ws="none",
            http=partial(Connection, self._connections),  # type: ignore[arg-type]
            backlog=ACCEPT_BATCH,
            log_level="error",  # it warns of every malformed request
            access_log=False,
            timeout_keep_alive=IDLE_TIMEOUT_S,
        )
        super().__init__(config)

    def run_on(self, bound: socket.socket, when_listening: Callable[[], None]) -> None:
        """Until a signal, or `should_exit`."""
        try:
            bound.listen(_BACKLOG)
        except OSError as error:  # another server started during the load
            raise _cannot_listen(bound.getsockname()[0], bound.getsockname()[1], error) from None
        when_listening()
        asyncio.run(self.serve([bound]))

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """asyncio takes one number for both the kernel's queue and how many it accepts at once."""
        await super().startup(sockets)
        for bound in sockets or ():
            bound.listen(_BACKLOG)

    async def on_tick(self, counter: int) -> bool:
        if counter % _TICKS_PER_SWEEP == 0:
            self._connections.drop_idle()
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """uvicorn's own timeout would cancel each handler, which logs a traceback and answers in plain text."""
        draining = asyncio.create_task(super().shutdown(sockets))
        await asyncio.wait([draining], timeout=_GRACE_S)
        await self._engine.dismiss()
        await self._let_handlers_end()
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await self._let_handlers_end()
        await draining
        self._engine.close()

    async def _let_handlers_end(self) -> None:
        if self.server_state.tasks:
            await asyncio.wait(self.server_state.tasks, timeout=_LAST_WORDS_S)


def _cannot_listen(host: str, port: int, error: Exception) -> KogtuneError:
    cause = getattr(error, "strerror", error)
    return KogtuneError(f"can't listen on {host} port {port} ({cause}); choose another --host or --port")
