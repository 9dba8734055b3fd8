"""The scheduler's blocking client: one request, read as an iterator."""

import threading
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Self

from kogtune.engine.runtime.core import EngineCore
from kogtune.engine.runtime.reader import reply_builder
from kogtune.engine.runtime.reply import Reply
from kogtune.engine.runtime.request import Request
from kogtune.engine.runtime.scheduler import Token


class Stream(Iterator[str]):
    """A reply's text, one piece for each token. A piece is empty while a character is incomplete, or held back.

    The reply is generated in the background, and is buffered until it is read. Closing or dropping the stream
    cancels the rest.
    """

    _is_closed = True  # `__del__` has nothing to cancel if the constructor fails

    def __init__(self, core: EngineCore, request: Request, stop: Collection[str] = ()) -> None:
        self._core, self._request, self._builder = core, request, reply_builder(core, request, stop)
        self._reading = threading.RLock()
        # The scheduler refers only to this queue, so that it doesn't keep a dropped stream alive. None ends it.
        self._unread = unread = SimpleQueue[Token | None]()
        self._run = core.scheduler.submit(request, unread.put)
        self._run.add_done_callback(lambda _run: unread.put(None))
        self._is_closed = False

    def __next__(self) -> str:
        with self._reading:
            if self._is_closed:
                raise StopIteration
            try:
                token = self._unread.get()
                while token is not None and self._builder.finish_reason:  # made after a stop string
                    token = self._unread.get()
            except BaseException:  # Ctrl-C, which shouldn't have to wait for a slow step
                self._abort(wait=False)
                raise
            if token is not None:
                return self._builder.push(token)
            self._is_closed = True
            if not self._run.cancelled() and self._run.exception():
                raise self._take_error()
            raise StopIteration

    def reply(self) -> Reply:
        """Wait for the rest, and return the whole reply. After `close`, it has only what had been read."""
        for _ in self:
            pass
        return self._builder.build(self._run)

    def close(self) -> None:
        """Cancel the rest of the reply, and wait until it has stopped."""
        self._abort(wait=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __del__(self) -> None:
        self.close()

    def _take_error(self) -> BaseException:
        """Remove the request's error. Kept here, its traceback would form a cycle that holds the GPU's memory."""
        error, self._run = self._run.exception(), Future()
        self._run.cancel()
        assert error
        return error

    def _abort(self, wait: bool) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._core.scheduler.abort(self._request, wait)
