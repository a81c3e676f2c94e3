"""llama.cpp's own `POST /completion` and `POST /infill`, which editors call."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field

from jaxspec.serving.errors import ApiError
from jaxspec.serving.events import Event
from jaxspec.serving.fields import Body, Count, Json, ListOf
from jaxspec.serving.protocols.base import GenerationBody, ReplyWriter
from jaxspec.serving.protocols.choices import timings
from jaxspec.serving.protocols.completions import Completion
from jaxspec.text.tokens.tokenizer import Tokenizer

_STOP_TYPES = {"max_tokens": "limit", "context": "limit", "stop_string": "word"}


class NativeCompletion(GenerationBody):
    ignored: ClassVar[Collection[str]] = ("t_max_prompt_ms", "n_keep", "n_cache_reuse")
    lacking: ClassVar[Mapping[str, Sequence[Any]]] = Completion.lacking

    prompt: str | ListOf[int]
    n_indent: Count | None = None
    t_max_predict_ms: Annotated[int, Field(ge=-1, le=2**31)] | None = None
    response_fields: Annotated[ListOf[str], Field(max_length=64)] | None = None

    @property
    def only_reads(self) -> bool:
        """Editors fill the prefix cache in this way."""
        return self._token_limit() == 0

    def reply(self, model: str, tokenizer: Tokenizer, prompt_ids: list[list[int]]) -> "NativeReply":
        return NativeReply(self, model)

    def _prompts(self) -> list[Any]:
        return [self.prompt]

    def _options(self) -> dict[str, Any]:
        options = {"raw": True, "n_indent": self.n_indent, "t_max_predict_ms": self.t_max_predict_ms}
        return options | ({"max_tokens": 1} if self.only_reads else {})


class OtherFile(Body):
    text: str
    filename: str = ""


class Infill(NativeCompletion):
    field_names: ClassVar[Mapping[str, str]] = {"suffix": "input_suffix"}

    input_prefix: str
    input_suffix: str
    input_extra: Annotated[ListOf[OtherFile], Field(max_length=1024)] = []  # noqa: RUF012  (pydantic copies it)
    prompt: str = ""  # The line so far.

    def _prompts(self) -> list[Any]:
        return [self.input_prefix + self.prompt]

    def _options(self) -> dict[str, Any]:
        files = [(file.filename, file.text) for file in self.input_extra]
        return super()._options() | {"suffix": self.input_suffix, "other_files": files}


class NativeReply(ReplyWriter):
    def __init__(self, body: NativeCompletion, model: str) -> None:
        self._body, self._model = body, model

    def translate(self, event: Event) -> Iterator[Json]:
        if event.usage:
            yield self.whole([event])
        elif event.text:
            yield {"index": 0, "content": event.text, "stop": False}

    def progress(self, field: Json) -> Json:
        return {"index": 0, "content": "", "stop": False} | field

    def failure(self, error: ApiError) -> Json:
        return error.for_openai()

    def whole(self, events: Sequence[Event]) -> Json:
        [event] = events
        ending, usage = event.ending, event.usage
        assert ending and usage
        reply = {
            **{"index": 0, "content": "" if self._body.only_reads else event.text, "stop": True, "model": self._model},
            **{"stop_type": _STOP_TYPES.get(ending.reason, "eos"), "stopping_word": ending.stop_string or ""},
            **{"tokens_predicted": usage.generated_tokens, "tokens_evaluated": usage.prompt_tokens},
            **{"tokens_cached": usage.cached_tokens, "truncated": ending.reason == "context"},
            "timings": (times := timings(usage)),
        }
        by_path = reply | {f"timings/{name}": value for name, value in times.items()}
        paths = self._body.response_fields
        return {path: by_path[path] for path in paths if path in by_path} if paths else reply

    def frame(self, event: Json) -> str:
        return f"data: {json.dumps(event)}\n\n"
