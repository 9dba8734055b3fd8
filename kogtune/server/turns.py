"""Requests take turns at the engine, which has a thread of its own and never waits for a client."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TypeVar

from kogtune.engine.errors import first_line
from kogtune.server.errors import ApiError
from kogtune.server.metrics import Metrics
from kogtune.server.model import Delta, ParsedRequest, RequestOutput, ServedModel
from kogtune.server.protocol import Body

log = logging.getLogger("kogtune")

_RECHECK_S = 5.0  # between tries of a device that has failed
_TOKENIZING_THREADS = 2  # one long prompt holds up no other, and many don't multiply the memory

Event = (
    ParsedRequest | Delta | RequestOutput | ApiError
)  # a request's come in this order, and end with one of the last two
Result = TypeVar("Result")


class AsyncEngine:
    """Only the event loop may call this."""

    def __init__(self, model: ServedModel, waiting_limit: int) -> None:
        self.fault: str | None = None  # why the engine last failed, unless it has worked since
        self._model, self._limit = model, waiting_limit
        self._admitted: set[asyncio.Task[None]] = set()
        self._turn = asyncio.Lock()  # first come, first served
        self._recovery: asyncio.Task[None] | None = None
        self._engine_thread = ThreadPoolExecutor(1, "kogtune-engine")
        self._tokenizing = ThreadPoolExecutor(_TOKENIZING_THREADS, "kogtune-tokenizer")
        self.metrics = Metrics(lambda: len(self._admitted), lambda: self.fault is None)

    def require_room(self) -> None:
        if len(self._admitted) > self._limit:
            raise ApiError(429, f"the queue of {self._limit} requests is full; try again shortly", code="queue_full")

    def admit(self, kind: type[Body], content: bytes, post: Callable[[Event], None]) -> asyncio.Task[None]:
        """Cancelling the task gives up its place, or stops its kernel."""
        self.require_room()
        self._recovery = self._recovery or asyncio.create_task(self._recover())
        task = asyncio.create_task(self._serve(kind, content, post))
        self._admitted.add(task)
        task.add_done_callback(self._admitted.discard)
        return task

    async def dismiss(self) -> None:
        tasks = [*self._admitted, *filter(None, [self._recovery])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def close(self) -> None:
        for threads in (self._engine_thread, self._tokenizing):
            threads.shutdown()

    async def _serve(self, kind: type[Body], content: bytes, post: Callable[[Event], None]) -> None:
        loop = asyncio.get_running_loop()
        try:
            parsed = await loop.run_in_executor(self._tokenizing, self._model.prepare, kind, content)
            post(parsed)
            try:
                post(await self._in_turn(self._answer, parsed, lambda delta: loop.call_soon_threadsafe(post, delta)))
            finally:
                parsed.request.abandoned.set()
        except ApiError as error:
            post(error)
        except Exception as error:  # its message could quote the prompt
            log.error("A request failed with %s.", type(error).__name__)
            post(ApiError(500, f"the server failed on this request ({type(error).__name__})"))
        except asyncio.CancelledError:
            post(ApiError(503, "the server is shutting down"))  # the other cause is that nobody is listening
            raise

    async def _recover(self) -> None:
        """A load balancer sends nothing to a server that isn't healthy, so no request would show that it works."""
        while True:
            await asyncio.sleep(_RECHECK_S)
            if self.fault:
                with suppress(ApiError):
                    await self._in_turn(self._check)

    async def _in_turn(self, work: Callable[..., Result], *arguments: object) -> Result:
        async with self._turn:
            return await asyncio.get_running_loop().run_in_executor(self._engine_thread, work, *arguments)

    # The rest run on the engine's thread, where a fault is seen even if its request has been cancelled.

    def _answer(self, parsed: ParsedRequest, send: Callable[[Delta], None]) -> RequestOutput:
        with self._noting_faults():
            output = self._model.answer(parsed, send)
        if output.reply.token_ids:
            self.fault = None
        self.metrics.count_reply(len(parsed.request.prompt), output.reply)
        return output

    def _check(self) -> None:
        with self._noting_faults():
            self._model.check()
        self.fault = None

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self.fault is None:
                log.error("The engine failed: %s.", first_line(error))
            self.fault = first_line(error)
            raise ApiError(500, f"the engine failed: {self.fault}", code="engine_fault") from None
