"""Chunks and results in the shapes of OpenAI's two endpoints."""

import json
import time
import uuid
from collections import Counter
from typing import Any

from jaxspec.engine.results import Chunk, Result, Stats
from jaxspec.text.reply import ToolCall
from jaxspec.text.tokenizer import Tokenizer

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0


class Reply:
    """One request's reply. `event` is for a stream; `whole` follows once `add` has had every chunk."""

    prefix: str
    kind: str
    event_kind: str

    def __init__(self, model: str, tokenizer: Tokenizer, choices: int, per_prompt: int, with_logprobs: bool) -> None:
        self._head = {"id": f"{self.prefix}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._tokenizer, self._choices, self._per_prompt = tokenizer, choices, per_prompt
        self._with_logprobs = with_logprobs
        self._results: dict[int, Result] = {}
        self._logprobs: list[list[Any]] = [[] for _ in range(choices)]
        self._sent: Counter[tuple[int, str]] = Counter()  # For each choice: events, calls and characters.

    @property
    def is_complete(self) -> bool:
        return len(self._results) == self._choices

    def add(self, index: int, chunk: Chunk) -> None:
        self._logprobs[index] += chunk.logprobs
        if chunk.result:
            self._results[index] = chunk.result

    def event(self, index: int, chunk: Chunk) -> Json | None:
        """None where there is nothing to show yet."""
        if not (chunk.text or chunk.reasoning or chunk.tool_calls or chunk.logprobs or chunk.result):
            return None
        choice = self._choice(index, self._delta(index, chunk), chunk.logprobs, chunk.result)
        return self._head | {"object": self.event_kind, "choices": [choice]}

    def usage_event(self) -> Json:
        return self._head | {"object": self.event_kind, "choices": []} | self.figures()

    def whole(self) -> Json:
        choices = [
            self._choice(index, self._body(result), self._logprobs[index], result)
            for index, result in sorted(self._results.items())
        ]
        return self._head | {"object": self.kind, "choices": choices} | self.figures()

    def figures(self) -> Json:
        """OpenAI's usage and llama.cpp's timings. A prompt counts once, however many choices it has."""
        every = [self._results[index].stats for index in range(self._choices)]
        prompts = every[:: self._per_prompt]

        def total(stats: list[Stats], name: str) -> Any:
            return sum(getattr(each, name) for each in stats)

        prompt, cached = total(prompts, "prompt_tokens"), total(prompts, "cached_tokens")
        generated, drafted, accepted = (total(every, name) for name in ("generated_tokens", "drafted", "accepted"))
        prompt_ms = sum(1000 * (each.prompt_tokens - each.cached_tokens) / each.prefill_tok_s for each in prompts)
        drafts = {"accepted_prediction_tokens": accepted, "rejected_prediction_tokens": drafted - accepted}
        usage = {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}
        usage |= {"prompt_tokens_details": {"cached_tokens": cached}, "completion_tokens_details": drafts}
        timings = {
            "cache_n": cached,
            "prompt_n": prompt - cached,
            "prompt_ms": prompt_ms,
            "prompt_per_second": 1000 * (prompt - cached) / prompt_ms,
            "predicted_n": generated,
            "predicted_ms": max(each.decode_ms for each in every),
            "predicted_per_second": total(every, "decode_tok_s"),
            "draft_n": drafted,
            "draft_n_accepted": accepted,
        }
        return {"usage": usage, "timings": timings}

    def _choice(self, index: int, content: Json, logprobs: list[Any], result: Result | None) -> Json:
        reason = result and (
            "tool_calls" if result.tool_calls and result.finish_reason == "stop" else result.finish_reason
        )
        shown = self._shown_logprobs(index, logprobs) if self._with_logprobs else None
        return {"index": index, **content, "logprobs": shown, "finish_reason": reason}

    def _token(self, id: int, logprob: float) -> Json:
        data = self._tokenizer.token_bytes(id)
        return {"token": data.decode(errors="replace"), "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(data)}

    def _delta(self, index: int, chunk: Chunk) -> Json:
        raise NotImplementedError

    def _body(self, result: Result) -> Json:
        raise NotImplementedError

    def _shown_logprobs(self, index: int, logprobs: list[Any]) -> Json:
        raise NotImplementedError


def _call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}


def _without_empty(**fields: Any) -> Json:
    return {name: value for name, value in fields.items() if value}


class ChatReply(Reply):
    prefix, kind, event_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _delta(self, index: int, chunk: Chunk) -> Json:
        calls = [{"index": at} | _call(call) for at, call in enumerate(chunk.tool_calls, self._sent[index, "calls"])]
        role = None if self._sent[index, "events"] else "assistant"
        self._sent.update({(index, "events"): 1, (index, "calls"): len(calls)})
        delta = _without_empty(role=role, content=chunk.text, reasoning_content=chunk.reasoning, tool_calls=calls)
        return {"delta": delta}

    def _body(self, result: Result) -> Json:
        message = {"role": "assistant", "content": result.text or (None if result.tool_calls else "")}
        calls = [_call(call) for call in result.tool_calls]
        return {"message": message | _without_empty(reasoning_content=result.reasoning, tool_calls=calls)}

    def _shown_logprobs(self, index: int, logprobs: list[Any]) -> Json:
        return {
            "content": [
                self._token(*chosen) | {"top_logprobs": [self._token(*each) for each in best]}
                for chosen, *best in logprobs
            ]
        }


class CompletionReply(Reply):
    prefix, kind, event_kind = "cmpl", "text_completion", "text_completion"

    def _delta(self, index: int, chunk: Chunk) -> Json:
        return {"text": chunk.text}

    def _body(self, result: Result) -> Json:
        return {"text": result.text}

    def _shown_logprobs(self, index: int, logprobs: list[Any]) -> Json:
        shown: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for entries in logprobs:
            chosen, *best = (self._token(*each) for each in entries)
            top = {each["token"]: each["logprob"] for each in best}
            row = chosen["token"], chosen["logprob"], top, self._sent[index, "characters"]
            for column, value in zip(shown.values(), row, strict=True):
                column.append(value)
            self._sent[index, "characters"] += len(chosen["token"])
        return shown
