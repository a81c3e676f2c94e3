"""The engine that `jaxspec.load` returns."""

import copy
import dataclasses
import functools
import os
import platform
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Float

from jaxspec import cpu_kernels
from jaxspec.drafters.interface import CONFIDENCE_BINS
from jaxspec.engine import memory
from jaxspec.engine.controller import Controller
from jaxspec.engine.costs import Costs, known_costs
from jaxspec.engine.decoding import decode
from jaxspec.engine.messages import Plan
from jaxspec.engine.options import (
    DEFAULT_CONTEXT,
    DRAFT_OPTIONS,
    MAX_DRAFT_TOKENS,
    ModelOptions,
    Sampling,
    require_draft_tokens,
    require_range,
)
from jaxspec.engine.programs import Programs
from jaxspec.engine.prompts import Prompt, checked_ids, encode_prompt
from jaxspec.engine.results import Chunk, Result
from jaxspec.engine.session import Session
from jaxspec.engine.sources import DraftOpener, Drafts, ModelSource
from jaxspec.engine.step import Speculator
from jaxspec.models.errors import InputError, notices
from jaxspec.models.modules import byte_count, weight_bytes
from jaxspec.models.ops.interface import CacheFormat, sampler_row
from jaxspec.models.ops.selection import choose_ops
from jaxspec.models.target import Target
from jaxspec.progress import activity, reading
from jaxspec.text.stream import TextStream
from jaxspec.text.tokenizer import Tokenizer

_WIDEST_DRAFT = 16
_LEAST_CONTEXT = 512  # A default context shrinks to fit memory, but no further.
_ANSWER_ROOM = 1024  # What a default context keeps free for an answer of unstated length.
_SCORED_ROWS = 32


@dataclasses.dataclass
class LoadedModel:
    """What engines with different drafters share. The target has only shapes until the first engine reads it."""

    source: ModelSource
    target: Target
    tokenizer: Tokenizer
    options: ModelOptions
    device: jax.Device
    is_read: bool = False

    @functools.cached_property
    def weight_bytes(self) -> int:
        return weight_bytes(self.target)

    @property
    def drafts(self) -> DraftOpener:
        return DraftOpener(self.source, self.target, self.tokenizer, self.options)


