"""Passes events from the scheduler's thread to the event loop."""

import asyncio
from collections import deque
from collections.abc import Callable

from kogtune.server.events import Event

Post = Callable[[Event], None]


class Handoff:
    """Runs calls on an event loop, in order. A step's tokens wake the loop once, as each wakeup is a system call."""

    def __init__(self) -> None:
        self._pending: deque[tuple[Post, Event]] = deque()
        self._is_scheduled = False

    def wrap(self, post: Post) -> Post:
        """Return a `post` that any thread may call. Call this on the event loop."""
        loop = asyncio.get_running_loop()

        def post_later(event: Event) -> None:
            self._pending.append((post, event))
            if not self._is_scheduled:
                self._is_scheduled = True
                loop.call_soon_threadsafe(self._drain)

        return post_later

    def _drain(self) -> None:
        self._is_scheduled = False  # first, so that an event is either counted below or schedules another drain
        for _ in range(len(self._pending)):
            post, event = self._pending.popleft()
            post(event)
