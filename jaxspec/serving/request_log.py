"""One log line for each request. An error's message may quote a prompt, so a line gives only its code and field."""

import dataclasses
import time
from collections.abc import Callable
from urllib.parse import quote

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxspec.errors import notices
from jaxspec.serving.errors import ApiError
from jaxspec.serving.events import Ending, Usage

_POLLED = ("/health", "/metrics", "/page/")


@dataclasses.dataclass
class Record:
    """What the routes learn about a request. It travels in the ASGI scope."""

    status: int = 500
    error: ApiError | None = None  # Its status counts, even if the stream had started with 200.
    endings: list[Ending] = dataclasses.field(default_factory=list)
    usage: Usage | None = None
    is_forwarded: bool = False  # A model's own process logs it.


def record_of(scope: Scope) -> Record:
    return scope["jaxspec.record"]


class RequestLog:
    """ASGI middleware that logs and counts a request when it ends. Polls that succeed are left out."""

    def __init__(self, app: ASGIApp, count: Callable[[int], None]) -> None:
        self._app, self._count = app, count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["jaxspec.record"] = record = Record()
        start = time.perf_counter()

        async def noting_status(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
            await send(message)

        try:
            await self._app(scope, receive, noting_status)
        finally:
            status = record.error.status if record.error else record.status
            if not record.is_forwarded and (status != 200 or not scope["path"].startswith(_POLLED)):
                self._count(status)
                figures = " ".join([*_cause(record), *_figures(record.usage)])
                seconds = time.perf_counter() - start
                line = f"{_printable(scope['method'])} {_printable(scope['path'])} {status} {seconds:.2f}s {figures}"
                notices.info("%s", line.rstrip())
            record.error = None  # Its traceback leads back to this record, and holds the body.


def _printable(text: str) -> str:
    return quote(text[:100], errors="replace")


def _cause(record: Record) -> list[str]:
    if error := record.error:
        return [f"cause={error.code}", *([f"field={_printable(error.param)}"] if error.param else [])]
    reasons = sorted({ending.reason for ending in record.endings})
    return [f"cause={','.join(reasons)}"] if reasons else []


def _figures(usage: Usage | None) -> list[str]:
    if usage is None:
        return []
    return [
        f"prompt={usage.prompt_tokens} cached={usage.cached_tokens} generated={usage.generated_tokens}",
        f"drafted={usage.drafted} accepted={usage.accepted}",
        f"prefill_tok_s={usage.prefill_tok_s:.1f} decode_tok_s={usage.decode_tok_s:.1f}",
    ]
