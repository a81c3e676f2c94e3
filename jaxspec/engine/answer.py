"""One answer in the making: its tokens so far, their text, and its figures."""

import codecs
import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import Float

from jaxspec.engine.image_rows import ImageRows
from jaxspec.engine.programs.transfers import Report
from jaxspec.engine.prompt import Prompt
from jaxspec.engine.reasoning_budget import ReasoningBudget
from jaxspec.engine.results import Chunk, Progress, Result, Span, Stats, peak_memory_mb
from jaxspec.ops.expert_store import ExpertStore
from jaxspec.ops.sampler_settings import sampler_row
from jaxspec.text.replies.stream import TextStream
from jaxspec.text.reply import Reply

if TYPE_CHECKING:
    from jaxspec.text.grammars.guide import Guide

_FORCING_BIAS = 1e9

OnChunk = Callable[[Chunk | Exception], None]


def _by_position(counts: list[int]) -> tuple[int, ...]:
    """In how many rounds there was a first, a second, ... draft."""
    return tuple(sum(count > position for count in counts) for position in range(max(counts, default=0)))


def _logprobs(logits: Float[np.ndarray, " vocabulary"], token: int, others: int) -> list[tuple[int, float]]:
    """The token's log-probability, and then those of the `others` likeliest tokens."""
    shifted = logits - logits.max()
    values = shifted - np.log(np.exp(shifted).sum(dtype=np.float64))
    best = np.argpartition(-values, others)[:others]
    return [(int(id), float(values[id])) for id in (token, *best[np.argsort(-values[best], kind="stable")])]


