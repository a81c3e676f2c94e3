"""Refusals, and their shapes in OpenAI's and Anthropic's protocols."""

from collections.abc import Iterable, Mapping
from typing import Any

from jaxspec.errors import CONTEXT_LENGTH_EXCEEDED, INVALID_VALUE, ContextLengthError, InputError, notices

UNSUPPORTED = "unsupported_parameter"

_OPENAI_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    429: "rate_limit_error",
    500: "server_error",
    502: "server_error",
    503: "server_error",
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    502: "api_error",
    503: "api_error",
}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 429: {"Retry-After": "1"}}
_MOST_NOTICES = 1024  # Clients choose the names in them, and must not be able to fill the log.
_given_notices: set[str] = set()


class ApiError(Exception):
    """A refusal. `param` is the field at fault, under the name that the client gave it."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception, field_names: Mapping[str, str] | None = None) -> "ApiError":
        """`field_names` has the protocol's names for the engine's options, where they differ."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, InputError):
            param = (field_names or {}).get(error.field or "", error.field)
            if isinstance(error, ContextLengthError):
                return _Overflow(error, param)
            return cls(400, str(error), param, error.code or INVALID_VALUE)
        message = f"The server failed on this request with {type(error).__name__}. Try again."
        return cls(500, message, code="server_error")

    @property
    def headers(self) -> dict[str, str]:
        return _HEADERS.get(self.status, {})

    def for_openai(self) -> dict[str, Any]:
        kind = _OPENAI_TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}


class _Overflow(ApiError):
    """A prompt beyond the context. Agents start compaction on the wording, and each vendor has its own."""

    def __init__(self, error: ContextLengthError, param: str | None) -> None:
        self._tokens, self._limit = error.prompt_tokens, error.max_context
        count = f"at least {self._tokens}" if error.is_lower_bound else self._tokens
        message = (
            f"This model's maximum context length is {self._limit} tokens. However, the prompt has {count} tokens, "
            "and the answer needs room too. Shorten the prompt."
        )
        super().__init__(400, message, param, CONTEXT_LENGTH_EXCEEDED)

    def for_anthropic(self) -> dict[str, Any]:
        message = f"prompt is too long: {self._tokens} tokens > {self._limit - 1} maximum. {self}"
        return ApiError(400, message).for_anthropic()


def invalid(param: str, message: str) -> ApiError:
    return ApiError(400, message, param, INVALID_VALUE)


def unsupported(param: str, message: str) -> ApiError:
    return ApiError(400, message, param, UNSUPPORTED)


def hung_up() -> ApiError:
    """nginx's status for a client that left. It reaches only the log and the metrics."""
    return ApiError(499, "The client hung up.", code="hung_up")


def notice_once(text: str) -> None:
    """Logs what was left out of a request. An agent sends the same at every turn."""
    if text not in _given_notices and len(_given_notices) < _MOST_NOTICES:
        _given_notices.add(text)
        notices.warning("%s", text)


def unknown_model(name: object, known: Iterable[str]) -> ApiError:
    message = f"There is no model {name!a:.100}. This server has {', '.join(map(ascii, known))}."
    return ApiError(404, message, "model", "model_not_found")
