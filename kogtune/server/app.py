"""The HTTP routes. A request for a reply starts at `Routes._answer`."""

import asyncio
import time
from functools import partial
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from kogtune.server.access import Uploads, require_access
from kogtune.server.async_engine import AsyncEngine
from kogtune.server.delivery import Delivery
from kogtune.server.errors import ApiError, json_response
from kogtune.server.events import Event, Protocol
from kogtune.server.metrics import outcome_of
from kogtune.server.openai.requests import ChatBody, CompletionBody
from kogtune.server.openai.responses import OpenAIRenderer

_CHAT = Protocol(ChatBody.parse, OpenAIRenderer)
_COMPLETION = Protocol(CompletionBody.parse, OpenAIRenderer)
_PLAYGROUND = {
    "/": ("index.html", "text/html"),
    "/playground.css": ("playground.css", "text/css"),
    "/markdown-it.mjs": ("vendor/markdown-it.mjs", "text/javascript"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in ("playground", "api", "chat", "markdown")},
}
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}


class Routes:
    def __init__(self, engine: AsyncEngine, api_key: str | None) -> None:
        self._engine, self._api_key = engine, api_key
        self._started, self._uploads = int(time.time()), Uploads(engine.core.target.placement.max_context)

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None, exception_handlers={ApiError: _error_response, HTTPException: _error_response})
        app.post("/v1/chat/completions")(self.chat)
        app.post("/v1/completions")(self.completion)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)
        app.api_route("/health", methods=["GET", "HEAD"])(self.health)
        app.get("/metrics")(self.metrics)
        for path in _PLAYGROUND:
            app.get(path)(_playground)
        return app

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, _CHAT)

    async def completion(self, request: Request) -> Response:
        return await self._answer(request, _COMPLETION)

    async def models(self, request: Request) -> Response:
        require_access(request, self._api_key)
        return json_response({"object": "list", "data": [self._card()]})

    async def model(self, request: Request, name: str) -> Response:
        require_access(request, self._api_key)
        self._engine.require_name(name)
        return json_response(self._card())

    async def health(self) -> Response:
        if fault := self._engine.health.fault:
            return json_response({"status": "faulted", "reason": fault}, 503)
        return json_response({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self._engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _answer(self, request: Request, protocol: Protocol) -> Response:
        try:
            require_access(request, self._api_key)
            self._engine.require_room()  # before the body takes any memory
            content = await self._uploads.read(request)
            events: asyncio.Queue[Event] = asyncio.Queue()  # never longer than the reply
            task = self._engine.submit(partial(protocol.parse, content), events.put_nowait)
            return Delivery(task, events, protocol.renderer, self._engine.metrics)
        except ApiError as error:
            self._engine.metrics.count_request(outcome_of(error))
            raise

    def _card(self) -> dict[str, Any]:
        engine = self._engine
        usual = {"id": engine.name, "object": "model", "created": self._started, "owned_by": "kogtune"}
        return usual | {"max_model_len": engine.core.target.placement.max_context, "kogtune": engine.setup}


async def _playground(request: Request) -> Response:
    name, media_type = _PLAYGROUND[request.scope["route"].path]
    return Response(files("kogtune.server").joinpath(f"playground/{name}").read_bytes(), 200, _PAGE_HEADERS, media_type)


async def _error_response(request: Request, error: ApiError | HTTPException) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path'][:100]}")
    return error.response()