@dataclasses.dataclass(eq=False)
class Answer:
    """One generation, from its prepared prompt to its result. Times are in seconds, by its scheduler's clock."""

    prompt: Prompt
    max_tokens: int | None
    sampler: np.ndarray
    temperature: float
    stop_ids: Collection[int]
    max_drafts: int
    stream: TextStream
    guide: "Guide | None"
    logprobs: int | None
    prompt_logprobs: int | None
    is_user_turn: bool  # The prompt ends with a user's message, and not inside a tool loop.
    own_prompts: Sequence[Sequence[int] | None] = ()  # By drafter: the chat in its own template, if it needs that.
    drafters: Sequence[str] = ()  # Their names.
    prediction: Sequence[int] = ()
    is_kept: bool = True  # In the prefix cache.
    is_remembered: bool = True  # Whether lookup shares drafts between it and other answers.
    shared_start: int = 0  # The tokens of its system message and tools, where the cache must know that.
    images: ImageRows | None = None
    budget: ReasoningBudget | None = None
    next_turn: "Callable[[Result], Answer | None] | None" = None  # Gives one that reads what is sure to come next.

    def __post_init__(self) -> None:
        self.on_chunk: OnChunk = lambda chunk: None
        self.on_progress: Callable[[Progress], None] = lambda progress: None
        self.result: Result | None = None
        self.engine_stats: dict[str, Any] = {}  # The fields of `Stats` that only the engine knows.
        self.is_over = self.reads_first = False
        self._prompt_scores: list[list[tuple[int, float]]] = []
        self._expert_figures: Callable[[int], dict[str, Any]] | None = None
        self.tokens: list[int] = []
        self.end = self.pause = 0  # The lengths at which it ends, and at which it must be steered again.
        self.draft_cost = self.verify_cost = 0.0  # Of its rounds, by the cost model.
        self._parts: list[Reply] = []
        self._spans: list[Span] = []
        self._span_decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drafted: list[int] = []
        self._accepted: list[int] = []
        self._cached = 0
        self._times: dict[str, float] = {}

    def cancel(self) -> None:
        """Gives the answer up, from any thread. Its slot is freed at the next step."""
        self.is_over = True

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.tokens)

    @property
    def prefill_length(self) -> int:
        """Tokens to read before the first round. A first token that needs a mask or logits comes from a round."""
        is_plain = self.guide is None and self.logprobs is None and self.prompt_logprobs is None
        return self.length if is_plain else self.length - 1

    @property
    def scored_tokens(self) -> int | None:
        """How many of the prompt's log-probabilities are known, while some that are wanted are not."""
        is_missing = self.prompt_logprobs is not None and len(self._prompt_scores) < len(self.prompt) - 1
        return len(self._prompt_scores) if is_missing else None

    def add_prompt_logits(self, start: int, logits: Float[np.ndarray, "rows vocabulary"]) -> None:
        """Takes the logits after the prompt's tokens from `start` on."""
        rows = zip(logits, self.prompt.ids[start + 1 :], strict=False)
        self._prompt_scores[start:] = [_logprobs(row, token, self.prompt_logprobs or 0) for row, token in rows]

    def note_start(self, now: float, cached: int, experts: ExpertStore | None) -> None:
        if "start" not in self._times:  # A preempted answer starts twice.
            self._times["start"], self._cached = now, cached
            self._expert_figures = functools.partial(experts.figures, experts.counts.copy()) if experts else None

    def note_progress(self, now: float, done: int) -> None:
        if not self.tokens and not self.is_over:
            done = len(self.prompt) if done >= self.prefill_length else done
            self.on_progress(Progress(len(self.prompt), self._cached, done, now - self._times["start"]))

    def steering(self) -> tuple[int, np.ndarray]:
        """The length up to which rounds may go on, and their sampler."""
        count, forced = self.budget.next_stretch() if self.budget else (None, None)
        self.pause = self.end if count is None else min(self.end, self.length + count)
        return self.pause, self.sampler if forced is None else sampler_row(logit_bias={forced: _FORCING_BIAS})

    def note_prompt_read(self, now: float) -> None:
        self._times.setdefault("read", now)

    def fail(self, error: Exception) -> None:
        if not self.is_over:
            self.is_over = True
            self.on_chunk(error)

    def add(
        self, gained: list[int], now: float, report: Report | None = None, logits: np.ndarray | None = None
    ) -> None:
        """Takes a round's tokens, or with no `report` the prefill's, up to the one that completes a stop string."""
        self._times.setdefault("first", now)
        prompt_logprobs = [] if self._parts else self._prompt_scores
        new = []
        for token in gained:
            if not self.stream.stopped:
                new.append(token)
                if token not in self.stop_ids:
                    (self.budget or self.stream).push(token)
        self.tokens += new
        if report:
            self._drafted.append(report.drafted)
            self._accepted.append(len(new) - 1)
        logprobs = []
        if self.logprobs is not None and logits is not None:
            logprobs = [_logprobs(row, token, self.logprobs) for row, token in zip(logits, new, strict=False)]
        rejected = list(report.rejected) if report and new == gained else []
        accepted_text, own = (self._span_decoder.decode(self._spelt(ids)) for ids in (new[:-1], new[-1:]))
        self._spans.append(Span(accepted_text, own, self._spelt(rejected).decode(errors="replace")))
        stopped = self.stream.stopped or (bool(new) and new[-1] in self.stop_ids)
        is_last = stopped or self.length >= self.end
        self._parts.append(part := self.stream.finish(is_cut_off=not stopped) if is_last else self.stream.take())
        if is_last:
            reply, self.is_over = Reply.join(self._parts), True
            reason: Any = "stop" if stopped else "length"
            self.result = Result(
                reply.text,
                self.tokens,
                reason,
                self._stats(now),
                reply.reasoning,
                reply.tool_calls,
                self.stream.stop_string,
                self._spans,
            )
        accepted = max(0, len(new) - 1)
        self.on_chunk(
            Chunk(
                part.text,
                new,
                accepted,
                self.result,
                part.reasoning,
                part.tool_calls,
                logprobs,
                prompt_logprobs,
                part.call_deltas,
                report.source(self.drafters) if report else None,
                rejected,
                self._spans[-1],
            )
        )

    def _spelt(self, ids: list[int]) -> bytes:
        return b"".join(self.stream.tokenizer.token_bytes(id) for id in ids if id not in self.stop_ids)

    def _stats(self, now: float) -> Stats:
        start, read, first = (self._times[name] for name in ("start", "read", "first"))
        rounds, decode_ms = len(self._drafted), 1000 * (now - read)
        decoded = rounds + sum(self._accepted)
        draft_share = self.draft_cost / (self.draft_cost + self.verify_cost or 1)
        return Stats(
            prompt_tokens=len(self.prompt),
            cached_tokens=self._cached,
            generated_tokens=len(self.tokens),
            rounds=rounds,
            drafted=sum(self._drafted),
            accepted=sum(self._accepted),
            drafted_by_position=_by_position(self._drafted),
            accepted_by_position=_by_position(self._accepted),
            tokens_per_round=decoded / rounds if rounds else 1.0,
            ttft_ms=1000 * (first - start),
            prefill_tok_s=(len(self.prompt) - self._cached) / (read - start),
            decode_tok_s=1000 * decoded / decode_ms if rounds else 0.0,
            decode_ms=decode_ms,
            draft_ms=decode_ms * draft_share,
            verify_ms=decode_ms * (1 - draft_share),
            peak_memory_mb=peak_memory_mb(),
            experts=self._expert_figures(len(self.prompt) - self._cached + decoded) if self._expert_figures else None,
            **self.engine_stats,
        )
