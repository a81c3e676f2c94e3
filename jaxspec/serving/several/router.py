"""Passes each request on to its model's process, and the reply back as it comes."""

import asyncio
import socket
import tempfile
from collections.abc import Mapping
from pathlib import Path

import aiohttp
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jaxspec.errors import notices
from jaxspec.serving.errors import ApiError
from jaxspec.serving.fields import Json
from jaxspec.serving.front import new_front
from jaxspec.serving.http_server import Server
from jaxspec.serving.replies import error_response, is_anthropic
from jaxspec.serving.request_log import record_of
from jaxspec.serving.several.pool import Model, Pool
from jaxspec.serving.several.worker import Orders
from jaxspec.serving.uploads import json_object, read_upload

_OWN_HEADERS = (b"date", b"server", b"transfer-encoding", b"connection")


class _Relay(Response):
    def __init__(self, pool: Pool, model: Model, data: bytearray) -> None:
        super().__init__()
        self._pool, self._model, self._data = pool, model, data

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        relaying, hanging_up = asyncio.create_task(self._relay(scope, receive, send)), asyncio.ensure_future(receive())
        try:
            await asyncio.wait([relaying, hanging_up], return_when=asyncio.FIRST_COMPLETED)
            if relaying.done():
                relaying.result()
            else:
                record_of(scope).is_forwarded = True
        finally:
            relaying.cancel()
            hanging_up.cancel()

    async def _relay(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_streaming, headers = False, {"anthropic-version": "2023-06-01"} if is_anthropic(scope) else {}
        try:
            async with (
                self._pool.using(self._model, is_poll=scope["method"] == "GET") as client,
                client.request(scope["method"], scope["path"], data=self._data, headers=headers) as reply,
            ):
                kept = [(name, value) for name, value in reply.raw_headers if name.lower() not in _OWN_HEADERS]
                last = b"" if reply.content_type == "text/event-stream" else await reply.read()
                await send({"type": "http.response.start", "status": reply.status, "headers": kept})
                is_streaming = True
                async for piece in reply.content.iter_any():
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
                record_of(scope).is_forwarded = True
        except ApiError as error:
            return await error_response(error, scope)(scope, receive, send)
        except aiohttp.ClientError:
            message = f"The process of the model {self._model.name} has stopped. The next request loads it again."
            failure = error_response(ApiError(502, message, code="model_stopped"), scope)
            if not is_streaming:
                return await failure(scope, receive, send)
            last = b"\n\nevent: error\ndata: " + bytes(failure.body) + b"\n\n"
        await send({"type": "http.response.body", "body": last})


class _Router(Server):
    pool: Pool

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await super().shutdown(sockets)
        await self.pool.close()


def serve_several(listener: socket.socket, sources: Mapping[str, str], orders: Orders) -> None:
    """`sources` has each model by the name that requests give."""

    async def forward(http: Request) -> Response:
        data, name = await read_upload(http, orders.options.timeout), http.query_params.get("model")
        if http.method == "POST" and len(sources) > 1:
            fields = json_object(data) if len(data) < 2**16 else await asyncio.to_thread(json_object, data)
            name = fields.get("model", name)
        model = pool.named(name)
        if http.scope["path"] == "/metrics" and not model.client:  # A poll wakes no model.
            return Response(media_type="text/plain")
        return _Relay(pool, model, data)

    def described() -> dict[str, Json]:
        return {
            name: {"status": {"value": model.status}, "max_model_len": model.context, "max_input_tokens": model.context}
            for name, model in pool.models.items()
        }

    with tempfile.TemporaryDirectory(prefix="jaxspec-") as folder:
        pool = Pool(sources, orders, Path(folder))
        server = _Router.of(new_front(orders.options, lambda _: forward, described, lambda _: None), orders.options)
        server.pool = pool
        notices.info("Models, each loaded on first use: %s.", ", ".join(sources))
        server.announce_and_run(listener, orders.options)
