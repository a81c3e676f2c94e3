"""Prints answers as they are written: the text on stdout, and all that is about it on stderr."""

import dataclasses
import json
import os
import sys
from collections.abc import Callable
from typing import Any

from jaxspec.engine.results import Chunk, Result, Stats

_GREEN, _DIM, _PLAIN = "\x1b[32m", "\x1b[2m", "\x1b[0m"


@dataclasses.dataclass
class Printer:
    """Each tool call follows its answer as a line of JSON. `decode` is the tokenizer's."""

    decode: Callable[[list[int]], str]
    as_json: bool = False
    shows_drafts: bool = False
    shows_stats: bool = True

    def __post_init__(self) -> None:
        self._is_reasoning = False

    def show(self, chunk: Chunk, ids: dict[str, Any] | None = None) -> None:
        """`ids` mark the answer to a row of a prompts file."""
        if not self.as_json:
            self._show_text(chunk)
        if chunk.result:
            self._finish(chunk.result, ids or {})

    def interrupt(self) -> None:
        """Ends the line of an answer that will have no last chunk."""
        self._is_reasoning = False
        if not self.as_json:
            print(flush=True)

    def _show_text(self, chunk: Chunk) -> None:
        if chunk.reasoning:
            self._is_reasoning = True
            print(_dimmed(self._marked(chunk.reasoning, chunk)), end="", file=sys.stderr, flush=True)
        if self._is_reasoning and (chunk.text or chunk.result):
            self._is_reasoning = False
            print("\n", file=sys.stderr, flush=True)
        print(self._marked(chunk.text, chunk), end="", flush=True)
        if result := chunk.result:
            calls = [json.dumps(dataclasses.asdict(call)) for call in result.tool_calls]
            print("\n".join(["", *calls] if result.text else calls), flush=True)

    def _marked(self, text: str, chunk: Chunk) -> str:
        """All of a round's tokens but the last were drafts."""
        if not self.shows_drafts or not chunk.accepted:
            return text
        drafted = text.removesuffix(self.decode(chunk.token_ids[chunk.accepted :]))
        return f"{_GREEN}{drafted}{_PLAIN}{text[len(drafted) :]}" if drafted else text

    def _finish(self, result: Result, ids: dict[str, Any]) -> None:
        if self.as_json:
            fields = dataclasses.asdict(dataclasses.replace(result, spans=[]))
            del fields["spans"]
            print(json.dumps(ids | fields), flush=True)
        elif ids:
            print(_dimmed(f"id: {ids['id']}"), file=sys.stderr)
        if self.shows_stats:
            if result.stats.experts:
                print(_dimmed(_expert_summary(**result.stats.experts)), file=sys.stderr)
            print(_dimmed(_summary(result.stats)), file=sys.stderr)


def fills_the_context(result: Result, max_tokens: int | None) -> bool:
    return result.finish_reason == "length" and result.stats.generated_tokens != max_tokens


def cut_notice(result: Result) -> str:
    size = result.stats.prompt_tokens + result.stats.generated_tokens
    return f"The answer was cut at the end of the context, which holds {size:,} tokens."


def _dimmed(text: str) -> str:
    """For stderr."""
    has_styles = sys.stderr.isatty() and os.environ.get("TERM") != "dumb" and not os.environ.get("NO_COLOR")
    return _DIM + text.replace(_PLAIN, _PLAIN + _DIM) + _PLAIN if has_styles else text


def _expert_summary(
    hit_rate: float, early_loads_right: float | None, bytes_read_per_token: float, resident_bytes: int, total_bytes: int
) -> str:
    return (
        f"Experts: {hit_rate:.0%} found in memory, {early_loads_right or 0:.0%} of early loads right, "
        f"{bytes_read_per_token / 1e6:,.1f} MB read a token; "
        f"{resident_bytes / 1e6:,.0f} of {total_bytes / 1e6:,.0f} MB resident"
    )


def _summary(stats: Stats) -> str:
    return (
        f"{stats.generated_tokens} tokens, {stats.tokens_per_round:.2f} a round, {stats.decode_tok_s:.1f} a second; "
        f"first token in {stats.ttft_ms:.0f} ms; peak memory {stats.peak_memory_mb:.0f} MB ({stats.backend})"
    )
