"""The state on the device, and the host's record of which text each slot and page holds."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxspec.drafters.interface import OwnPrompt, Texts
from jaxspec.engine.image_rows import ImageRows
from jaxspec.engine.options import MAX_DRAFT_TOKENS
from jaxspec.engine.prefix_cache import Prefix, PrefixCache
from jaxspec.engine.programs.compiling import LONGEST_BURST, Argument, Output, Program, Programs, Signature
from jaxspec.engine.programs.placement import Placement
from jaxspec.engine.programs.state import Capacity, EngineState, Speculator
from jaxspec.engine.programs.transfers import Report
from jaxspec.engine.prompt import Prompt
from jaxspec.engine.stored_prefixes import StoredPrefixes
from jaxspec.errors import reporting_exhaustion, restoring_interrupts
from jaxspec.models.cache import REWIND_TOKENS, WIDEST_IMAGE, WIDEST_PASS, Cache
from jaxspec.ops.expert_store import reporting_failures
from jaxspec.ops.interface import PAGE_TOKENS
from jaxspec.ops.sampler_settings import sampler_row

GREEDY = sampler_row()
# Positions that the device may write before the host hears of them: a burst of rounds, and a drafter's guesses.
_AHEAD = (LONGEST_BURST + 1) * (MAX_DRAFT_TOKENS + 1)
_MIN_FORK_TOKENS = 64  # A snapshot where two texts diverge must save this many tokens.
_SCORED_CHUNK = 64  # Rows of a prompt whose logits are held at once.


def _pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclasses.dataclass
class SlotText:
    """The host's record of one slot."""

    prompt: Prompt
    tokens: list[int]  # With those of the answer.
    end: int
    sampler: np.ndarray
    stop_ids: Collection[int]
    max_drafts: int
    is_kept: bool  # In the prefix cache.
    own_prompts: list[OwnPrompt]  # By drafter.
    cached: int = 0  # How many of the tokens the target has read.
    pages: list[int] = dataclasses.field(default_factory=list)
    forks: Collection[int] = ()  # Where other texts diverge, or are likely to. A snapshot is taken at each.
    seconds: float = 0.0  # That reading has taken, its prefix's included.
    stored_pages: int = 0  # Those that are known to be on disk.
    started_ns: int = dataclasses.field(default_factory=time.time_ns)
    prompt_is_fork: bool = False
    in_rounds: bool = False
    drafters_read: list[int] = dataclasses.field(default_factory=list)
    images: ImageRows | None = None


