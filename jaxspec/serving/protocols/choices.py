"""What OpenAI's chats and completions share: several choices, their usage, and a stream that ends with [DONE]."""

import abc
import json
import time
from collections.abc import Iterator, Sequence
from typing import ClassVar

from pydantic import AliasChoices, Field

from jaxspec.serving.errors import ApiError
from jaxspec.serving.events import Ending, Event, Usage
from jaxspec.serving.fields import Body, Json
from jaxspec.serving.protocols.base import GenerationBody, ReplyWriter, new_id

MAX_CHOICES = 16


class StreamOptions(Body):
    include_usage: bool | None = None


class ChoicesBody(GenerationBody):
    stream_options: StreamOptions | None = None
    return_drafts: bool = False
    n: int = Field(1, ge=1, le=MAX_CHOICES, validation_alias=AliasChoices("n", "n_cmpl"))

    def _choices(self) -> int:
        return self.n


class ChoicesReply(ReplyWriter):
    terminator = "data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    event_object: ClassVar[str]

    def __init__(self, body: ChoicesBody, model: str) -> None:
        self._head = {"id": new_id(self.id_prefix), "created": int(time.time()), "model": model}
        self._includes_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._shows_drafts = body.return_drafts

    def translate(self, event: Event) -> Iterator[Json]:
        head = self._head | {"object": self.event_object}
        drafts = {"round": event.span._asdict()} if self._shows_drafts and event.span else {}
        has_news = event.text or event.reasoning or event.calls or event.logprobs or event.prompt_logprobs
        if event.usage:
            yield head | drafts | {"choices": [self._choice(event)], "timings": timings(event.usage)}
            if self._includes_usage:
                yield head | {"choices": [], "usage": _usage(event.usage), "timings": timings(event.usage)}
        elif has_news or event.ending or drafts:
            yield head | drafts | {"choices": [self._choice(event)]}

    def progress(self, field: Json) -> Json:
        return self._head | {"object": self.event_object, "choices": []} | field

    def failure(self, error: ApiError) -> Json:
        return error.for_openai()

    def whole(self, events: Sequence[Event]) -> Json:
        usage = events[-1].usage
        assert usage
        choices = [self._choice(event) for event in sorted(events, key=lambda event: event.choice)]
        figures = {"usage": _usage(usage), "timings": timings(usage)}
        return self._head | {"object": self.whole_object, "choices": choices} | figures

    def frame(self, event: Json) -> str:
        return f"data: {json.dumps(event)}\n\n"

    def _choice(self, event: Event) -> Json:
        reason = self._finish_reason(event.ending) if event.ending else None
        return {"index": event.choice, **self._content(event), "finish_reason": reason}

    def _finish_reason(self, ending: Ending) -> str:
        return "length" if ending.is_cut_off else "stop"

    @abc.abstractmethod
    def _content(self, event: Event) -> Json:
        """A choice's text and its log-probabilities."""


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.generated_tokens,
        "total_tokens": usage.prompt_tokens + usage.generated_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": usage.reasoning_tokens,
            "accepted_prediction_tokens": usage.accepted,
            "rejected_prediction_tokens": usage.drafted - usage.accepted,
        },
    }


def timings(usage: Usage) -> Json:
    """As llama.cpp's server has them."""
    return {
        "cache_n": usage.cached_tokens,
        "prompt_n": usage.read_tokens,
        "prompt_ms": usage.prompt_ms,
        "prompt_per_token_ms": usage.prompt_ms / max(usage.read_tokens, 1),
        "prompt_per_second": usage.prefill_tok_s,
        "predicted_n": usage.generated_tokens,
        "predicted_ms": usage.decode_ms,
        "predicted_per_token_ms": usage.decode_ms / max(usage.generated_tokens, 1),
        "predicted_per_second": usage.decode_tok_s,
        "draft_n": usage.drafted,
        "draft_n_accepted": usage.accepted,
        "tokens_per_round": usage.tokens_per_round,
    }
