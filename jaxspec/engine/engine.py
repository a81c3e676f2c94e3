"""The engine that `jaxspec.load` returns."""

import collections
import contextlib
import dataclasses
import functools
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxspec import cpu_kernels
from jaxspec.engine.answer import Answer, OnChunk
from jaxspec.engine.control.controller import Controller, round_widths
from jaxspec.engine.control.cost_tracker import CostTracker
from jaxspec.engine.control.threads import Threads
from jaxspec.engine.loading.drafters import Drafts, abstract_speculator, open_drafts, read_weights
from jaxspec.engine.loading.model import OpenedModel
from jaxspec.engine.options import DRAFT_OPTIONS, MAX_DRAFT_TOKENS, Request, require_range
from jaxspec.engine.programs.compiling import Programs
from jaxspec.engine.programs.placement import Placement
from jaxspec.engine.programs.state import Speculator
from jaxspec.engine.programs.transfers import Plan, Report
from jaxspec.engine.recorder import Recorder
from jaxspec.engine.requests import PromptInput, checked_ids, new_prompt, prepare_answers, reading_ahead
from jaxspec.engine.results import Chunk, Result
from jaxspec.engine.scheduler import Scheduler
from jaxspec.engine.session import Session
from jaxspec.engine.sizing import fitting_drafts
from jaxspec.engine.stored_prefixes import StoredPrefixes
from jaxspec.errors import INVALID_VALUE, InputError
from jaxspec.models.modules import byte_count, weight_bytes
from jaxspec.ops.selection import APPLE_OPS, choose_ops

_ANSWER_ROOM = 1024  # What a default context keeps free at the start of an answer of unstated length.
_SCORED_ROWS = 32
_PLATFORMS = ("cpu", "cuda", "rocm", "tpu", "metal", "mps")


