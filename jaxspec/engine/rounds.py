"""Gives the device its rounds, as the controller plans them, and collects and times their results."""

import collections
import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxspec.engine.answer import Answer
from jaxspec.engine.control.controller import Controller
from jaxspec.engine.programs.compiling import Program
from jaxspec.engine.programs.transfers import Report
from jaxspec.engine.session import Session

_CALLS_BEFORE_COMPILING = 64  # Compiling slows decoding, so the round without drafts must first be wanted this often.

# Takes a round's `k`, its reports by slot, and its logits and recorded states if it has them.
OnRound = Callable[[int, dict[int, Report], jax.Array | None, np.ndarray | None], None]


class _Call(NamedTuple):
    """Rounds that the device has been given, and whose results are still to be collected."""

    session: Session
    k: int
    started: float
    reports: jax.Array
    recorded: jax.Array | None
    logits: jax.Array | None  # If present, the call is a single round.


class Rounds:
    def __init__(self, controller: Controller, on_round: OnRound) -> None:
        self._controller, self._on_round = controller, on_round
        self._calls: collections.deque[_Call] = collections.deque()
        self._device_freed: float | None = 0.0  # When the last call ended, if the host was there to see it.
        self._undrafted_calls = 0

    def run(self, session: Session, with_logits: bool) -> None:
        # An accelerator is given the next round before this one's tokens are read, so that it never waits.
        while len(self._calls) < (2 if session.runs_ahead else 1):
            self._calls.append(self._start(session, with_logits))
        self._collect(self._calls.popleft())

    def run_guided(self, session: Session, decoding: Mapping[int, Answer]) -> None:
        """A round in two calls. A grammar's masks depend on the drafts, so the host comes between them."""
        self.drain()
        k, slots, programs = self._controller.widths[0], session.capacity.slots, session.programs
        plans, started = self._controller.plans(k, slots), time.perf_counter()
        fields = np.asarray(session.run(programs.propose(k), plans)).tolist()
        seconds = time.perf_counter() - started
        offers = [Report.unpack(row, k) for row in fields]
        tokens, counts = np.zeros((slots, k), np.int32), np.zeros(slots, np.int32)
        allowed = np.full((slots, k + 1, programs.mask_words), 2**32 - 1, np.uint32)
        for slot, answer in decoding.items():
            draft = offers[slot].tokens
            if answer.guide and not answer.is_over:
                room = max(0, min(k, answer.max_drafts, min(answer.pause, session.context) - answer.length - 1))
                try:
                    draft = answer.guide.settle(draft, room, allowed[slot])
                except Exception as error:
                    answer.fail(error)
            tokens[slot, : len(draft)], counts[slot] = draft, len(draft)
        started = time.perf_counter()
        result, logits = session.run(programs.verify(k), (tokens, counts, allowed.reshape(-1, programs.mask_words)))
        reports = session.collect(k, np.asarray(result), offers)
        seconds += time.perf_counter() - started
        self._on_round(k, reports, logits, next(_states_by_round(session, k, session.recorded)))
        self._controller.note_time(seconds, calls=2)

    def drain(self) -> None:
        while self._calls:
            self._collect(self._calls.popleft())

    def abandon(self) -> None:
        self._calls.clear()
        self._controller.abandon()

    def _start(self, session: Session, with_logits: bool) -> _Call:
        controller, slots = self._controller, session.capacity.slots
        program_of = session.programs.round_with_logits if with_logits else session.programs.round

        def is_ready(program: Program[Any, Any]) -> bool:
            """Starts compiling it. Hosts would finish at different times, so they count it as ready, and wait."""
            return program.start().done() or session.placement.spans_hosts

        k = controller.wanted_width()
        if k != controller.widths[0] and not is_ready(program_of(k)):
            k = controller.widths[0]
        plans = controller.plans(k, slots)
        if k and controller.can_skip_drafting(plans):
            if not self._undrafted_calls:
                program_of(0).start_if_stored()
            self._undrafted_calls += 1
            is_wanted = program_of(0).is_started or self._undrafted_calls > _CALLS_BEFORE_COMPILING
            if is_wanted and is_ready(program_of(0)):
                k, plans = 0, controller.plans(0, slots)
        program_of(k).compiled()
        started = time.perf_counter()
        if with_logits:
            reports, logits = session.run(session.programs.round_with_logits(k), plans)
        else:
            reports, logits = session.run(session.programs.round(k), plans), None
        return _Call(session, k, started, reports, session.recorded, logits)

    def _collect(self, call: _Call) -> None:
        # A call that ran ahead can be timed only if the host saw both its start and its end.
        was_missed = call.session.runs_ahead and call.reports.is_ready()  # type: ignore[attr-defined]
        reports = np.asarray(call.reports)
        began, self._device_freed = self._device_freed, None if was_missed else time.perf_counter()
        seconds = None if began is None or self._device_freed is None else self._device_freed - max(began, call.started)
        states = _states_by_round(call.session, call.k, call.recorded)
        for fields, kept in zip(reports.reshape(-1, *reports.shape[-2:]), states, strict=False):
            self._on_round(call.k, call.session.collect(call.k, fields), call.logits, kept)
        self._controller.note_time(seconds, calls=1)


def _states_by_round(session: Session, k: int, recorded: jax.Array | None) -> Iterator[np.ndarray | None]:
    """For each of a call's rounds, each slot's rows."""
    if recorded is None:
        return itertools.repeat(None)
    states = session.placement.fetch(recorded)
    return iter(states.reshape(-1, session.capacity.slots, k + 1, *states.shape[-2:]))
