"""The scheduler's blocking client for several requests at once."""

import weakref
from collections.abc import Collection
from concurrent import futures
from concurrent.futures import Future
from functools import partial

from kogtune.engine.runtime.core import EngineCore
from kogtune.engine.runtime.reader import reply_builder
from kogtune.engine.runtime.reply import Reply, ReplyBuilder
from kogtune.engine.runtime.request import Request
from kogtune.engine.runtime.sequence import RunInfo, Token


def gather_replies(core: EngineCore, requests: list[Request], stop: Collection[str] = ()) -> list[Reply]:
    """Submit the requests together, and return their replies. The first failure, or Ctrl-C, aborts the rest."""
    builders = [reply_builder(core, request, stop) for request in requests]
    runs: list[Future[RunInfo]] = []
    try:
        callbacks = (partial(_push, weakref.ref(builder)) for builder in builders)
        runs += core.scheduler.submit_all(zip(requests, callbacks, strict=True))
        futures.wait(runs, return_when=futures.FIRST_EXCEPTION)
        if _errors(runs):
            raise _errors(runs)[0]
        return [builder.build(run) for builder, run in zip(builders, runs, strict=True)]
    finally:
        for request in reversed(requests):  # the waiting ones first, so that none of them starts
            core.scheduler.abort(request)
        runs.clear()  # an error's traceback has this frame, and a cycle would hold the GPU's memory


def _push(reference: weakref.ref[ReplyBuilder], token: Token) -> None:
    """A builder refers to the core, so the scheduler holds it weakly, or a failed request would keep both alive."""
    if builder := reference():
        builder.push(token)


def _errors(runs: list[Future[RunInfo]]) -> list[BaseException]:
    return [error for run in runs if run.done() and not run.cancelled() and (error := run.exception())]
