"""What all protocols are translated onto: one kind of request, and one stream of events."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from jaxspec.engine.results import Progress, Span, Stats

_FORMS = ("json_schema", "grammar", "regex", "choice")
# For each token: its id and log-probability, and then those of the likeliest tokens.
Logprobs = Sequence[Sequence[tuple[int, float]]]


@dataclasses.dataclass(frozen=True)
class Generation:
    """A request for text. Each prompt is a chat in OpenAI's form, a text or token ids."""

    prompts: list[Any]
    options: dict[str, Any]  # The fields of the engine's `Request` that the client stated.
    field_names: Mapping[str, str]  # The client's names for them, where they differ.
    choices: int  # For each prompt.
    stream: bool
    reports_progress: bool = False

    @property
    def may_need_grammar(self) -> bool:
        return bool(self.options.get("tools")) or not self.options.keys().isdisjoint(_FORMS)


class CallPiece(NamedTuple):
    """Some of the JSON text of a tool call's arguments. A piece with a name starts a new call."""

    name: str | None
    arguments: str


@dataclasses.dataclass(frozen=True)
class Ending:
    """Why a choice ended, and its figures."""

    reason: Literal["end_token", "stop_string", "tool_calls", "max_tokens", "context"]
    stop_string: str | None
    reasoning_tokens: int
    stats: Stats

    @property
    def is_cut_off(self) -> bool:
        return self.reason in ("max_tokens", "context")


@dataclasses.dataclass(frozen=True)
class Usage:
    """The figures of a whole request. A prompt counts once, however many choices it has."""

    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    reasoning_tokens: int
    drafted: int
    accepted: int
    tokens_per_round: float
    prompt_ms: float
    decode_ms: float
    decode_tok_s: float

    @classmethod
    def of(cls, endings: Sequence[Ending], choices: int) -> "Usage":
        answers = [ending.stats for ending in endings]
        prompts = answers[::choices]
        return cls(
            prompt_tokens=sum(each.prompt_tokens for each in prompts),
            cached_tokens=sum(each.cached_tokens for each in prompts),
            generated_tokens=sum(each.generated_tokens for each in answers),
            reasoning_tokens=sum(ending.reasoning_tokens for ending in endings),
            drafted=sum(each.drafted for each in answers),
            accepted=sum(each.accepted for each in answers),
            tokens_per_round=sum(each.tokens_per_round for each in answers) / len(answers),
            prompt_ms=sum(
                1000 * (each.prompt_tokens - each.cached_tokens) / each.prefill_tok_s
                for each in prompts
                if each.prefill_tok_s
            ),
            decode_ms=max(each.decode_ms for each in answers),
            decode_tok_s=sum(each.decode_tok_s for each in answers),
        )

    @property
    def read_tokens(self) -> int:
        """The tokens of the prompts that were not in the prefix cache."""
        return self.prompt_tokens - self.cached_tokens

    @property
    def prefill_tok_s(self) -> float:
        return 1000 * self.read_tokens / self.prompt_ms if self.prompt_ms else 0.0


@dataclasses.dataclass(frozen=True)
class Event:
    """What one choice gained. A request that is not streamed has one event for each choice, with all of it."""

    choice: int
    reasoning: str = ""
    text: str = ""
    calls: Sequence[CallPiece] = ()
    logprobs: Logprobs = ()
    prompt_logprobs: Logprobs = ()  # In a choice's first event, from the prompt's second token on.
    ending: Ending | None = None  # In a choice's last event.
    usage: Usage | None = None  # In the request's last event.
    progress: Progress | None = None  # In an event of its own, while the prompt is read.
    span: Span | None = None  # In a stream.