class Engine:
    """A target and its drafters, with a KV cache and a scheduler.

    Every answer goes through `prepare` and `submit`. `generate` and its like then step the scheduler on the caller's
    thread; a server lets `stepping` do that.
    """

    def __init__(self, model: OpenedModel, draft: Drafts, draft_tokens: int | str) -> None:
        self.tokenizer, self._draft_tokens = model.tokenizer, draft_tokens
        drafts, abstract, signature, self._sizer = fitting_drafts(model, open_drafts(model, draft, draft_tokens))
        self._threads = model.options.threads or cpu_kernels.usable_cores()
        if all(each.done() for each in model.source.checkpoint.packed_ahead.values()):
            self._use_threads()  # Until then, the thread that reads ahead has one of the cores.
        fixed = None if draft_tokens == "auto" else int(draft_tokens)
        widths_for = functools.partial(round_widths, tile=model.target.ops.tile, fixed=fixed)
        stored = StoredPrefixes.open(model, drafts, signature)
        session = Session(abstract, self._sizer.initial, model.placement, signature, stored)
        session.load_stored(widths_for(len(drafts))[0])  # While the weights are read.
        self.model, self._drafts, speculator = read_weights(model, drafts)
        self._use_threads()
        if len(self._drafts) < len(drafts):  # Without a damaged drafter, the programs are others.
            session = Session(speculator, self._sizer.initial, model.placement)
        session.programs.speculator = speculator
        self._drafter_bytes = sum(map(weight_bytes, speculator.drafters))
        controller = Controller(speculator.drafters, widths_for(len(self._drafts)), fixed, self._new_tracker(session))
        self._scheduler = Scheduler(session, controller, self._sizer, self.model.store)
        if model.target.ops.name == "native" and not model.options.threads:
            self._scheduler.threads = Threads(cpu_kernels.count_cores())
        self._lock = self.model.store_lock if self.model.store else threading.RLock()
        self._turn = 0  # Counts the calls that have taken the session, so that a stream can tell when it has lost it.
        self._is_stepping = False

    def generate(self, prompt: PromptInput, **options: Any) -> Result:
        """The whole answer. Takes the arguments of `stream`."""
        return self._results(self.prepare(prompt, Request(**options)))[0]

    def generate_many(self, prompts: Iterable[PromptInput], **options: Any) -> list[Result]:
        """The answer to each prompt, from batched rounds. Each text is that of `generate` with the same options."""
        if isinstance(prompts, str) or not isinstance(prompts, Iterable):
            raise InputError("generate_many takes a list of prompts. For one, use generate.", "prompts", INVALID_VALUE)
        request, answers = Request(**options), []
        for index, prompt in enumerate(prompts):
            with InputError.about(f"prompts[{index}]"):
                answers += self.prepare(prompt, request)
        return self._results(answers)

    def stream(self, prompt: PromptInput, **options: Any) -> Iterator[Chunk]:
        """The answer to a text, to chat messages or to token ids, a round at a time. docs/api.md lists the options."""
        return self.run(self.prepare(prompt, Request(**options)))

    def prepare(self, prompt: PromptInput, request: Request, count: int = 1) -> list[Answer]:
        """Independent answers to one prompt, checked and ready to submit. Any thread may call this."""
        return prepare_answers(self.model, self._drafts, self._sizer, prompt, request, count)

    def submit(self, answer: Answer, on_chunk: OnChunk, reads_first: bool = False) -> Answer:
        """Queues an answer, from any thread, and returns it as the handle to `cancel`.

        The thread that steps calls `on_chunk` with each chunk, or once with the error that ended the answer. With
        `reads_first`, running answers wait while its prompt is read, which ends a whole batch sooner.
        """
        answer.on_chunk, answer.reads_first = on_chunk, reads_first
        answer.engine_stats = {
            "backend": self.model.target.ops.name,
            "devices": self.model.placement.count,
            "weight_bytes_per_device": self.model.weight_bytes + self._drafter_bytes,
            "compile_ms": 0.0,
        } | answer.engine_stats
        self._scheduler.submit(answer)
        return answer

    def run(self, answers: Sequence[Answer]) -> Iterator[Chunk]:
        """Submits the answers, and steps as their chunks are asked for: all of the first answer's, then the next's."""
        if not answers:
            return iter(())
        longest = max(answers, key=lambda answer: len(answer.prompt))
        wanted = max(len(answer.prompt) + (answer.max_tokens or _ANSWER_ROOM) for answer in answers)
        queues: list[collections.deque[Chunk | Exception]] = [collections.deque() for _ in answers]
        with self._lock:
            self.take_session(len(longest.prompt), 0 if longest.max_tokens == 0 else 1, wanted, len(answers))
            start = time.perf_counter()
            self._scheduler.compile(
                guided=any(answer.guide for answer in answers),
                logprobs=any(answer.logprobs is not None and not answer.guide for answer in answers),
                prompt_logprobs=any(answer.prompt_logprobs is not None for answer in answers),
                everything=False,
            )
            answers[0].engine_stats["compile_ms"] = 1000 * (time.perf_counter() - start)
            for answer, queue in zip(answers, queues, strict=True):
                self.submit(answer, queue.append, reads_first=True)
            return self._chunks(queues, self._turn)

    def read_ahead(self, chat: Sequence[Mapping[str, Any]], request: Request | None = None, **options: Any) -> None:
        """Reads what the chat's next prompt is sure to start with, on a thread, until another call comes."""
        answer = reading_ahead(self.model, self._sizer, chat, request or Request(**options))
        if answer is None or self._scheduler.recorder:  # A recording would take it for an answer.
            return
        with self._lock:
            self.take_session(answer.length, 0, answer.length + _ANSWER_ROOM)
            self._scheduler.idle_work, turn = lambda: answer, self._turn

        def read() -> None:
            while threading.main_thread().is_alive():
                with self._lock:
                    if turn != self._turn or self._scheduler.is_idle:
                        return
                    self._scheduler.step()
                time.sleep(0.001)  # A lock is not fair.

        threading.Thread(target=read, name="jaxspec-read-ahead").start()

    @contextlib.contextmanager
    def stepping(self) -> Iterator[None]:
        """Steps on a thread of its own until the block ends. It needs `parallel`, since the state cannot then grow."""
        if not self.model.options.parallel:
            raise InputError("Stepping on a thread needs a state of fixed size. Load the engine with parallel=N.")
        self.take_session()
        self._is_stepping = True
        try:
            with self._scheduler.stepping():
                yield
        finally:
            self._is_stepping = False

    def logits(self, token_ids: Sequence[int]) -> Float[np.ndarray, "tokens vocabulary"]:
        """The target's logits after each token, through the configured cache."""
        ids = checked_ids(token_ids, self.model.target.vocabulary_size)
        with self._lock, (session := self.take_session(len(ids))).guarded():
            return session.logits(ids, _SCORED_ROWS)

    def propose(self, token_ids: Sequence[int], k: int) -> list[int]:
        """The drafter's greedy guess at the next `k` ids; fewer where it has no guess."""
        require_range("draft_tokens", k, 1, MAX_DRAFT_TOKENS, whole=True)
        ids = checked_ids(token_ids, self.model.target.vocabulary_size)
        if not self._drafts:
            return []
        plan = Plan.verifying_all(k, k).pack()
        with self._lock, (session := self.take_session(len(ids), 1, len(ids) + k + 1)).guarded():
            session.begin(new_prompt(self.model, ids), session.context)
            session.read_prompt(len(ids) - 1)
            offer = session.run(session.programs.propose(k), np.tile(plan, (len(self._drafts), self.slots, 1)))
            session.release(0)
        return Report.unpack(np.asarray(offer)[0].tolist(), k).tokens

    def lower(self, k: int, platform: str = "cuda") -> jax.stages.Lowered:
        """One fused round of `k` drafts for that platform, which this machine need not have."""
        require_range("draft_tokens", k, 0, MAX_DRAFT_TOKENS, whole=True)
        if platform not in _PLATFORMS:
            raise InputError(f"The platform {platform!r} is unknown. Use one of: {', '.join(_PLATFORMS)}.")
        if self.model.store and (platform == "cpu") != (self.model.device.platform == "cpu"):
            raise InputError("A step with experts in host memory calls the host, and lowers only for its own device.")
        model, platform = self.model, "METAL" if platform == "metal" else platform
        keeps_backend = model.options.backend != "native" and platform not in APPLE_OPS
        target = model.shapes_for(choose_ops(model.options.backend if keeps_backend else "auto", platform))
        abstract = abstract_speculator(model, self._drafts, target)
        programs = Programs(abstract, self._scheduler.session.capacity, Placement(model.placement.count))
        return programs.round(k).lower(platform)

    def with_draft(self, draft: Drafts, draft_tokens: int | str = "auto", **options: Any) -> "Engine":
        """An engine with other drafters and its own cache, on the same target weights."""
        if unknown := sorted(options.keys() - set(DRAFT_OPTIONS)):
            raise InputError(f"with_draft cannot change {unknown[0]}. It takes: {', '.join(DRAFT_OPTIONS)}.")
        model = dataclasses.replace(self.model, options=dataclasses.replace(self.model.options, **options))
        return Engine(model, draft, draft_tokens)

    def warm_up(self, guided: bool = False) -> None:
        """Compiles now what a request would otherwise wait for; with `guided`, for grammars and `logprobs` too."""
        with self._lock:
            self.take_session()
            self._scheduler.compile(guided=guided, logprobs=guided, prompt_logprobs=guided, everything=True)
        if guided:
            with contextlib.suppress(InputError):  # Builds the chat template and the grammars' token tree.
                self.prepare("Hello", Request(json_schema={}))

    def reset(self) -> None:
        """Forgets the cached prefixes and the earlier answers. Prefixes on disk stay there for others."""
        with self._lock:
            (session := self.take_session()).forget()
            self._scheduler.earlier.forget()
            if session.stored:
                session.stored.disk.forget()

    @property
    def settings(self) -> dict[str, Any]:
        model, ops = self.model, self.model.target.ops
        return dataclasses.asdict(model.options) | {
            "model": model.source.checkpoint.name,
            "draft": "+".join(draft.name for draft in self._drafts) or "none",
            "draft_tokens": self._draft_tokens,
            "chat_template": model.options.chat_template and str(model.options.chat_template),
            "backend": ops.name,
            "device": model.device.platform,
            "kernels": self.model.kernels,
            "devices": model.placement.count,
            "threads": self._threads,
            "context": self._scheduler.session.context,
        }

    @property
    def memory(self) -> dict[str, int]:
        """Bytes of the target's weights, of its cache when full, and of the drafters' weights and caches."""
        state = self._scheduler.session.programs.state_shapes
        drafter = self._drafter_bytes + byte_count(state.drafters)
        return {"weights": self.model.weight_bytes, "cache": byte_count(state.cache), "drafter": drafter}

    @property
    def vocabulary_size(self) -> int:
        return self.model.target.vocabulary_size

    @property
    def max_context(self) -> int:
        """The most tokens that a prompt and its answer may have."""
        return self._sizer.max_context

    @property
    def cache_tokens(self) -> int:
        """The tokens that the KV cache holds for all slots together."""
        capacity = self._scheduler.session.capacity
        return max(capacity.pool_tokens, capacity.context)

    @property
    def slots(self) -> int:
        """How many answers can run at once."""
        return self._scheduler.session.capacity.slots

    @property
    def running(self) -> int:
        """How many answers have a slot."""
        return sum(answer is not self._scheduler.background for answer in [*self._scheduler.running.values()])

    @property
    def waiting(self) -> int:
        """How many answers wait for one."""
        return len(self._scheduler.waiting)

    # What follows is for jaxspec's own trainer and benchmarks, as `model` is. It is no part of the public API.

    @property
    def speculator(self) -> Speculator:
        return self._scheduler.session.programs.speculator

    @property
    def draft_width(self) -> int:
        """The `k` of the usual round."""
        return self._scheduler.controller.widths[0]

    def compile_first(self) -> None:
        """The part of `warm_up` that a plain request cannot start without."""
        self._scheduler.compile(guided=False, logprobs=False, prompt_logprobs=False, everything=False)

    def step(self) -> None:
        """Runs one chunk of a prompt, or one call's rounds, of the answers that were submitted."""
        with self._lock:
            self._scheduler.step()

    def take_session(self, prompt: int = 0, needed: int = 0, wanted: int = 0, texts: int = 1) -> Session:
        """Ends all answers, and sizes the state as `Sizer.resized` says."""
        if self._is_stepping:
            raise InputError("This engine steps on a thread of its own. Use prepare and submit.")
        with self._lock:
            scheduler, current = self._scheduler, self._scheduler.session.capacity
            capacity = self._sizer.resized(current, prompt, needed, max(wanted, prompt + needed), texts)
            self._turn += 1
            self._use_threads()
            scheduler.cancel_all()
            if capacity.context > current.context and capacity.slots == current.slots == 1:
                scheduler.session = scheduler.session.grown(capacity)
            elif capacity != current:
                scheduler.session = Session(
                    self.speculator, capacity, self.model.placement, stored=scheduler.session.stored
                )
            if capacity.slots != current.slots:
                scheduler.controller.tracker = self._new_tracker(scheduler.session)
            return scheduler.session

    def record(self, recorder: Recorder) -> None:
        """From now on passes give `recorder` their states."""
        with self._lock:
            capacity, scheduler = self.take_session().capacity, self._scheduler
            recording = Speculator(self.speculator.target, self.speculator.drafters, recorder.boundaries)
            scheduler.session = Session(recording, capacity, self.model.placement)
            scheduler.recorder = recorder

    def _new_tracker(self, session: Session) -> CostTracker:
        options = self.model.options
        settings = [
            self.model.target.ops.name,
            self.model.kernels,
            self._threads,
            options.kv_type,
            options.expert_memory,
        ]
        return CostTracker(session.programs, [*settings, self.model.placement.count])

    def _use_threads(self) -> None:
        if cpu_kernels.is_built():
            cpu_kernels.set_threads(self._threads)

    def _results(self, answers: Sequence[Answer]) -> list[Result]:
        with self._lock:
            return [chunk.result for chunk in self.run(answers) if chunk.result]

    def _chunks(self, queues: Sequence[collections.deque[Chunk | Exception]], turn: int) -> Iterator[Chunk]:
        for queue in queues:
            is_finished = False
            while not is_finished:
                with self._lock:
                    if turn != self._turn:
                        raise InputError(
                            "A later call took this engine's cache. Finish one stream before starting the next."
                        )
                    while not queue:
                        self._scheduler.step()
                    chunk = queue.popleft()
                if isinstance(chunk, Exception):
                    raise chunk
                is_finished = chunk.result is not None
                yield chunk
