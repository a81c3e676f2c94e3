"""What a protocol has to supply, and the fields that all of them share."""

import abc
import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field, create_model

from jaxspec.engine.options import Option, Request, options_of
from jaxspec.engine.results import Progress
from jaxspec.ops.sampler_settings import MAX_BIASES
from jaxspec.serving.errors import ApiError, invalid, notice_once
from jaxspec.serving.events import Event, Generation
from jaxspec.serving.fields import Body, Json, ListOf, agreed, either
from jaxspec.text.tokens.tokenizer import Tokenizer

MAX_STOPS = 64
_TOO_FEW_TOKENS = "it should be at least 1, or -1 for no limit"
_SHARED = {name: option for name, option in options_of(Request).items() if option.fields is not None}


def _field(name: str, option: Option) -> tuple[Any, Any]:
    """An option's type and default for pydantic. Where it has no upper limit, the server sets one."""
    kind: Any = Literal[tuple(option.choices)] if option.choices else option.kind
    if option.within:
        low, high, *_ = *option.within, 2**31
        kind = Annotated[kind, Field(ge=low, le=high)]
    elif kind is str:
        kind = Annotated[str, Field(max_length=1024)]
    return kind | None, either(name, *option.fields) if option.fields else None


def _few_biases(biases: Any) -> Any:
    if isinstance(biases, dict) and len(biases) > MAX_BIASES:
        raise ValueError(f"it should have at most {MAX_BIASES} tokens")
    return biases


def _token_id(key: str) -> str:
    if not (key.isascii() and key.isdigit() and len(key) < 10):
        raise ValueError("the key should be a token id, in digits")
    return key


def _token_limit(value: int) -> int:
    if value < -1:
        raise ValueError(_TOO_FEW_TOKENS)
    return value


TokenLimit = Annotated[int, Field(ge=1)]
OptionalLimit = Annotated[int, AfterValidator(_token_limit)]
Stop = Annotated[str, Field(min_length=1, max_length=1024)]
Stops = Annotated[ListOf[Stop], Field(max_length=MAX_STOPS)]
Biases = dict[Annotated[str, AfterValidator(_token_id)], Annotated[float, Field(ge=-100, le=100)]]


class NamedSchema(Body):
    given: Json = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    given: Json | None = Field(None, alias="schema")  # The place for it in Responses, and in llama.cpp.

    def wanted_schema(self, field: str) -> Json | None:
        stated = self.json_schema.given if self.json_schema else self.given
        if self.type == "json_schema" and stated is None:
            raise invalid(field, f"{field} has the type json_schema and no schema. Add one.")
        if self.type == "text":
            return None
        return {"type": "object"} if stated is None else stated


class TextPart(Body):
    text: str


class Prediction(Body):
    type: Literal["content"] = "content"
    content: str | ListOf[TextPart]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class StructuredOutputs(Body, extra="forbid"):
    """vLLM's."""

    given: Json | None = Field(default=None, alias="json")
    grammar: str | None = None
    regex: str | None = None
    choice: ListOf[str] | None = None


_shared_fields: dict[str, Any] = {name: _field(name, option) for name, option in _SHARED.items()}
_SharedBody: Any = create_model("_SharedBody", __base__=Body, **_shared_fields)


