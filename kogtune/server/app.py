"""The HTTP routes. A request for a reply starts at `Routes._answer`."""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from kogtune.server.access import Uploads, require_access
from kogtune.server.anthropic.errors import error_body
from kogtune.server.anthropic.renderer import MessagesRenderer
from kogtune.server.anthropic.requests import MessagesBody, count_tokens
from kogtune.server.async_engine import AsyncEngine
from kogtune.server.delivery import Delivery
from kogtune.server.errors import ApiError, json_response, unsupported
from kogtune.server.events import Event, Protocol
from kogtune.server.input_processor import InputProcessor
from kogtune.server.metrics import outcome_of
from kogtune.server.openai.renderer import ChatRenderer, CompletionRenderer
from kogtune.server.openai.requests import ChatBody, CompletionBody
from kogtune.server.openai.tokenize import detokenize, tokenize
from kogtune.server.request_log import RequestLog, note
from kogtune.server.responses.renderer import ResponsesRenderer
from kogtune.server.responses.requests import ResponsesBody
from kogtune.server.responses.store import ResponseStore

_SCRIPTS = "playground", "api", "chat", "dom", "markdown", "settings", "turn"
_PLAYGROUND = {
    "/": ("index.html", "text/html"),
    "/playground.css": ("playground.css", "text/css"),
    "/markdown-it.mjs": ("vendor/markdown-it.mjs", "text/javascript"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in _SCRIPTS},
}
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}


class Routes:
    def __init__(self, engine: AsyncEngine, api_key: str | None) -> None:
        self._engine, self._api_key = engine, api_key
        self._started, self._uploads = int(time.time()), Uploads(engine.core.target.placement.max_context)
        self._responses = store = ResponseStore()
        self._protocols = {
            "/v1/chat/completions": Protocol(ChatBody.parse, ChatRenderer),
            "/v1/completions": Protocol(CompletionBody.parse, CompletionRenderer),
            "/v1/responses": Protocol(partial(ResponsesBody.parse, store), partial(ResponsesRenderer, store)),
            "/v1/messages": Protocol(MessagesBody.parse, MessagesRenderer, error_body),
        }
        # These need only the tokenizer. Each takes a body, and returns the response's JSON.
        self._tokenizer_routes: dict[str, Callable[[InputProcessor, bytes], object]] = {
            "/tokenize": tokenize,
            "/detokenize": detokenize,
            "/v1/messages/count_tokens": count_tokens,
        }

    def app(self, log_requests: bool) -> FastAPI:
        app = FastAPI(openapi_url=None, exception_handlers={ApiError: self._error, HTTPException: self._error})
        for path in self._protocols:
            app.post(path)(self._answer)
        for path in self._tokenizer_routes:
            app.post(path)(self._use_tokenizer)
        app.get("/v1/responses/{response_id}")(self.stored_response)
        app.delete("/v1/responses/{response_id}")(self.delete_response)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)
        app.api_route("/health", methods=["GET", "HEAD"])(self.health)
        app.get("/metrics")(self.metrics)
        for path in _PLAYGROUND:
            app.get(path)(_playground)
        if log_requests:
            app.add_middleware(RequestLog, unlogged_paths={"/health", "/metrics", *_PLAYGROUND})
        return app

    async def stored_response(self, request: Request, response_id: str) -> Response:
        require_access(request, self._api_key)
        if request.query_params.get("stream", "false") != "false":
            raise unsupported("stream", "a stored response can't be streamed again")
        return Response(self._responses.body(response_id), media_type="application/json")

    async def delete_response(self, request: Request, response_id: str) -> Response:
        require_access(request, self._api_key)
        self._responses.delete(response_id)
        return json_response({"id": response_id, "object": "response", "deleted": True})

    async def models(self, request: Request) -> Response:
        require_access(request, self._api_key)
        return json_response({"object": "list", "data": list(map(self._card, self._engine.inputs.names))})

    async def model(self, request: Request, name: str) -> Response:
        require_access(request, self._api_key)
        return json_response(self._card(self._engine.inputs.model_name(name)))

    async def health(self) -> Response:
        if fault := self._engine.health.fault:
            return json_response({"status": "faulted", "reason": fault}, 503)
        return json_response({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self._engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _answer(self, request: Request) -> Response:
        protocol = self._protocols[request.scope["route"].path]
        try:
            content = await self._read(request)
            events: asyncio.Queue[Event] = asyncio.Queue()  # never longer than the reply
            task = self._engine.submit(partial(protocol.parse, content), events.put_nowait)
            return Delivery(task, events, protocol, self._engine.metrics)
        except ApiError as error:
            self._engine.metrics.count_request(outcome := outcome_of(error))
            note(request.scope, outcome=outcome)
            raise

    async def _use_tokenizer(self, request: Request) -> Response:
        route, content = self._tokenizer_routes[request.scope["route"].path], await self._read(request)
        return await self._engine.use_tokenizer(lambda inputs: json_response(route(inputs, content)))

    async def _read(self, request: Request) -> bytes:
        require_access(request, self._api_key)
        self._engine.require_room()  # before the body takes any memory
        return await self._uploads.read(request)

    async def _error(self, request: Request, error: ApiError | HTTPException) -> Response:
        path = request.scope["path"]
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"{error.detail}: {request.method} {path[:100]}")
        bodies = (it.error_body for route, it in self._protocols.items() if f"{path}/".startswith(f"{route}/"))
        return error.response(next(bodies, ApiError.to_json))

    def _card(self, name: str) -> dict[str, Any]:
        engine = self._engine
        usual = {"id": name, "object": "model", "created": self._started, "owned_by": "kogtune"}
        return usual | {"max_model_len": engine.core.target.placement.max_context, "kogtune": engine.setup}


async def _playground(request: Request) -> Response:
    name, media_type = _PLAYGROUND[request.scope["route"].path]
    return Response(files("kogtune.server").joinpath(f"playground/{name}").read_bytes(), 200, _PAGE_HEADERS, media_type)
