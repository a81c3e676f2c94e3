"""One request, from its prompt to its result."""

import collections
import time
from collections.abc import Collection, Iterator
from typing import Any

import jax
import numpy as np

from jaxspec.engine.controller import Controller
from jaxspec.engine.messages import Report
from jaxspec.engine.results import Chunk, Result, Stats, peak_memory_mb
from jaxspec.engine.session import Session
from jaxspec.text.reply import Reply
from jaxspec.text.stream import TextStream


def _rounds(session: Session, controller: Controller) -> Iterator[Report]:
    """Rounds without end. One that starts after the text has finished does nothing."""
    started: collections.deque[tuple[int, jax.Array]] = collections.deque()
    while True:
        # An accelerator is given the next round before this one's tokens are read, so that it never waits.
        while len(started) <= session.runs_ahead:
            k = controller.wanted_width()
            if not session.programs.start("round", k).done():
                k = controller.widths[0]
            started.append((k, session.call("round", k, controller.plans(k))))
        k, burst = started.popleft()
        reports = [session.collect(k, fields) for fields in np.asarray(burst) if fields.any()]
        for report in reports:
            controller.update(report)
        yield from reports


def _by_position(counts: list[int]) -> tuple[int, ...]:
    """In how many rounds there was a first, a second, ... draft."""
    return tuple(sum(count > position for count in counts) for position in range(max(counts, default=0)))


def decode(
    session: Session,
    controller: Controller,
    prompt: list[int],
    *,
    end: int,
    sampler: np.ndarray,
    temperature: float,
    stop_ids: Collection[int],
    stream: TextStream,
    facts: dict[str, Any],
) -> Iterator[Chunk]:
    """Continues the prompt up to length `end`. `facts` has the fields of `Stats` that only the engine knows."""
    tokens: list[int] = []
    parts: list[Reply] = []
    drafted: list[int] = []
    accepted: list[int] = []

    def take(new: list[int]) -> list[int]:
        """Adds a round's tokens to the answer, up to the one that completes a stop string."""
        before = len(tokens)
        for token in new:
            if not stream.stopped:
                tokens.append(token)
                if token not in stop_ids:
                    stream.push(token)
        return tokens[before:]

    def chunk(new: list[int], result: Result | None = None) -> Chunk:
        part = parts[-1]
        return Chunk(part.text, new, accepted[-1] if accepted else 0, result, part.reasoning, part.tool_calls)

    def stopped() -> bool:
        return stream.stopped or tokens[-1] in stop_ids

    start = time.perf_counter()
    cached = session.begin(prompt, end, sampler, stop_ids)
    controller.begin(temperature, len(prompt) - cached)
    new = take([session.read_prompt(len(prompt))])
    prefill_seconds, decode_seconds = time.perf_counter() - start, 0.0

    rounds = _rounds(session, controller)
    while not stopped() and len(prompt) + len(tokens) < end:
        parts.append(stream.take())
        yield chunk(new)
        start = time.perf_counter()  # The caller's own time between chunks is not ours.
        report = next(rounds)
        new = take(report.tokens)
        drafted.append(report.drafted)
        accepted.append(len(new) - 1)
        decode_seconds += time.perf_counter() - start

    parts.append(stream.finish())
    draft_share = controller.draft_ms / (controller.draft_ms + controller.verify_ms or 1)
    stats = Stats(
        prompt_tokens=len(prompt),
        cached_tokens=cached,
        generated_tokens=len(tokens),
        rounds=len(drafted),
        drafted=sum(drafted),
        accepted=sum(accepted),
        drafted_by_position=_by_position(drafted),
        accepted_by_position=_by_position(accepted),
        tokens_per_round=(len(tokens) - 1) / len(drafted) if drafted else 1.0,
        ttft_ms=1000 * prefill_seconds,
        prefill_tok_s=(len(prompt) - cached) / prefill_seconds,
        decode_tok_s=(len(tokens) - 1) / decode_seconds if drafted else 0.0,
        decode_ms=1000 * decode_seconds,
        draft_ms=1000 * decode_seconds * draft_share,
        verify_ms=1000 * decode_seconds * (1 - draft_share),
        peak_memory_mb=peak_memory_mb(),
        **facts,
    )
    reply = Reply.join(parts)
    yield chunk(
        new, Result(reply.text, tokens, "stop" if stopped() else "length", stats, reply.reasoning, reply.tool_calls)
    )
