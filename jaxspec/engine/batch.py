"""Continuous batching: answers join and leave the slots of one session between its rounds."""

import collections
import time

import jax
import numpy as np

from jaxspec.engine.answer import Answer
from jaxspec.engine.controller import Controller
from jaxspec.engine.messages import Report
from jaxspec.engine.session import Session

_SHARED_CHUNK = 96  # Rows of a prompt between two rounds, on a CPU. Fewer would slow the reading.


class Batch:
    """Prompts are read one at a time, in the order of their arrival, so that each can reuse the one before."""

    def __init__(self, session: Session, controller: Controller, vocabulary_size: int) -> None:
        self.session, self.controller = session, controller
        self.waiting: collections.deque[Answer] = collections.deque()
        self.running: dict[int, Answer] = {}  # By slot, the oldest first.
        self._reading: int | None = None  # The slot whose prompt is being read.
        self._just_read = False
        self._started: collections.deque[tuple[int, jax.Array]] = collections.deque()
        self._mask_words = -(-vocabulary_size // 32)
        self._spent = self._resumed = 0.0

    @property
    def is_idle(self) -> bool:
        return not self.waiting and not self.running

    def step(self) -> None:
        """One chunk of a prompt, or one call's rounds."""
        self._resumed = time.perf_counter()
        try:
            with self.session.guarded():
                self._step()
        except BaseException as error:
            self._abandon(error)
            raise
        self._spent = self._now()

    def give_up(self) -> None:
        """Ends every answer. Their texts stay cached."""
        for answer in (*self.waiting, *self.running.values()):
            answer.is_over = True
        self.step()

    def _step(self) -> None:
        self._release_finished()
        self._admit()
        decoding = [answer for slot, answer in self.running.items() if slot != self._reading]
        if self._reading is not None and not (decoding and self._just_read):
            self._read(self._reading, is_alone=not decoding)
        elif decoding:
            self._just_read = False
            self.controller.share_among(len(decoding))
            if any(answer.is_guided for answer in decoding):
                self._guided_round()
            else:
                self._rounds()

    def _now(self) -> float:
        """The clock stands still between steps: that time is the caller's."""
        return self._spent + time.perf_counter() - self._resumed

    def _abandon(self, error: BaseException) -> None:
        running, self.running, self._reading = self.running, {}, None
        self._started.clear()
        for answer in running.values():
            answer.fail(error if isinstance(error, Exception) else InterruptedError("The engine was interrupted."))

    def _release(self, slot: int) -> Answer:
        self._drain()
        self.session.release(slot)
        self._reading = None if slot == self._reading else self._reading
        return self.running.pop(slot)

    def _release_finished(self) -> None:
        while over := [slot for slot, answer in self.running.items() if answer.is_over]:
            self._release(over[0])
        # When the pool runs out, the youngest answer gives way. It later goes on from its own tokens.
        while len(self.running) > 1 and not self.session.has_room():
            self.waiting.appendleft(self._release(next(reversed(self.running))))
        if any(answer.is_over for answer in self.waiting):
            self.waiting = collections.deque(answer for answer in self.waiting if not answer.is_over)

    def _admit(self) -> None:
        session = self.session
        if not self.waiting or self._reading is not None or len(self.running) == session.capacity.slots:
            return
        text = self.waiting[0].prompt + self.waiting[0].tokens
        if self.running and not session.has_room(len(text)):
            return
        self._drain()
        slot = self._reading = min(set(range(session.capacity.slots)) - set(self.running))
        answer = self.running[slot] = self.waiting.popleft()
        answer.end = min(session.context, len(answer.prompt) + (answer.max_tokens or session.context))
        start = self._now()
        cached = session.begin(text, answer.end, answer.sampler, answer.stop_ids, answer.most_drafts, slot)
        answer.note_start(start, cached)
        self.controller.begin(answer.temperature, len(text) - cached)
        self._just_read = False

    def _read(self, slot: int, is_alone: bool) -> None:
        self._drain()
        session, answer = self.session, self.running[slot]
        # A guided answer's first token comes from a round, like all its others.
        stop = len(answer.prompt) + len(answer.tokens) - answer.is_guided
        new = session.read_chunk(stop, session.chunk if is_alone or session.runs_ahead else _SHARED_CHUNK, slot)
        self._just_read = True
        if new is not None:
            self._reading, now = None, self._now()
            answer.note_prompt_read(now)
            if new:
                self._add(answer, new, now)

    def _rounds(self) -> None:
        session, controller = self.session, self.controller
        # An accelerator is given the next round before this one's tokens are read, so that it never waits.
        while len(self._started) <= session.runs_ahead:
            k = controller.wanted_width()
            # Hosts finish compiling at different times, so they wait.
            if not session.programs.start("round", k).done() and not session.placement.spans_hosts:
                k = controller.widths[0]
            self._started.append((k, session.call("round", k, controller.plans(k))))
        self._collect(*self._started.popleft())

    def _drain(self) -> None:
        while self._started:
            self._collect(*self._started.popleft())

    def _collect(self, k: int, burst: jax.Array) -> None:
        for fields in np.asarray(burst):
            self._take(self.session.collect(k, fields))

    def _guided_round(self) -> None:
        """A grammar's masks depend on the drafts, so the host comes between proposing and verifying."""
        self._drain()
        session, k = self.session, self.controller.widths[0]
        slots = session.capacity.slots
        fields = np.asarray(session.call("propose", k, self.controller.plans(k))).tolist()
        offers = [Report.unpack(row, k) for row in fields]
        tokens, counts = np.zeros((slots, k), np.int32), np.zeros(slots, np.int32)
        allowed = np.full((slots, k + 1, self._mask_words), 2**32 - 1, np.uint32)
        for slot, answer in self.running.items():
            draft = offers[slot].tokens
            if answer.guide and slot != self._reading and not answer.is_over:
                room = min(k, answer.most_drafts, answer.end - len(answer.prompt) - len(answer.tokens) - 1)
                try:
                    draft = answer.guide.settle(draft, room, allowed[slot])
                except Exception as error:
                    answer.fail(error)
            tokens[slot, : len(draft)], counts[slot] = draft, len(draft)
        result, logits = session.call("verify", k, (tokens, counts, allowed.reshape(-1, self._mask_words)))
        reports = session.collect(k, np.asarray(result))
        wants_logits = any(answer.logprobs is not None for answer in self.running.values())
        self._take(
            {slot: report._replace(proposals=offers[slot].proposals) for slot, report in reports.items()},
            np.asarray(logits).reshape(slots, k + 1, -1) if wants_logits else None,
        )

    def _take(self, reports: dict[int, Report], logits: np.ndarray | None = None) -> None:
        rows = sum(1 + report.drafted for report in reports.values())
        for slot, report in reports.items():
            answer = self.running[slot]
            draft_ms, verify_ms = self.controller.update(report, rows - 1 - report.drafted)
            answer.draft_ms, answer.verify_ms = answer.draft_ms + draft_ms, answer.verify_ms + verify_ms
            self._add(answer, report.tokens, self._now(), report.drafted, None if logits is None else logits[slot])

    @staticmethod
    def _add(
        answer: Answer, tokens: list[int], now: float, drafted: int | None = None, logits: np.ndarray | None = None
    ) -> None:
        if answer.is_over:
            return
        try:
            if answer.guide:
                answer.guide.advance(tokens)
            answer.add(tokens, now, drafted, logits)
        except Exception as error:  # One answer's trouble is not the others'.
            answer.fail(error)
