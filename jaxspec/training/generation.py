"""Has an engine write many samples at once, and keeps the states that it returns."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from jaxspec.engine.answer import Answer
from jaxspec.engine.engine import Engine
from jaxspec.engine.loading.drafters import Drafts
from jaxspec.engine.loading.model import OpenedModel
from jaxspec.engine.options import DEFAULT_SAMPLER, Request
from jaxspec.engine.recorder import Passage, Recorder
from jaxspec.engine.results import Chunk
from jaxspec.models.modules import byte_count
from jaxspec.ops.interface import CacheFormat
from jaxspec.training.capture import Sample
from jaxspec.training.samples import SampleRequest, Script

_CPU_SLOTS, _ACCELERATOR_SLOTS = 32, 128
_SAMPLER = DEFAULT_SAMPLER | {"min_p": 0.02}  # Whatever the model's files state.


@dataclasses.dataclass
class _OpenSample:
    number: int
    script: Script
    request: SampleRequest
    passage: Passage | None = None
    error: Exception | None = None

    def text(self) -> list[int]:
        """The request's tokens, and what was written up to its first stop."""
        assert self.passage
        written = self.passage.tokens[len(self.request.tokens) :]
        stop = next((at for at, token in enumerate(written) if token in self.request.stop_ids), len(written))
        return self.request.tokens + written[: stop + 1]


class SampleGenerator:
    def __init__(self, model: OpenedModel, drafts: Drafts, taps: tuple[int, ...], context: int, seed: int) -> None:
        """Reads the model's weights, if they fit."""
        options = dataclasses.replace(model.options, context=context, parallel=_slot_count(model, context))
        self._engine, self._seed = Engine(dataclasses.replace(model, options=options), drafts, "auto"), seed
        self.model = self._engine.model
        self._open: dict[Answer, _OpenSample] = {}
        # On padded backends a reused prefix may round differently, and a resumed run would write other samples.
        recorder = Recorder(taps, self._note_passage, reuses_prefixes=model.target.ops.is_width_invariant)
        self._engine.record(recorder)

    def generate(self, scripts: Iterable[tuple[int, Script]], is_late: Callable[[], bool]) -> Iterator[Sample]:
        """Samples as they end. Once it is late, answers end where they are, and no others start."""
        self._engine.warm_up()
        waiting = iter(scripts)
        while not is_late():
            for number, script in itertools.islice(waiting, self._engine.slots - len(self._open)):
                self._submit(_OpenSample(number, script, next(script)))
            if not self._open:
                return
            self._engine.step()
            yield from self._finished(may_go_on=True)
        self._engine.take_session()
        yield from self._finished(may_go_on=False)

    def _submit(self, sample: _OpenSample) -> None:
        request = sample.request
        sampler: dict[str, Any] = _SAMPLER | {"temperature": request.temperature}
        settings = Request(**sampler, max_tokens=request.more or 1, seed=self._seed << 32 | sample.number)
        # A text that is only read needs no state at its last token.
        [answer] = self._engine.prepare(request.tokens if request.more else request.tokens[:-1], settings)

        def on_chunk(chunk: Chunk | Exception) -> None:
            if isinstance(chunk, Exception):
                sample.error = chunk
            elif not set(chunk.token_ids).isdisjoint(request.stop_ids):  # A slot holds only the model's end tokens.
                answer.cancel()

        self._open[self._engine.submit(answer, on_chunk, reads_first=True)] = sample

    def _note_passage(self, answer: Answer, passage: Passage) -> None:
        self._open[answer].passage = passage

    def _finished(self, may_go_on: bool) -> Iterator[Sample]:
        """Takes each script whose request is done to its next request, or to its end."""
        for sample in [self._open.pop(answer) for answer in list(self._open) if answer.is_over]:
            if sample.error:
                raise sample.error
            if sample.passage is None:
                continue
            try:
                request = sample.script.send(text := sample.text())
            except StopIteration as end:
                yield Sample(sample.number, np.array(text, np.int32), end.value, sample.passage.states[: len(text) - 1])
            else:
                if may_go_on:
                    self._submit(_OpenSample(sample.number, sample.script, request))


def _slot_count(model: OpenedModel, context: int) -> int:
    format = CacheFormat(model.options.kv_type, model.options.kv_rotation)
    slot_bytes = byte_count(jax.eval_shape(lambda: model.target.new_cache(1, context, format)))
    most = _CPU_SLOTS if model.device.platform == "cpu" else _ACCELERATOR_SLOTS
    return max(1, min(most, (model.free_bytes - model.unread_bytes) // (2 * slot_bytes)))