class Engine:
    """A target, its drafters and one cache. It serves one request at a time."""

    def __init__(self, model: LoadedModel, draft: Drafts, draft_tokens: int | str) -> None:
        require_draft_tokens(draft_tokens)
        options, limit = model.options, model.target.max_context
        if options.context and options.context > limit:
            raise InputError(
                f"--context is {options.context:,}, and this model's limit is {limit:,}. Use that or less."
            )
        self.tokenizer = model.tokenizer
        self._model, self._draft_tokens = model, draft_tokens
        self._format = CacheFormat(options.kv_type, options.kv_rotation)
        self._threads = options.threads or cpu_kernels.usable_cores()
        self._drafts = model.drafts.open_all(draft) if draft_tokens and options.max_draft_tokens != 0 else []
        for each in self._drafts:
            if each.about:
                notices.info("The head %s %s.", each.name, each.about)
        self._lock, self._request = threading.RLock(), 0

        self._speculator = self._outline(model.target)
        self._weight_bytes = model.weight_bytes + sum(map(weight_bytes, self._speculator.drafters))
        unread = self._weight_bytes - model.is_read * model.weight_bytes
        wanted = options.context or min(DEFAULT_CONTEXT, limit)
        context = self._fitting_context(options.context or min(_LEAST_CONTEXT, wanted), wanted, unread)
        self._use_threads()
        total = (not model.is_read) * model.source.file_bytes + sum(draft.file_bytes for draft in self._drafts)
        with jax.default_device(model.device), reading(model.source.checkpoint.name, total) as on_read:
            if not model.is_read:
                model.target, model.is_read = model.source.build(model.target.ops, on_read), True
            self._speculator = Speculator(model.target, [draft.build(model.target, on_read) for draft in self._drafts])
        self._controller: Controller | None = None
        self._open_session(context)

    def generate(self, prompt: Prompt, **options: Any) -> Result:
        """The whole answer. Takes the arguments of `stream`."""
        with self._lock:
            *_, last = self.stream(prompt, **options)
        assert last.result is not None
        return last.result

    def stream(
        self,
        prompt: Prompt,
        *,
        system: str | None = None,
        raw: bool = False,
        tools: Sequence[dict[str, Any]] | None = None,
        reasoning: str | None = None,
        **sampling: Any,
    ) -> Iterator[Chunk]:
        """The answer to a text, to chat messages or to token ids, a round at a time."""
        checked = Sampling(**sampling)
        values = checked.sampler(self._model.source.checkpoint.sampling_defaults)
        encoded, format = encode_prompt(self.tokenizer, prompt, system, raw, tools, reasoning)
        ids = self._checked(encoded)
        text = TextStream(self.tokenizer, ids, checked.stop or (), format, tools)
        with self._lock:
            self._make_room(len(ids), 1, checked.max_tokens or _ANSWER_ROOM)
            start = time.perf_counter()
            controller = self._prepare()
            compile_ms = 1000 * (time.perf_counter() - start)
            chunks = decode(
                self._session,
                controller,
                ids,
                end=min(self._session.context, len(ids) + (checked.max_tokens or self._session.context)),
                sampler=sampler_row(**values, seed=secrets.randbits(64) if checked.seed is None else int(checked.seed)),
                temperature=values["temperature"],
                stop_ids=() if checked.ignore_eos else self.tokenizer.stop_ids,
                stream=text,
                facts={
                    "compile_ms": compile_ms,
                    "backend": self._model.target.ops.name,
                    "devices": 1,
                    "weight_bytes_per_device": self._weight_bytes,
                },
            )
            return self._while_current(chunks, self._request)

    def logits(self, token_ids: Sequence[int]) -> Float[np.ndarray, "tokens vocabulary"]:
        """The target's logits after each token, through the configured cache."""
        ids = self._checked(token_ids)
        with self._lock:
            self._make_room(len(ids), 0, 0)
            return self._session.logits(ids, _SCORED_ROWS)

    def propose(self, token_ids: Sequence[int], k: int) -> list[int]:
        """The drafter's greedy guess at the next `k` ids; fewer where it has no guess."""
        require_range("draft_tokens", k, 1, MAX_DRAFT_TOKENS, whole=True)
        ids = self._checked(token_ids)
        if not self._drafts:
            return []
        with self._lock:
            self._make_room(len(ids), 1, k + 1)
            self._session.begin(ids, self._session.context)
            self._session.read_prompt(len(ids) - 1)
            plan = Plan(
                k, np.inf, 0, (np.arange(CONFIDENCE_BINS) + 0.5) / CONFIDENCE_BINS, -np.ones(k), -np.arange(1, k + 1)
            )
            draft = jax.device_get(self._session.call("propose", k, np.stack([plan.pack()] * len(self._drafts))))
        return draft.tokens[0, : draft.count[0]].tolist()

    def lower(self, k: int, platform: str = "cuda") -> jax.stages.Lowered:
        """One fused round of `k` drafts for that platform, which this machine need not have."""
        require_range("draft_tokens", k, 0, MAX_DRAFT_TOKENS, whole=True)
        if platform not in ("cpu", "cuda", "rocm", "tpu"):
            raise InputError(f"The platform {platform!r} is unknown. Use one of: cpu, cuda, rocm, tpu.")
        backend = self._model.options.backend
        ops = choose_ops("auto" if backend == "native" else backend, platform)
        outline = self._outline(self._model.source.build(ops))
        return Programs(outline, self._session.context, 1, self._format, None).lower("round", k, platform)

    def with_draft(self, draft: Drafts, draft_tokens: int | str = "auto", **options: Any) -> "Engine":
        """An engine with other drafters and its own cache, on the same target weights."""
        if unknown := sorted(options.keys() - set(DRAFT_OPTIONS)):
            raise InputError(f"with_draft cannot change {unknown[0]}. It takes: {', '.join(DRAFT_OPTIONS)}.")
        model = copy.copy(self._model)
        model.options = dataclasses.replace(model.options, **options)
        return Engine(model, draft, draft_tokens)

    def warm_up(self) -> None:
        """Compiles and measures now whatever the first request would otherwise wait for."""
        with self._lock:
            self._request += 1
            for k in (0, *self._prepare().widths):
                self._session.programs.get("round", k)

    def reset(self) -> None:
        """Forgets the cached prefix."""
        with self._lock:
            self._request += 1
            self._session.forget()

    @property
    def settings(self) -> dict[str, Any]:
        ops, device = self._model.target.ops, self._model.device
        return dataclasses.asdict(self._model.options) | {
            "model": self._model.source.checkpoint.name,
            "draft": "+".join(draft.name for draft in self._drafts) or "none",
            "draft_tokens": self._draft_tokens,
            "backend": ops.name,
            "device": device.platform,
            "kernels": cpu_kernels.instruction_set() if ops.name == "native" else device.device_kind,
            "threads": self._threads,
            "context": self._session.context,
        }

    @property
    def memory(self) -> dict[str, int]:
        """Bytes of the target's weights, of its cache when full, and of the drafters' weights and caches."""
        state, weights = self._session.programs.state_shapes, self._model.weight_bytes
        drafter = self._weight_bytes - weights + byte_count(state.drafters)
        return {"weights": weights, "cache": byte_count(state.cache), "drafter": drafter}

    def _take_session(self, tokens: int) -> tuple[Session, int]:
        """For jaxspec's own benchmarks: the session, with room for so many tokens, and the vocabulary's size."""
        with self._lock:
            self._make_room(tokens, 0, 0)
            return self._session, self._model.target.vocabulary_size

    def _costs(self) -> Costs | None:
        """For `jaxspec check`."""
        with self._lock:
            return self._prepare().costs

    def _outline(self, target: Target) -> Speculator:
        return Speculator(target, [draft.build(target, None) for draft in self._drafts])

    def _checked(self, token_ids: Sequence[int]) -> list[int]:
        return checked_ids(token_ids, self._model.target.vocabulary_size)

    def _use_threads(self) -> None:
        if cpu_kernels.is_built():
            cpu_kernels.set_threads(self._threads)

    def _fitting_context(self, least: int, wanted: int, unread: int = 0) -> int:
        free, name = memory.free_memory(self._model.device), self._model.source.checkpoint.name
        return memory.fitting_context(
            self._speculator, self._format, least=least, wanted=wanted, unread=unread, free=free, name=name
        )

    def _open_session(self, context: int) -> None:
        stop_count = max(1, len(self.tokenizer.stop_ids))
        self._session = Session(self._speculator, context, stop_count, self._format, self._model.device)

    def _make_room(self, prompt: int, needed: int, wanted: int) -> None:
        """Takes the cache for a new request, with room for `needed` more tokens, and if possible for `wanted`."""
        given, limit = self._model.options.context, self._model.target.max_context
        if prompt + needed > (given or limit):
            remedy = f", or raise --context (up to {limit:,})" if prompt + needed <= limit else ""
            raise InputError(
                f"The prompt has {prompt:,} tokens, and the context of {given or limit:,} must hold it and the answer. "
                f"Shorten the prompt{remedy}."
            )
        self._request += 1
        self._use_threads()
        if not given and min(prompt + wanted, limit) > self._session.context:
            try:
                context = self._fitting_context(prompt + needed, min(limit, 1 << (prompt + wanted - 1).bit_length()))
            except InputError:
                if prompt + needed > self._session.context:
                    raise
                return  # No memory for a larger cache, and the present one will do.
            if context > self._session.context:
                self._open_session(context)

    def _prepare(self) -> Controller:
        session, tile = self._session, self._model.target.ops.tile
        fixed = None if self._draft_tokens == "auto" else int(self._draft_tokens)
        # The native kernels skip dead rows, so one wide round serves every length. Elsewhere a round costs whole tiles.
        widths = [0] if not self._drafts else [tile - 1, 2 * tile - 1] if tile else [_WIDEST_DRAFT]
        if fixed and self._drafts:
            widths = [next((width for width in widths if width >= fixed), fixed)]
        waited_for = [("prefill", session.chunk), ("round", widths[0])]
        if not all([session.programs.start(*program).done() for program in waited_for]):
            with activity("Compiling"):
                session.allocate()
                for program in waited_for:
                    session.programs.get(*program)
        if self._controller is None:
            costs = (
                known_costs(session, self._speculator, widths[0], self._identity())
                if self._drafts and not fixed
                else None
            )
            self._controller = Controller(len(self._drafts), widths, costs, fixed, self._model.options.max_draft_tokens)
        session.programs.start("round", widths[-1])
        return self._controller

    def _identity(self) -> list[Any]:
        """What a round's cost depends on."""
        shapes = [leaf.shape for leaf in self._session.programs.weights]
        settings = [self.settings[name] for name in ("backend", "kernels", "threads", "kv_type")]
        settings.append(min(self._session.context, _LEAST_CONTEXT))  # A tiny context cuts the measured rounds short.
        machine = [platform.node(), platform.machine(), os.cpu_count(), jax.__version__]
        return [shapes, [type(drafter).__name__ for drafter in self._speculator.drafters], settings, machine]

    def _while_current(self, chunks: Iterator[Chunk], request: int) -> Iterator[Chunk]:
        while True:
            with self._lock:
                if request != self._request:
                    raise InputError(
                        "A later call took this engine's cache. Finish one stream before starting the next."
                    )
                chunk = next(chunks)
            yield chunk
            if chunk.result:
                return
