"""Replies of one JSON object."""

import json
from typing import Any

from starlette.responses import Response
from starlette.types import Scope

from jaxspec.serving.errors import ApiError
from jaxspec.serving.request_log import record_of


def json_response(content: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, since an error may quote half a surrogate pair. llama.vim allows no space after a colon."""
    return Response(json.dumps(content, separators=(",", ":")), status, headers, "application/json")


def is_anthropic(scope: Scope) -> bool:
    return scope["path"].removeprefix("/v1").startswith("/messages") or b"anthropic-version" in dict(scope["headers"])


def error_response(error: ApiError, scope: Scope) -> Response:
    """The error in the shape of the client's protocol. It also goes into the request's log line."""
    record_of(scope).error = error
    return json_response(
        error.for_anthropic() if is_anthropic(scope) else error.for_openai(), error.status, error.headers
    )
