"""What a server has with one model or with several: its paths, the origin and the key before them, and the page."""

import datetime
import secrets
from collections.abc import Callable, Mapping
from typing import Any

import fastapi
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp

from jaxspec.errors import InputError
from jaxspec.serving import page
from jaxspec.serving.config import ServerOptions
from jaxspec.serving.errors import ApiError, hung_up, unknown_model
from jaxspec.serving.fields import Json
from jaxspec.serving.origins import OriginGuard
from jaxspec.serving.replies import error_response, json_response
from jaxspec.serving.request_log import RequestLog
from jaxspec.serving.uploads import json_object, read_upload

# The paths that need a model, with their handlers' names. Those that start with /v1 also work without it.
_MODEL_ROUTES = {
    "POST /v1/chat/completions": "chat",
    "POST /v1/completions": "completions",
    "POST /v1/responses": "responses",
    "POST /v1/messages": "messages",
    "POST /v1/messages/count_tokens": "count_tokens",
    "POST /completion": "native_completion",
    "POST /infill": "infill",
    "POST /tokenize": "tokenize",
    "POST /detokenize": "detokenize",
    "POST /apply-template": "apply_template",
    "GET /props": "props",
    "GET /metrics": "show_metrics",
}
Models = Callable[[], Mapping[str, Json]]  # By name, what is known of each.


class _OwnRoutes:
    def __init__(self, options: ServerOptions, models: Models) -> None:
        self._options, self._models = options, models
        self._started = datetime.datetime.now(datetime.UTC).replace(microsecond=0)

    async def require_key(self, http: Request) -> None:
        keys = [key.encode() for key in self._options.keys]
        scheme, _, token = http.headers.get("authorization", "").partition(" ")
        given = http.headers.get("x-api-key", ""), token if scheme.lower() == "bearer" else ""
        if keys and not any(secrets.compare_digest(each.encode("latin-1"), key) for each in given for key in keys):
            message = "The API key is missing or wrong. Send it as a bearer token, or in x-api-key."
            raise ApiError(401, message, code="invalid_api_key")

    async def health(self) -> Response:
        return json_response({"status": "ok"})

    async def models(self) -> Response:
        names = list(self._models())
        paging = {"has_more": False, "first_id": names[0], "last_id": names[-1]}  # Anthropic's clients read these.
        return json_response({"object": "list", "data": list(map(self._described, names))} | paging)

    async def model(self, id: str) -> Response:
        if id not in self._models():
            raise unknown_model(id, self._models())
        return json_response(self._described(id))

    async def render(self, http: Request) -> Response:
        return json_response({"html": await page.rendered(json_object(await read_upload(http, self._options.timeout)))})

    def _described(self, name: str) -> Json:
        """With the fields of OpenAI, of vLLM and of Anthropic."""
        return {
            **{"id": name, "object": "model", "created": int(self._started.timestamp()), "owned_by": "jaxspec"},
            **{"type": "model", "display_name": name, "created_at": self._started.isoformat(), "lifecycle": "active"},
            **self._models()[name],
        }


async def _refuse(http: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        code = "unknown_route" if error.status_code == 404 else "wrong_method"
        error = ApiError(error.status_code, f"{error.detail}: {http.method} {http.scope['path'][:100]}", code=code)
    elif isinstance(error, ClientDisconnect):
        error = hung_up()
    return error_response(ApiError.of(error), http.scope)


def new_front(
    options: ServerOptions, handler_of: Callable[[str], Any], models: Models, count: Callable[[int], None]
) -> ASGIApp:
    own = _OwnRoutes(options, models)
    api = fastapi.FastAPI(openapi_url=None, dependencies=[fastapi.Depends(OriginGuard(options).require_trusted)])
    handlers = {route: handler_of(name) for route, name in _MODEL_ROUTES.items()}
    handlers |= {"GET /v1/models": own.models, "GET /v1/models/{id:path}": own.model, "POST /page/render": own.render}
    for route, handler in handlers.items():
        method, path = route.split()
        for each in {path, path.removeprefix("/v1")}:
            api.add_api_route(each, handler, methods=[method], dependencies=[fastapi.Depends(own.require_key)])
    for path in ("/health", "/v1/health"):
        api.get(path)(own.health)
    api.get("/")(page.index)
    api.get("/page/{name}")(page.file)
    for kind in (ApiError, InputError, HTTPException, ClientDisconnect, Exception):
        api.add_exception_handler(kind, _refuse)

    app: ASGIApp = api
    if options.cors:  # Around the whole app, so that a page can read a 500 too.
        app = CORSMiddleware(app, options.cors, ["GET", "POST"], ["*"], expose_headers=["Retry-After"])
    return RequestLog(app, count)