class Session:
    """One state on the device, with its programs, its page tables and its prefix cache.

    While a round's result is still to be collected, nothing but another round may be started.
    """

    def __init__(
        self,
        speculator: Speculator,
        capacity: Capacity,
        placement: Placement,
        signature: Signature | None = None,
        stored: StoredPrefixes | None = None,
    ) -> None:
        self.stored = stored
        self.placement, device = placement, placement.device
        self.capacity, self.context = capacity, capacity.context
        self.programs = Programs(speculator, capacity, placement, signature)
        # Where dead rows are computed too, a CPU is better off with little padding.
        pads_on_a_cpu = device.platform == "cpu" and not speculator.target.ops.skips_dead_rows
        self.chunk = min(self.context, 64 if pads_on_a_cpu else WIDEST_PASS)
        self.scored_chunk = min(self.context, _SCORED_CHUNK)
        self.runs_ahead = device.platform != "cpu"  # Whether a round is started before the last one is collected.
        self.prefix_cache = PrefixCache(capacity.pages, capacity.prefixes, looks_ahead=bool(speculator.taps))
        self._prompt_numbers = itertools.count(1)
        self._state: EngineState | None = None
        self.recorded: jax.Array | None = None  # The states that the last call kept, if the speculator records.
        self._last_chunk: jax.Array | None = None
        self._slots: dict[int, SlotText] = {}
        # By slot: its last prompt's root, and the number of the first prompt with that root.
        self._epochs: dict[int, tuple[bytes, int]] = {}
        self._texts_changed = self._pages_changed = True

    def load_stored(self, k: int) -> None:
        """Starts loading those of an answer's first programs that an earlier process has stored."""
        self.programs.prefill(self.chunk).start_if_stored()
        self.programs.round(k).start_if_stored()

    def allocate(self) -> EngineState:
        if self._state is None:
            self.forget()
            with reporting_exhaustion():
                self._state = self.programs.new_state()
        return self._state

    def forget(self) -> None:
        self._slots = {}
        self.prefix_cache.clear()
        self._epochs = {}

    def grown(self, capacity: Capacity) -> "Session":
        """A session with as many slots and no fewer pages, which goes on with this one's texts and prefixes."""
        larger = Session(self.programs.speculator, capacity, self.placement, stored=self.stored)
        if self._state is not None:
            larger.allocate()
            larger.run(larger.programs.move_from(self.programs), self._state)
            larger._slots, larger._prompt_numbers, larger._epochs = self._slots, self._prompt_numbers, self._epochs
            larger._texts_changed = larger._pages_changed = True
            if larger.programs.snapshot_shapes == self.programs.snapshot_shapes:
                larger.prefix_cache.take_over(self.prefix_cache)
        return larger

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """After an error or an interrupt the host's record may not match the device, so both are dropped."""
        try:
            with restoring_interrupts(), reporting_exhaustion(), reporting_failures():
                yield
        except BaseException:
            self._state = self._last_chunk = None  # Waiting for a chunk that failed would raise its error again.
            self.forget()
            raise

    def change_cache(self, change: Callable[[Cache], Cache]) -> None:
        state = self.allocate()
        self._state = state._replace(cache=change(state.cache))

    def run(self, program: Program[Argument, Output], argument: Argument) -> Output:
        """Runs a program on the state, and returns its output, which may still be on its way."""
        program.compiled()
        if program.writes_ahead:
            self._map_pages()
        # The call consumes the state. If an interrupt loses its result, the next request starts afresh.
        state, self._state = self._state, None
        assert state is not None
        output, state = program(self._up_to_date(state), argument)
        self._state, self.recorded = state._replace(recorded=None), state.recorded
        return output

    def begin(
        self,
        prompt: Prompt,
        end: int,
        sampler: np.ndarray = GREEDY,
        stop_ids: Collection[int] = (),
        max_drafts: int = MAX_DRAFT_TOKENS,
        slot: int = 0,
        *,
        answered: Sequence[int] = (),
        max_cached: int | None = None,
        shared_start: int = 0,
        is_user_turn: bool = False,
        is_kept: bool = True,
        own_prompts: Sequence[Sequence[int] | None] = (),
        images: ImageRows | None = None,
    ) -> int:
        """Gives the slot a text, to be continued up to length `end`. Returns how many of its tokens are cached.

        `own_prompts` are what drafters with a text of their own read in place of the prompt. Other prompts are likely
        to have the same `shared_start` tokens.
        """
        self.allocate()
        self.release(slot)
        whole_text, drafters = prompt.extended(answered), len(self.programs.speculator.drafters)
        last = len(whole_text) - 1  # It is read again, for its logits.
        prefix, cached, shared = self._best_prefix(whole_text, last if max_cached is None else min(max_cached, last))
        number = next(self._prompt_numbers)
        if slot not in self._epochs or self._epochs[slot][0] != prompt.root:
            self._epochs[slot] = prompt.root, number
        own = [OwnPrompt(number, self._epochs[slot][1], len(prompt), ids) for ids in own_prompts or [None] * drafters]
        text = SlotText(prompt, whole_text.ids, end, sampler, stop_ids, max_drafts, is_kept, own, cached, images=images)
        # A start that is near the end needs no snapshot of its own. A head's page depends on the token after it.
        start = (shared_start - 1) // PAGE_TOKENS * PAGE_TOKENS if shared_start < last - REWIND_TOKENS // 2 else 0
        text.forks = {fork for fork in (shared, start) if fork - cached >= _MIN_FORK_TOKENS}
        text.seconds = prefix.seconds * cached / prefix.cached if prefix else 0.0
        text.prompt_is_fork = is_user_turn or not cached
        text.drafters_read = [min(count, cached) for count in (prefix.drafters_read if prefix else [0] * drafters)]
        whole, open_page = cached // PAGE_TOKENS, None
        if prefix:
            text.pages = prefix.pages[:whole].tolist()
            if cached % PAGE_TOKENS:  # Whole pages are shared. The one that is still to be written is copied.
                open_page = self.run(self.programs.read_page(), np.int32(prefix.pages[whole]))
        self._slots[slot], self._texts_changed, self._pages_changed = text, True, True
        self._map_pages()
        if prefix and prefix.snapshot:
            self.run(self.programs.write_snapshot(), (np.int32(slot), prefix.snapshot))
        if open_page:
            self.run(self.programs.write_page(), (np.int32(text.pages[whole]), open_page))
        return cached

    def steer(self, slot: int, end: int, sampler: np.ndarray) -> None:
        """Changes how far the slot's text goes, and how it is sampled."""
        self._slots[slot].end, self._slots[slot].sampler, self._texts_changed = end, sampler, True

    def has_unstored_pages(self, slot: int) -> bool:
        return bool(self.stored and self._slots[slot].stored_pages < self.stored.pages_due(self._slots[slot]))

    def store_pages(self, slot: int, wait: bool = False) -> None:
        if self.stored:
            recorded = self.recorded  # Reading a page is another call.
            self.stored.store_pages(self, self._slots[slot], wait)
            self.recorded = recorded

    def free_pages(self, count: int, held: Sequence[int] = ()) -> list[int]:
        return self.prefix_cache.free_pages(count, [list(held), *(text.pages for text in self._slots.values())])

    def read_chunk(self, stop: int, most: int, slot: int = 0) -> jax.Array:
        """Reads up to `most` more tokens of the text, and none past `stop`. Returns what `finish_reading` needs."""
        return self._read(self.programs.prefill(self.chunk), stop, most, slot)

    def score_chunk(self, stop: int, slot: int) -> np.ndarray:
        """Reads a chunk in the same way, and returns the logits after each of its tokens."""
        start = self.cached(slot)
        logits = self._read(self.programs.prefill_with_logits(self.scored_chunk), stop, self.scored_chunk, slot)
        return np.asarray(logits)[: self.cached(slot) - start]

    def cached(self, slot: int) -> int:
        """How many tokens of the slot's text the target has read."""
        return self._slots[slot].cached

    def drafters_read(self, slot: int) -> list[int]:
        """The same for each drafter, as far as its proposals show."""
        return self._slots[slot].drafters_read

    def finish_reading(self, sampled: jax.Array | None, slot: int = 0) -> list[int]:
        """Lets the slot into rounds. Returns the token that its last chunk sampled, if that read the whole text."""
        text = self._slots[slot]
        jax.block_until_ready(sampled)  # Otherwise the reading's time would count as the first round's.
        new = np.asarray(sampled).tolist() if text.cached == len(text.tokens) else []
        text.tokens += new
        text.in_rounds = self._texts_changed = True
        self._keep(slot, text.prompt_is_fork)
        return new

    def read_prompt(self, stop: int) -> list[int]:
        """Reads the first slot's text up to `stop`, and finishes reading."""
        sampled = self.read_chunk(stop, self.chunk)
        while self.cached(0) < stop:
            sampled = self.read_chunk(stop, self.chunk)
        return self.finish_reading(sampled)

    def collect(self, k: int, fields: np.ndarray, offers: Sequence[Report] = ()) -> dict[int, Report]:
        """Notes a round's result, and returns a report for each slot in it. Rounds are collected in order.

        A round that ran in two calls has its proposals in the first one's `offers`.
        """
        reports = {slot: Report.unpack(row, k) for slot, row in enumerate(fields.tolist()) if row[0]}
        if offers:
            reports = {slot: report._replace(proposals=offers[slot].proposals) for slot, report in reports.items()}
        for slot, report in reports.items():
            text = self._slots[slot]
            text.tokens += report.tokens
            text.cached = len(text.tokens) - 1
            for index, proposal in enumerate(report.proposals):
                if proposal.tokens:
                    text.drafters_read[index] = text.cached
        return reports

    def release(self, slot: int) -> None:
        """Empties the slot. Its text stays in the prefix cache."""
        if slot in self._slots:
            self._keep(slot)
            if self.stored and self.programs.snapshot_shapes and not self._slots[slot].is_kept:
                # The next text's snapshot would take what is left of this one to the disk.
                blank = [np.zeros(part.shape, part.dtype) for part in self.programs.snapshot_shapes]
                self.run(self.programs.write_snapshot(), (np.int32(slot), blank))
            del self._slots[slot]
            self._texts_changed = True

    def has_room(self, *more_tokens: int) -> bool:
        """Whether the pool holds the next rounds of every slot, and of new texts with these lengths."""
        new = sum(_pages_for(min(length + 2 * _AHEAD, self.context)) for length in more_tokens)
        return new + sum(map(self._wanted_pages, self._slots.values())) <= self.capacity.pages

    def logits(self, tokens: Sequence[int], width: int) -> np.ndarray:
        """The logits after each token, from passes of `width` rows."""
        self.forget()
        self.begin(Prompt.of(tokens), len(tokens))
        spans = [(0, start, min(width, len(tokens) - start)) for start in range(0, len(tokens), width)]
        return np.concatenate(
            [np.asarray(self.run(self.programs.score(width), np.array([span], np.int32)))[: span[2]] for span in spans]
        )

    def _read(self, program: Program[Any, jax.Array], stop: int, most: int, slot: int) -> jax.Array:
        text = self._slots[slot]
        goal = min([stop, *(fork for fork in text.forks if fork > text.cached)])
        count = min(program.size, most, goal - text.cached)
        if text.images:
            end, sees_ahead = text.images.chunk(text.cached, text.cached + count)
            program = self.programs.prefill_images(WIDEST_IMAGE if sees_ahead else program.size, sees_ahead)
            count = end - text.cached
        program.compiled()
        start, shape = time.perf_counter(), (program.size, self.programs.speculator.target.width)
        spans = np.array([[slot, text.cached, count]], np.int32)
        output = self.run(program, (spans, *text.images.inputs(text.cached, end, shape)) if text.images else spans)
        jax.block_until_ready(self._last_chunk)  # An accelerator stays one chunk ahead of the clock and the progress.
        self._last_chunk = output
        text.cached += count
        text.seconds += time.perf_counter() - start
        if text.cached in text.forks and text.cached < stop:
            recorded = self.recorded  # Taking the snapshot is another call.
            self._keep(slot, is_fork=True)
            self.recorded = recorded
        return output

    def _best_prefix(self, text: Prompt, most: int) -> tuple[Prefix | None, int, int]:
        prefix, cached, _ = found = self.prefix_cache.longest(text, most)
        held = prefix.pages[: cached // PAGE_TOKENS].tolist() if prefix else []
        if not self.stored:
            return found
        if restored := self.stored.restore(self, text, most, held):
            self.prefix_cache.make_room_for(restored)
            self.prefix_cache.add(restored)
        return self.prefix_cache.longest(text, most)  # Making room for pages may have evicted the first.

    def _keep(self, slot: int, is_fork: bool = False) -> None:
        """Puts the slot's text in the prefix cache."""
        text = self._slots[slot]
        if not text.cached or not text.is_kept:
            return
        floors = [part.floor for part in self.allocate().cache.snapshot() if part]
        floor = max((int(self.placement.fetch(each)[slot]) for each in floors), default=0)
        pages = np.array(text.pages[: _pages_for(text.cached)])
        read = text.prompt.extended(text.tokens[len(text.prompt) :]).first(text.cached + 1)
        prefix = Prefix(read, text.cached, floor, pages, len(text.prompt), is_fork, tuple(text.drafters_read))
        prefix.seconds = text.seconds
        self.prefix_cache.make_room_for(prefix)
        if self.programs.snapshot_shapes:
            prefix.snapshot = self.run(self.programs.read_snapshot(), np.int32(slot))
            if self.stored and text.cached <= len(text.prompt):
                self.stored.store_snapshot(self, text, prefix)
        self.prefix_cache.add(prefix)

    def _wanted_pages(self, text: SlotText) -> int:
        return _pages_for(min(len(text.tokens) + _AHEAD, text.end + MAX_DRAFT_TOKENS, self.context))

    def _map_pages(self) -> None:
        for text in self._slots.values():
            if (missing := self._wanted_pages(text) - len(text.pages)) > 0:
                text.pages += self.free_pages(missing)
                self._pages_changed = True

    def _up_to_date(self, state: EngineState) -> EngineState:
        capacity, put = self.capacity, self.placement.put
        if self._pages_changed:
            table = np.zeros((capacity.slots, _pages_for(self.context)), np.int32)
            for slot, text in self._slots.items():
                table[slot, : len(text.pages)] = text.pages
            state = self.programs.layout.with_tables(state, lambda columns: put(table[:, :columns]))
        if self._texts_changed:
            shapes = self.programs.state_shapes
            texts = Texts(*(np.zeros(part.shape, part.dtype) for part in shapes.texts))  # type: ignore[arg-type]
            allowance, shifts = np.zeros((2, capacity.slots), np.int32)
            for slot, text in self._slots.items():
                stops = [*text.stop_ids, *[-1] * (capacity.stop_count - len(text.stop_ids))]
                end = min(text.end, self.context) if text.in_rounds else 0
                row: Any = text.tokens, [len(text.tokens)], [end], stops, text.sampler
                for part, values in zip(texts, row, strict=True):
                    np.reshape(part, (capacity.slots, -1))[slot, : len(values)] = values
                allowance[slot], shifts[slot] = text.max_drafts, text.images.shift if text.images else 0
            drafters = tuple(
                drafter.with_prompts(own, {slot: text.own_prompts[index] for slot, text in self._slots.items()}, put)
                for index, (drafter, own) in enumerate(
                    zip(self.programs.speculator.drafters, state.drafters, strict=True)
                )
            )
            state = state._replace(texts=put(texts), allowance=put(allowance), drafters=drafters)
            state = state if state.shifts is None else state._replace(shifts=put(shifts))
        self._texts_changed = self._pages_changed = False
        return state
