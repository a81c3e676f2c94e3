"""One request for text, from its place in the queue to its last byte."""

import asyncio
from collections.abc import Iterable

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from jaxspec.serving.backend import Job
from jaxspec.serving.errors import ApiError, hung_up
from jaxspec.serving.events import Event
from jaxspec.serving.fields import Json
from jaxspec.serving.metrics import Metrics
from jaxspec.serving.protocols.base import ReplyWriter, progress_field
from jaxspec.serving.replies import error_response, json_response
from jaxspec.serving.request_log import Record, record_of

KEEP_ALIVE_SECONDS = 3.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would otherwise hold the events back.
]


class Exchange(Response):
    """Sends the reply to a job that has started. It watches the connection, so a hang-up frees the slots at once."""

    def __init__(self, job: Job, reply: ReplyWriter, metrics: Metrics) -> None:
        super().__init__()
        self._job, self._reply, self._metrics = job, reply, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        record, is_streamed = record_of(scope), self._job.generation.stream
        sending = asyncio.create_task(self._stream(record, send) if is_streamed else self._whole(scope, receive, send))
        hanging_up = asyncio.ensure_future(receive())  # The body has been read, so only a disconnect can come.
        try:
            await asyncio.wait([sending, hanging_up], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
            else:
                record.error = hung_up()
        finally:
            self._job.cancel()
            sending.cancel()
            hanging_up.cancel()

    async def _next_event(self, record: Record) -> Event:
        event = await self._job.next_event()
        if event.ending:
            self._metrics.count_answer(event.ending.stats)
            record.endings.append(event.ending)
            record.usage = event.usage
        return event

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            events = [await self._next_event(record_of(scope)) for _ in self._job.prompt_ids]
            response = json_response(self._reply.whole(events))
        except ApiError as error:
            response = error_response(error, scope)
        await response(scope, receive, send)

    async def _stream(self, record: Record, send: Send) -> None:
        reply, loop = self._reply, asyncio.get_running_loop()
        last_sent = loop.time()

        async def write(text: str, more: bool = True) -> None:
            nonlocal last_sent
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
            last_sent = loop.time()

        async def write_events(events: Iterable[Json]) -> None:
            if text := "".join(map(reply.frame, events)):
                await write(text)

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await write_events(reply.opening())
        try:
            while record.usage is None:
                try:
                    async with asyncio.timeout_at(last_sent + KEEP_ALIVE_SECONDS):
                        event = await self._next_event(record)
                except TimeoutError:  # A queue or a long prompt can outlast the patience of clients and proxies.
                    await write(": keep-alive\n\n")
                else:
                    progress = event.progress and [reply.progress(progress_field(event.progress))]
                    await write_events(progress or reply.translate(event))
        except ApiError as error:
            record.error = error
            await write_events([reply.failure(error)])
        await write(reply.terminator, more=False)
