"""The bodies of requests, and what they ask of the engine."""

from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import AliasChoices, Field

from jaxspec.engine.options import MAX_LOGPROBS
from jaxspec.serving.errors import ApiError

MAX_CHOICES = 16

# Fields that cannot change an answer.
_IGNORED = {
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "cache_prompt", "id_slot", "timings_per_token"),
}
# Fields that are not implemented, and the value at which each does nothing.
_NEUTRAL = {
    **{"echo": False, "suffix": "", "best_of": 1, "modalities": ["text"], "verbosity": "medium", "min_tokens": 0},
    **{"typical_p": 1, "tfs_z": 1, "mirostat": 0, "dry_multiplier": 0, "xtc_probability": 0, "dynatemp_range": 0},
}
_REASONING = {"none": "off", "minimal": "low", "xhigh": "high"}

Penalty = Annotated[float, Field(ge=-2, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
Count = Annotated[int, Field(ge=0, le=2**31)]
Stop = Annotated[str, Field(min_length=1, max_length=1024)]
TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]


def _either(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


class Body(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(strict=True, extra="allow", allow_inf_nan=False)


class StreamOptions(Body):
    include_usage: bool | None = None


class NamedSchema(Body):
    given: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    given: dict[str, Any] | None = Field(None, alias="schema")  # llama.cpp's place for it.

    def wanted_schema(self) -> dict[str, Any] | None:
        stated = self.json_schema.given if self.json_schema else self.given
        if self.type == "json_schema" and stated is None:
            raise ApiError(400, "response_format needs json_schema.schema. Add it.", "response_format")
        return None if self.type == "text" else {"type": "object"} if stated is None else stated


class Generation(Body):
    stream: bool = False
    stream_options: StreamOptions | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: Literal[-1] | Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    top_p: Share | None = None
    min_p: Share | None = None
    repeat_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = _either("repeat_penalty", "repetition_penalty")
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=64)] | None = None
    ignore_eos: bool | None = None
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] | None = None
    response_format: ResponseFormat | None = None
    max_draft_tokens: Count | None = _either("max_draft_tokens", "speculative.n_max")

    def options(self) -> dict[str, Any]:
        """The fields of an engine's `Request` that this body states."""
        same = ("temperature", "top_p", "min_p", "repeat_penalty", "presence_penalty", "frequency_penalty")
        options = {name: getattr(self, name) for name in (*same, "stop", "ignore_eos", "max_draft_tokens")}
        options |= {
            # Clients of llama.cpp and vLLM write -1 for "none".
            "max_tokens": self.max_completion_tokens or (None if self.max_tokens == -1 else self.max_tokens),
            "top_k": self.top_k and max(self.top_k, 0),
            "seed": None if self.seed is None or self.seed == -1 else self.seed % 2**64,
            "logit_bias": {int(id): bias for id, bias in (self.logit_bias or {}).items()} or None,
            "json_schema": self.response_format and self.response_format.wanted_schema(),
        }
        return {name: value for name, value in (options | self._own_options()).items() if value is not None}

    def prompts(self) -> list[Any]:
        raise NotImplementedError

    def _own_options(self) -> dict[str, Any]:
        raise NotImplementedError


class Chat(Generation):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def prompts(self) -> list[Any]:
        return [self.messages]

    def _own_options(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true. Set that too.", "top_logprobs")
        return {name: getattr(self, name) for name in ("tools", "tool_choice", "parallel_tool_calls")} | {
            "logprobs": self.top_logprobs if self.logprobs else None,
            "reasoning": self.reasoning_effort and _REASONING.get(self.reasoning_effort, self.reasoning_effort),
            "template_variables": self.chat_template_kwargs,
        }


class Completion(Generation):
    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None

    def prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        prompts = [self.prompt] if is_one else list(self.prompt)
        if len(prompts) * self.n > MAX_CHOICES:
            raise ApiError(400, f"The prompts times n exceed the limit of {MAX_CHOICES}. Send fewer at once.", "prompt")
        return prompts

    def _own_options(self) -> dict[str, Any]:
        return {"raw": True, "logprobs": self.logprobs}


class Tokenize(Body):
    content: str | None = _either("content", "prompt")
    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    add_special: bool | None = _either("add_special", "add_special_tokens")


class Detokenize(Body):
    tokens: list[Count]


Kind = TypeVar("Kind", bound=Body)


def parse(kind: type[Kind], fields: dict[str, Any]) -> Kind:
    """A null stands for a field that is left out."""
    try:
        body = kind.model_validate({name: value for name, value in fields.items() if value is not None})
    except pydantic.ValidationError as error:
        problem = error.errors(include_url=False, include_input=False)[0]
        name = str(problem["loc"][0]) if problem["loc"] else None
        raise ApiError(400, f"{name} is invalid: {problem['msg']}.", name) from None
    for name, value in (body.model_extra or {}).items():
        if name not in _IGNORED and _NEUTRAL.get(name) != value:
            message = f"{name[:100]} is not supported, and ignoring it could change the answer. Leave it out."
            raise ApiError(400, message, name[:100], "unsupported_parameter")
    return body
