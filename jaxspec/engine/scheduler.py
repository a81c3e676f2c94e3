"""The scheduler: continuous batching of answers over the slots of one session."""

import collections
import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxspec.engine.answer import Answer
from jaxspec.engine.control.controller import Controller
from jaxspec.engine.control.threads import Threads, products_done
from jaxspec.engine.earlier_answers import EarlierAnswers
from jaxspec.engine.programs.compiling import Program
from jaxspec.engine.programs.transfers import NO_TOKEN, Report
from jaxspec.engine.recorder import Recorder
from jaxspec.engine.rounds import Rounds
from jaxspec.engine.session import Session
from jaxspec.engine.sizing import Sizer
from jaxspec.errors import InputError, notices
from jaxspec.ops.expert_store import ExpertStore
from jaxspec.progress import activity

_SHARED_CHUNK = 96  # Rows of a prompt between two rounds, on a CPU. Fewer would slow the reading.
_IDLE_CHUNK = 32  # Rows of a prompt that nobody waits for. A request that arrives waits for these.
_UNTIMED = contextlib.nullcontext()
_NOT_NUMBERS = (
    "The model's logits are NaN, so its weights are damaged or overflow. "
    "Download or convert it again, or try another file of it."
)


class Scheduler:
    """Admits answers to slots, and chooses at each step between a chunk of prompt and a round.

    Prompts are read one at a time, in the order of their arrival, so that each can reuse the one before. Any thread
    may call `submit`; one thread at a time calls the rest.
    """

    def __init__(self, session: Session, controller: Controller, sizer: Sizer, experts: ExpertStore | None) -> None:
        self.session, self.controller, self._sizer, self._experts = session, controller, sizer, experts
        self.waiting: collections.deque[Answer] = collections.deque()
        self.running: dict[int, Answer] = {}  # By slot, the oldest first.
        self.earlier = EarlierAnswers()
        self._arrival = threading.Event()
        self.recorder: Recorder | None = None
        self.threads: Threads | None = None  # Unless their number is fixed.
        self._passes = 0.0  # The work of all rounds so far.
        self.reads_next_turns = False  # After each answer, as far as they are known.
        self.idle_work: Callable[[], Answer | None] | None = None  # Gives an answer that any request may cut short.
        self.background: Answer | None = None  # That answer.
        self._reading: int | None = None  # The slot whose prompt is being read.
        self._just_read = False
        self._rounds = Rounds(controller, self._take)
        self._spent = self._resumed = 0.0

    @property
    def is_idle(self) -> bool:
        return not (self.waiting or self.running or self.idle_work)

    def submit(self, answer: Answer) -> None:
        self.waiting.append(answer)
        self._arrival.set()

    def compile(self, guided: bool, logprobs: bool, prompt_logprobs: bool, everything: bool) -> None:
        """Waits for the programs that such answers start with, or with `everything` for all that they may need."""
        session, programs, widths = self.session, self.session.programs, self.controller.widths
        lengths = dict.fromkeys([*widths, 0] if everything else widths[:1])
        wanted: list[Program[Any, Any]] = [programs.prefill(session.chunk), *map(programs.round, lengths)]
        if guided:
            wanted += [programs.propose(widths[0]), programs.verify(widths[0])]
        if logprobs:
            wanted += map(programs.round_with_logits, lengths)
        if prompt_logprobs:
            wanted.append(programs.prefill_with_logits(session.scored_chunk))
        if programs.snapshot_shapes:
            wanted.append(programs.read_snapshot())
        if everything or session.stored or len(session.prefix_cache) or session.capacity.slots > 1:
            wanted += [programs.read_page(), programs.write_page()]
            if programs.snapshot_shapes:
                wanted.append(programs.write_snapshot())
        compiling = [program.start() for program in wanted]
        if not all(each.done() for each in compiling):
            with activity("Compiling"):
                session.allocate()
                for each in compiling:
                    each.result()
        session.allocate()
        programs.round(widths[-1]).start()

    def step(self) -> None:
        """Runs one chunk of a prompt, or one call's rounds."""
        self._resumed = time.perf_counter()
        try:
            with self.session.guarded():
                self._grow_if_full()
            with self.session.guarded():  # This may be another session.
                self._step()
        except BaseException as error:
            self._abandon(error)
            raise
        self._spent = self._now()

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Steps on a thread, which sleeps while there is no work, and ends with the block."""
        stopping, self.reads_next_turns = threading.Event(), not self.recorder

        def run() -> None:
            while not stopping.is_set():
                if self.is_idle:
                    self._arrival.wait()
                    self._arrival.clear()
                    continue
                try:
                    self.step()
                except Exception:  # The running answers have been told, and the waiting ones start on a clean state.
                    notices.exception("A round failed.")

        thread = threading.Thread(target=run, name="jaxspec-scheduler", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopping.set()
            self._arrival.set()
            thread.join()
            self.reads_next_turns = False

    def cancel_all(self) -> None:
        """Ends every answer. Their texts stay cached."""
        self.idle_work = None
        for answer in (*self.waiting, *self.running.values()):
            answer.cancel()
        if not self.is_idle:
            self.step()

    def _step(self) -> None:
        if self.waiting and self.background:
            self.background.cancel()
        self._steer()
        self._release_finished()
        self._start_idle_work()
        self._admit()
        decoding = {slot: answer for slot, answer in self.running.items() if slot != self._reading}
        is_alone = self._reading is not None and (not decoding or self.running[self._reading].reads_first)
        if self._reading is not None and (is_alone or not self._just_read):
            is_long = self.running[self._reading].prefill_length - self.session.cached(self._reading) >= _SHARED_CHUNK
            with self.threads.prompts.timing(products_done, is_long and is_alone) if self.threads else _UNTIMED:
                self._read(self._reading, is_alone)
        elif decoding:
            with self.threads.rounds.timing(lambda: self._passes) if self.threads else _UNTIMED:
                self._decode(decoding)
        for slot, answer in self.running.items():
            if answer.is_over and self.session.has_unstored_pages(slot):  # No further step may come.
                self._rounds.drain()
                self.session.store_pages(slot, wait=True)

    def _decode(self, decoding: dict[int, Answer]) -> None:
        self._just_read, answers = False, decoding.values()
        if any(answer.guide for answer in answers):
            self._rounds.run_guided(self.session, decoding)
        else:
            self._rounds.run(self.session, with_logits=any(answer.logprobs is not None for answer in answers))
        if any(answer.is_over for answer in answers):
            self.controller.tracker.save()

    def _steer(self) -> None:
        for slot, answer in self.running.items():
            if answer.pause <= answer.length < answer.end and slot != self._reading:
                self._rounds.drain()
                self.session.steer(slot, *answer.steering())

    def _start_idle_work(self) -> None:
        if self.waiting:
            self.idle_work = None
        elif self.idle_work and not self.running:
            work, self.idle_work = self.idle_work, None
            if (answer := work()) and answer.length < self.session.context:
                self.background = answer
                self.waiting.append(answer)

    def _now(self) -> float:
        """The clock stands still between steps: that time is the caller's."""
        return self._spent + time.perf_counter() - self._resumed

    def _abandon(self, error: BaseException) -> None:
        running, self.running, self._reading = self.running, {}, None
        self._rounds.abandon()
        for answer in running.values():
            if self.recorder:
                self.recorder.discard(answer)
            answer.fail(error if isinstance(error, Exception) else InterruptedError("The engine was interrupted."))

    def _release(self, slot: int) -> Answer:
        self._rounds.drain()
        self.session.release(slot)
        self.controller.finish(slot)
        self._reading = None if slot == self._reading else self._reading
        return self.running.pop(slot)

    def _release_finished(self) -> None:
        while over := [slot for slot, answer in self.running.items() if answer.is_over]:
            self._end_recording(answer := self._release(over[0]))
            self.earlier.add(answer)
            if self.reads_next_turns and answer.next_turn and answer.result:
                self.idle_work = functools.partial(answer.next_turn, answer.result)
        # When the pool runs out, the youngest answer is preempted. It later goes on from its own tokens.
        while len(self.running) > 1 and not self.session.has_room():
            self.waiting.appendleft(self._release(next(reversed(self.running))))
        # Other threads append meanwhile, so this goes over a copy, and never replaces the queue.
        for answer in self.waiting.copy():
            if answer.is_over:
                self.waiting.remove(answer)
                self._end_recording(answer)

    def _grow_if_full(self) -> None:
        """Lengthens the context for answers that have filled it. If memory has no room for that, they end here."""
        context = self.session.context

        def filling() -> list[Answer]:
            answers = [*self.running.values(), *([self.waiting[0]] if self.waiting else [])]
            return [answer for answer in answers if context <= answer.length < answer.end and not answer.is_over]

        if not filling():
            return
        self._rounds.drain()
        if larger := self._sizer.grown(self.session.capacity):
            start = time.perf_counter()
            self.session = self.session.grown(larger)
            self.session.programs.round(self.controller.widths[0]).compiled()
            self._resumed += (seconds := time.perf_counter() - start)
            for answer in filling():
                answer.engine_stats["compile_ms"] += 1000 * seconds
            return
        for answer in filling():
            answer.end = answer.length
            self._add(answer, [], self._now())

    def _admit(self) -> None:
        session = self.session
        if not self.waiting or self._reading is not None or len(self.running) == session.capacity.slots:
            return
        if self.running and not session.has_room(self.waiting[0].length):
            return
        self._rounds.drain()
        slot = self._reading = min(set(range(session.capacity.slots)) - set(self.running))
        answer = self.running[slot] = self.waiting.popleft()
        limit = self._sizer.max_context
        answer.end = limit if answer.max_tokens is None else min(limit, len(answer.prompt) + answer.max_tokens)
        start, recorder = self._now(), self.recorder if answer.prompt_logprobs is None and not answer.images else None
        cached = session.begin(
            answer.prompt,
            *answer.steering(),
            answer.stop_ids,
            answer.max_drafts,
            slot,
            answered=answer.tokens,
            max_cached=recorder.reusable(answer.prompt.ids + answer.tokens) if recorder else answer.scored_tokens,
            shared_start=answer.shared_start,
            is_user_turn=answer.is_user_turn and not answer.tokens,
            own_prompts=self.earlier.own_prompts(answer, session.programs.speculator.drafters),
            is_kept=answer.is_kept,
            images=answer.images,
        )
        answer.note_start(start, cached, self._experts)
        answer.note_progress(self._now(), cached)
        if recorder:
            recorder.begin(answer, cached)
        self._just_read = False

    def _read(self, slot: int, is_alone: bool) -> None:
        self._rounds.drain()
        session, answer = self.session, self.running[slot]
        start, stop, sampled = session.cached(slot), answer.prefill_length, None
        if answer.scored_tokens is None:
            most = _IDLE_CHUNK if answer is self.background else session.chunk if is_alone else _SHARED_CHUNK
            sampled = session.read_chunk(stop, session.chunk if session.runs_ahead else most, slot)
        elif np.isfinite(logits := session.score_chunk(stop, slot)).all():
            answer.add_prompt_logits(start, logits)
        else:
            answer.fail(InputError(_NOT_NUMBERS, "model"))
        self._just_read, recorded = True, session.recorded
        answer.note_progress(self._now(), session.cached(slot))
        session.store_pages(slot)
        if session.cached(slot) >= stop:
            new = session.finish_reading(sampled, slot)
            self._reading, now = None, self._now()
            answer.note_prompt_read(now)
            if answer is self.background:
                answer.cancel()
            elif new or answer.max_tokens == 0:
                self._add(answer, new, now)
            self.controller.begin(
                slot,
                answer.temperature,
                answer.length,
                len(answer.tokens),
                answer.end,
                answer.max_drafts,
                session.drafters_read(slot),
            )
        if recorded is not None:
            self._record(answer, start, session.placement.fetch(recorded)[: session.cached(slot) - start])

    def _take(self, k: int, reports: dict[int, Report], logits: jax.Array | None, states: np.ndarray | None) -> None:
        drafting, verifying = self.controller.update(k, reports)
        self._passes += drafting + verifying
        for slot, report in reports.items():
            answer = self.running[slot]
            answer.draft_cost, answer.verify_cost = answer.draft_cost + drafting, answer.verify_cost + verifying
            slot_logits = None
            if logits is not None and answer.logprobs is not None:
                slot_logits = np.asarray(logits).reshape(self.session.capacity.slots, -1, logits.shape[-1])[slot]
            self._add(answer, report.tokens, self._now(), report, slot_logits)
            if states is not None:
                gained = len(report.tokens)
                self._record(answer, self.session.cached(slot) - gained, states[slot, :gained])

    def _record(self, answer: Answer, position: int, states: np.ndarray) -> None:
        if self.recorder:
            self.recorder.add(answer, position, states)
            if answer.is_over:
                self._end_recording(answer)

    def _end_recording(self, answer: Answer) -> None:
        if self.recorder:
            self.recorder.end(answer)

    @staticmethod
    def _add(
        answer: Answer, tokens: list[int], now: float, report: Report | None = None, logits: np.ndarray | None = None
    ) -> None:
        if answer.is_over:
            return
        try:
            if NO_TOKEN in tokens:
                raise InputError(_NOT_NUMBERS, "model")
            if answer.guide:
                answer.guide.advance(tokens)
            answer.add(tokens, now, report, logits)
        except Exception as error:  # One answer's trouble is not the others'.
            answer.fail(error)