class GenerationBody(_SharedBody):
    """A request for text. Every protocol takes these fields, even where its own schema lacks them."""

    field_names: ClassVar[Mapping[str, str]] = {}  # The protocol's names for the engine's options, where they differ.

    stream: bool = False
    return_progress: bool = False  # llama.cpp's.
    top_k: Annotated[int, Field(ge=-1)] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = either("seed", "sampling_seed")
    do_sample: bool = True
    stop: Stop | Stops | None = None
    stop_sequences: Stops | None = None
    max_tokens: OptionalLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    max_output_tokens: TokenLimit | None = None
    n_predict: OptionalLimit | None = either("n_predict", "num_predict", "max_new_tokens")
    response_format: ResponseFormat | None = None
    json_schema: Json | None = either("json_schema", "guided_json")  # llama.cpp's short form, and vLLM's.
    format: Literal["", "json"] | Json | None = None  # Ollama's.
    grammar: str | None = either("grammar", "guided_grammar", "ebnf")
    regex: str | None = either("regex", "guided_regex")
    choice: ListOf[str] | None = either("choice", "guided_choice")
    structured_outputs: StructuredOutputs = StructuredOutputs()
    samplers: str | ListOf[str] | None = None
    dry_sequence_breakers: Stops | None = None
    prediction: Prediction | str | None = None
    logit_bias: Annotated[Biases, BeforeValidator(_few_biases)] | None = None

    def generation(self) -> Generation:
        stops = [self.stop] if isinstance(self.stop, str) else self.stop
        schemas = {name: schema for name, schema in self._schemas().items() if schema is not None}
        options = {name: getattr(self, name) for name in _SHARED} | {
            "temperature": self.temperature if self.do_sample else self.temperature or 0,  # As in TGI.
            "max_tokens": self._token_limit(),
            "stop": [*(stops or ()), *self.stop_sequences] if self.stop_sequences else self.stop,
            "json_schema": agreed(schemas),
            "samplers": self.samplers,
            "dry_sequence_breakers": self.dry_sequence_breakers,
            "prediction": self.prediction.text if isinstance(self.prediction, Prediction) else self.prediction,
            # Clients of llama.cpp and vLLM write -1 for "none".
            "top_k": self.top_k and max(self.top_k, 0),
            "seed": None if self.seed is None or self.seed == -1 else self.seed % 2**64,
            "logit_bias": {int(id): bias for id, bias in (self.logit_bias or {}).items()} or None,
        }
        for name in ("grammar", "regex", "choice"):
            forms = {name: getattr(self, name) or None, "structured_outputs": getattr(self.structured_outputs, name)}
            options[name] = agreed(forms)
        stated = {name: value for name, value in (options | self._options()).items() if value is not None}
        if stated.get("max_tokens") == 0 and "prompt_logprobs" not in stated:
            raise invalid("max_tokens", f"max_tokens is invalid: {_TOO_FEW_TOKENS}.")
        names = {**self.field_names, "json_schema": next(iter(schemas), "response_format")}
        return Generation(
            self._prompts(), stated, names, self._choices(), self.stream, self.stream and self.return_progress
        )

    @abc.abstractmethod
    def reply(self, model: str, tokenizer: Tokenizer, prompt_ids: list[list[int]]) -> "ReplyWriter":
        """`prompt_ids` has the prompt of each choice."""

    @abc.abstractmethod
    def _prompts(self) -> list[Any]: ...

    @abc.abstractmethod
    def _options(self) -> dict[str, Any]:
        """The protocol's own fields, as options of the engine's `Request`. None leaves one out."""

    def _choices(self) -> int:
        return 1

    def _token_limit(self) -> int | None:
        limits = self.max_completion_tokens or self.max_tokens, self.max_output_tokens, self.n_predict
        return min((limit for limit in limits if limit is not None and limit >= 0), default=None)

    def _schemas(self) -> dict[str, Json | None]:
        """What each field that can hold a schema for the answer asks for."""
        ollama = self.format if isinstance(self.format, dict) else {"json": {"type": "object"}}.get(self.format or "")
        return wanted_schemas(response_format=self.response_format) | {
            "json_schema": self.json_schema,
            "format": ollama,
            "structured_outputs": self.structured_outputs.given,
        }


class ReplyWriter(abc.ABC):
    """Writes one request's events in a protocol: as server-sent events, or as one JSON object."""

    terminator: ClassVar[str] = ""  # What follows a stream's last event.

    def opening(self) -> Iterator[Json]:
        """What a stream starts with, before the prompt is read."""
        yield from ()

    @abc.abstractmethod
    def translate(self, event: Event) -> Iterator[Json]: ...

    @abc.abstractmethod
    def progress(self, field: Json) -> Json:
        """An event that means nothing in the protocol, with this field."""

    @abc.abstractmethod
    def failure(self, error: ApiError) -> Json:
        """The event that ends a stream which cannot go on."""

    @abc.abstractmethod
    def whole(self, events: Sequence[Event]) -> Json:
        """The reply that is not streamed, from one event for each choice, in the order of their arrival."""

    def frame(self, event: Json) -> str:
        return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


def wanted_schemas(**formats: ResponseFormat | None) -> dict[str, Json | None]:
    return {field: format.wanted_schema(field) for field, format in formats.items() if format}


def progress_field(progress: Progress) -> Json:
    total, cache, processed, seconds = progress
    return {"prompt_progress": {"total": total, "cache": cache, "processed": processed, "time_ms": 1000 * seconds}}


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex[:24]


def without_empty(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}


def function_tool(name: Any, description: Any, parameters: Any, strict: Any = None) -> Json:
    """A tool in the form of OpenAI's chats, which is the one that templates know."""
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


def tool_call(id: Any, name: str, arguments: Any) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def skip_hosted_tool(kind: str) -> None:
    notice_once(f"Skipping a tool of type {kind!a:.50}, which only its vendor's service provides.")
