"""One model's routes, and the length of the queue before them."""

from collections.abc import Callable
from typing import Any, TypeVar

import prometheus_client
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from jaxspec.errors import ContextLengthError
from jaxspec.serving.backend import Backend
from jaxspec.serving.config import ServerOptions
from jaxspec.serving.errors import ApiError
from jaxspec.serving.events import Generation
from jaxspec.serving.exchange import Exchange
from jaxspec.serving.fields import Json, parse
from jaxspec.serving.front import new_front
from jaxspec.serving.metrics import Metrics
from jaxspec.serving.preparing import Lane, Preparers
from jaxspec.serving.protocols.base import GenerationBody
from jaxspec.serving.protocols.chat import ChatBody
from jaxspec.serving.protocols.completions import Completion
from jaxspec.serving.protocols.llama_cpp import Infill, NativeCompletion
from jaxspec.serving.protocols.messages import Messages
from jaxspec.serving.protocols.responses import Responses
from jaxspec.serving.protocols.tokens import ApplyTemplate, Detokenize, Tokenize
from jaxspec.serving.replies import json_response
from jaxspec.serving.uploads import json_object, read_upload

Outcome = TypeVar("Outcome")
_SMALL_BODY_BYTES = 32 * 1024  # Up to here, parsing costs the event loop less than handing it to a thread.


class Routes:
    def __init__(self, backend: Backend, options: ServerOptions) -> None:
        self._backend, self._options, self._preparers = backend, options, Preparers()
        self.metrics = Metrics(backend, self._preparers)

    async def chat(self, http: Request) -> Response:
        return await self._generate(http, ChatBody)

    async def completions(self, http: Request) -> Response:
        return await self._generate(http, Completion)

    async def responses(self, http: Request) -> Response:
        return await self._generate(http, Responses)

    async def messages(self, http: Request) -> Response:
        return await self._generate(http, Messages)

    async def count_tokens(self, http: Request) -> Response:
        def count(body: Messages) -> Json:
            return {"input_tokens": len(self._backend.encode(body.generation()))}

        return await self._answer_aside(http, Messages, count)

    async def tokenize(self, http: Request) -> Response:
        return await self._answer_aside(http, Tokenize, lambda body: body.answer(self._backend))

    async def detokenize(self, http: Request) -> Response:
        return await self._answer_aside(http, Detokenize, lambda body: body.answer(self._backend))

    async def apply_template(self, http: Request) -> Response:
        return await self._answer_aside(http, ApplyTemplate, lambda body: body.answer(self._backend))

    async def native_completion(self, http: Request) -> Response:
        return await self._generate(http, NativeCompletion)

    async def infill(self, http: Request) -> Response:
        return await self._generate(http, Infill)

    async def props(self) -> Response:
        return json_response(self._backend.properties)

    async def show_metrics(self) -> Response:
        text = prometheus_client.generate_latest(self.metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _generate(self, http: Request, kind: type[GenerationBody]) -> Response:
        backend = self._backend
        data = await read_upload(http, self._options.timeout)

        def read() -> tuple[GenerationBody, Generation]:
            fields = json_object(data)
            _require_few_items(fields, backend.max_context)
            body = parse(kind, fields, self._options.strict_fields)
            return body, body.generation()

        body, generation = read() if len(data) <= _SMALL_BODY_BYTES else await self._aside("prompts", http, read)
        answers = len(generation.prompts) * generation.choices
        self._require_room(answers, self._preparers.count)
        lane: Lane = "grammars" if generation.may_need_grammar else "prompts"
        job = await self._aside(lane, http, lambda: backend.prepare(generation))
        reply = body.reply(backend.model_name, backend.tokenizer, job.prompt_ids)
        self._require_room(answers)
        job.start()
        return Exchange(job, reply, self.metrics)

    async def _answer_aside(self, http: Request, kind: type[Any], answer: Callable[[Any], Json]) -> Response:
        """For the routes that need only the tokenizer. No context bounds their work, so they share one thread."""
        data = await read_upload(http, self._options.timeout)

        def respond() -> Response:
            return json_response(answer(parse(kind, json_object(data), self._options.strict_fields)))

        return await self._aside("tokens", http, respond)

    async def _aside(self, lane: Lane, http: Request, work: Callable[[], Outcome]) -> Outcome:
        if self._preparers.count >= self._backend.slots + self._options.queue:
            raise _busy()
        return await self._preparers.run(lane, http.receive, work)

    def _require_room(self, answers: int, preparing: int = 0) -> None:
        """An idle server takes any request, even one with more choices than its slots and queue hold."""
        held = self._backend.running + self._backend.waiting + preparing
        if held and held + answers > self._backend.slots + self._options.queue:
            raise _busy()


def _require_few_items(fields: Json, context: int) -> None:
    """Each message or id is a token at least, and validating 100,000 of them would take seconds."""
    for name in ("messages", "input", "prompt"):
        if isinstance(items := fields.get(name), list) and len(items) > context:
            error = ContextLengthError(len(items), context, "Shorten the prompt.", is_lower_bound=True)
            raise ApiError.of(error, {"prompt": name})


def _busy() -> ApiError:
    return ApiError(429, "The server is busy, and its queue is full. Try again shortly.", code="busy")


def new_app(backend: Backend, options: ServerOptions) -> ASGIApp:
    routes = Routes(backend, options)
    models = {backend.model_name: {"max_model_len": backend.max_context, "max_input_tokens": backend.max_context}}
    return new_front(options, lambda name: getattr(routes, name), lambda: models, routes.metrics.count_request)
