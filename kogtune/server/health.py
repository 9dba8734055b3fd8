"""Tracks whether the engine works, for `/health`."""

import asyncio
import logging
from concurrent.futures import Future
from contextlib import suppress

from kogtune.engine.errors import first_line
from kogtune.engine.runtime.core import EngineCore
from kogtune.engine.runtime.request import make_request
from kogtune.engine.runtime.scheduler import RunInfo
from kogtune.engine.sampling.params import SamplingParams

log = logging.getLogger("kogtune")

_RECHECK_S = 5.0


class Health:
    def __init__(self, core: EngineCore) -> None:
        self._core = core
        self.fault: str | None = None  # why the engine last failed, unless it has made a token since

    def check(self) -> Future[RunInfo]:
        """Submit a request for one token, whose future raises unless the device can make it."""
        request = make_request(self._core.target, [0], 1, SamplingParams(temperature=0.0))
        return self._core.scheduler.submit(request, lambda _token: self.record_success())

    def record_success(self) -> None:
        self.fault = None

    def record_failure(self, error: BaseException) -> None:
        if self.fault is None:
            log.error("The engine failed: %s.", first_line(error))
        self.fault = first_line(error)

    async def recheck_forever(self) -> None:
        """Retry a failed engine. A load balancer sends it no requests, so nothing else would show that it recovered."""
        while True:
            await asyncio.sleep(_RECHECK_S)
            if self.fault:
                with suppress(Exception):  # the first fault stays on record
                    # Shielded, because only the scheduler may cancel its futures.
                    await asyncio.shield(asyncio.wrap_future(self.check()))
