"""The routes."""

import time
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from kogtune.server.access import Uploads, require_access
from kogtune.server.delivery import Delivery, outcome_of
from kogtune.server.errors import ApiError, json_response
from kogtune.server.model import ServedModel
from kogtune.server.protocol import Body, ChatBody, CompletionBody
from kogtune.server.turns import AsyncEngine

_PLAYGROUND = {
    "/": ("index.html", "text/html"),
    "/playground.css": ("playground.css", "text/css"),
    "/markdown-it.mjs": ("vendor/markdown-it.mjs", "text/javascript"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in ("playground", "api", "chat", "markdown")},
}
_PAGE_HEADERS = {"Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'"}


class Routes:
    def __init__(self, model: ServedModel, engine: AsyncEngine, api_key: str | None) -> None:
        self._model, self._engine, self._api_key = model, engine, api_key
        self._started, self._uploads = int(time.time()), Uploads(model.max_context)

    def app(self) -> FastAPI:
        app = FastAPI(openapi_url=None, exception_handlers={ApiError: _refusal, HTTPException: _refusal})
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
        return await self._answer(request, ChatBody)

    async def completion(self, request: Request) -> Response:
        return await self._answer(request, CompletionBody)

    async def models(self, request: Request) -> Response:
        require_access(request, self._api_key)
        return json_response({"object": "list", "data": [self._card()]})

    async def model(self, request: Request, name: str) -> Response:
        require_access(request, self._api_key)
        self._model.require_name(name)
        return json_response(self._card())

    async def health(self) -> Response:
        if fault := self._engine.fault:
            return json_response({"status": "faulted", "reason": fault}, 503)
        return json_response({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(self._engine.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _answer(self, request: Request, kind: type[Body]) -> Response:
        try:
            require_access(request, self._api_key)
            self._engine.require_room()  # before the body takes any memory
            return Delivery(self._engine, kind, await self._uploads.read(request), self._model.name)
        except ApiError as error:
            self._engine.metrics.count_request(outcome_of(error))
            raise

    def _card(self) -> dict[str, Any]:
        model = self._model
        usual = {"id": model.name, "object": "model", "created": self._started, "owned_by": "kogtune"}
        return usual | {"max_model_len": model.max_context, "kogtune": model.setup}


async def _playground(request: Request) -> Response:
    name, media_type = _PLAYGROUND[request.scope["route"].path]
    return Response(files("kogtune.server").joinpath(f"playground/{name}").read_bytes(), 200, _PAGE_HEADERS, media_type)


async def _refusal(request: Request, error: ApiError | HTTPException) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.scope['path'][:100]}")
    return error.response()
