"""The server's side of the engine: a `Generation` goes in, and `Event`s come out."""

import asyncio
import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any

from jaxspec.engine.answer import Answer
from jaxspec.engine.engine import Engine
from jaxspec.engine.loading.vision import open_vision
from jaxspec.engine.options import DEFAULT_SAMPLER, Request
from jaxspec.engine.requests import encode_with_images
from jaxspec.engine.results import Chunk, Progress, Result
from jaxspec.errors import InputError, naming_fields
from jaxspec.serving.config import served_name
from jaxspec.serving.errors import ApiError
from jaxspec.serving.events import CallPiece, Ending, Event, Generation, Usage
from jaxspec.serving.protocols.history import with_notes
from jaxspec.text.images import has_images

Inbox = asyncio.Queue[tuple[int, Chunk | Progress | Exception]]


class Backend:
    """`defaults` are the options of a request that states none. Strangers share drafts only within a salt."""

    def __init__(
        self, engine: Engine, defaults: dict[str, Any], alias: str | None, has_strangers: bool = False
    ) -> None:
        self._engine, self._defaults, self._has_strangers = engine, defaults, has_strangers
        self.tokenizer, self.vocabulary_size = engine.tokenizer, engine.vocabulary_size
        self.slots, self.max_context = engine.slots, engine.max_context
        self.model_name = alias or served_name(engine.settings["model"])

    @property
    def running(self) -> int:
        return self._engine.running

    @property
    def waiting(self) -> int:
        return self._engine.waiting

    @property
    def properties(self) -> dict[str, Any]:
        """As llama.cpp's /props has them."""
        vocabulary, stated = self.tokenizer.vocabulary, self._defaults.items()
        sampler = DEFAULT_SAMPLER | self._engine.model.source.checkpoint.sampling_defaults
        sampler |= {name: value for name, value in stated if name in sampler and value is not None}
        return {
            "default_generation_settings": {"n_ctx": self.max_context, "params": sampler},
            **{"total_slots": self.slots, "model_alias": self.model_name, "model_path": self.model_name},
            "chat_template": vocabulary.chat_templates.get("default", ""),
            **{name: vocabulary.named_tokens.get(name, "") for name in ("bos_token", "eos_token")},
            "modalities": {"vision": self.reads_images, "audio": False},
        }

    def prepare(self, generation: Generation) -> "Job":
        """Tokenizes the prompts and builds the grammar, which takes a while. Any thread may call it."""
        with self._request(generation) as request:
            prepared = [
                self._engine.prepare(self._readable(prompt), request, generation.choices)
                for prompt in generation.prompts
            ]
        answers = [answer for choices in prepared for answer in choices]
        # Counts of accepted drafts could spell out another's answer.
        if self._has_strangers and not request.cache_salt:
            for answer in answers:
                answer.is_remembered = False
        return Job(self, generation, answers)

    def start(self, job: "Job") -> None:
        for answer in job.answers:
            self._engine.submit(answer, answer.on_chunk)

    def cancel(self, job: "Job") -> None:
        for answer in job.answers:
            answer.cancel()

    def stepping(self, on_failure: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
        """`on_failure` is called if no further answer can run."""
        return self._engine.stepping()

    def encode(self, generation: Generation) -> list[int]:
        """The token ids of the first prompt, even if the context would not hold them."""
        with self._request(generation) as request:
            return list(encode_with_images(self._engine.model, self._readable(generation.prompts[0]), request).ids)

    @property
    def reads_images(self) -> bool:
        with contextlib.suppress(InputError):
            return bool(open_vision(self._engine.model, may_fetch=False))
        return False

    def _readable(self, prompt: Any) -> Any:
        return with_notes(prompt, self.reads_images) if has_images(prompt) else prompt

    @contextlib.contextmanager
    def _request(self, generation: Generation) -> Iterator[Request]:
        """Refusals from within the block name the protocol's fields."""
        options: dict[str, Any] = self._defaults | generation.options | {"is_local": False}
        if options.get("raw"):  # The default level of reasoning acts through the chat template.
            options["reasoning"] = None
        chat = generation.prompts[0]
        if "system" not in generation.options and (
            options.get("raw") or chat[0].get("role") in ("system", "developer")
        ):
            options["system"] = None
        try:
            with naming_fields(
                {each.name: each.name for each in dataclasses.fields(Request)} | dict(generation.field_names)
            ):
                yield Request(**options)
        except InputError as error:
            raise ApiError.of(error, generation.field_names) from None


class Job:
    """The answers to one request, one for each choice."""

    def __init__(self, backend: Backend, generation: Generation, answers: list[Answer]) -> None:
        self._backend, self.answers, self.generation = backend, answers, generation
        self.prompt_ids = [answer.prompt.ids for answer in answers]
        self._inbox: Inbox = asyncio.Queue()
        self._endings: dict[int, Ending] = {}
        self._logprobs: list[list[Any]] = [[] for _ in answers]
        self._prompt_logprobs: list[list[Any]] = [[] for _ in answers]

    def start(self) -> None:
        for choice, answer in enumerate(self.answers):
            answer.on_chunk = forward = _forwarder(self._inbox, choice, self.generation.stream)
            if self.generation.reports_progress:
                answer.on_progress = forward
        self._backend.start(self)

    def cancel(self) -> None:
        self._backend.cancel(self)

    async def next_event(self) -> Event:
        """Nothing is lost if the wait is cancelled."""
        while True:
            choice, chunk = await self._inbox.get()
            if isinstance(chunk, Exception):
                raise ApiError.of(chunk, self.generation.field_names)
            if isinstance(chunk, Progress):
                return Event(choice, progress=chunk)
            event = _streamed(choice, chunk) if self.generation.stream else self._gathered(choice, chunk)
            if chunk.result:
                return self._ended(event, chunk.result)
            if self.generation.stream:
                return event

    def _gathered(self, choice: int, chunk: Chunk) -> Event:
        """Keeps the log-probabilities until the last chunk, whose result has everything else."""
        self._logprobs[choice] += chunk.logprobs
        self._prompt_logprobs[choice] += chunk.prompt_logprobs
        if not (result := chunk.result):
            return Event(choice)
        calls = [CallPiece(call.name, json.dumps(call.arguments, ensure_ascii=False)) for call in result.tool_calls]
        return Event(
            choice, result.reasoning, result.text, calls, self._logprobs[choice], self._prompt_logprobs[choice]
        )

    def _ended(self, event: Event, result: Result) -> Event:
        stats = result.stats
        reason: Any
        if result.finish_reason == "length":
            is_full = stats.prompt_tokens + stats.generated_tokens >= self._backend.max_context
            reason = "context" if is_full else "max_tokens"
        elif result.tool_calls:
            reason = "tool_calls"
        else:
            reason = "stop_string" if result.stop_string else "end_token"
        reasoning_tokens = len(self._backend.tokenizer.encode_as_text(result.reasoning)) if result.reasoning else 0
        ending = Ending(reason, result.stop_string, min(reasoning_tokens, stats.generated_tokens), stats)
        self._endings[event.choice] = ending
        usage = None
        if len(self._endings) == len(self.answers):
            usage = Usage.of([self._endings[choice] for choice in sorted(self._endings)], self.generation.choices)
        return dataclasses.replace(event, ending=ending, usage=usage)


def _streamed(choice: int, chunk: Chunk) -> Event:
    calls = [CallPiece(delta.name, delta.arguments) for delta in chunk.call_deltas]
    return Event(choice, chunk.reasoning, chunk.text, calls, chunk.logprobs, chunk.prompt_logprobs, span=chunk.span)


def _forwarder(inbox: Inbox, choice: int, stream: bool) -> Callable[[Chunk | Progress | Exception], None]:
    """Hands chunks from the engine's thread to the event loop.

    It must not refer to the job: that cycle would keep the answers, and their grammars, until a full collection.
    """
    loop = asyncio.get_running_loop()

    def forward(chunk: Chunk | Progress | Exception) -> None:
        if stream or not isinstance(chunk, Chunk) or chunk.result or chunk.logprobs or chunk.prompt_logprobs:
            loop.call_soon_threadsafe(inbox.put_nowait, (choice, chunk))

    return forward
