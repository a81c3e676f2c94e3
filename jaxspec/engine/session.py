"""One slot of device state, and the host's record of which tokens its cache holds."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.drafters.interface import Texts
from jaxspec.engine.messages import Report
from jaxspec.engine.programs import Programs
from jaxspec.engine.step import Speculator, State
from jaxspec.models.cache import WIDEST_PASS, Cache, Snapshot
from jaxspec.models.ops.interface import CacheFormat, sampler_row

GREEDY = sampler_row(temperature=0, top_p=1, min_p=0, repeat_penalty=1, top_k=0, seed=0)


_copy = jax.jit(lambda snapshot: jax.tree.map(jnp.copy, snapshot))


def _reaches(snapshot: Snapshot, position: int) -> bool:
    """Whether a pass may start there. The device is asked, since it may have run a round that was never collected."""
    floors = jax.device_get([part.floor for part in snapshot if part is not None])
    return all(floor[0] <= position for floor in floors)


class Session:
    def __init__(
        self, speculator: Speculator, context: int, stop_count: int, format: CacheFormat, device: jax.Device
    ) -> None:
        self.context = context
        self.programs = Programs(speculator, context, stop_count, format, device)
        # Where dead rows are computed too, a CPU is better off with little padding.
        self.chunk = min(context, 64 if speculator.target.ops.tile and device.platform == "cpu" else WIDEST_PASS)
        self.runs_ahead = device.platform != "cpu"
        # What a head keeps for a position depends on the next token too, so the last shared one is read again.
        self._read_again = int(bool(speculator.taps))
        self._device, self._stop_count = device, stop_count
        self._state: State | None = None
        self._tokens: list[int] = []
        self._cached = 0  # How many of `_tokens` the target has read.
        # Rings and recurrent states can go back only a little, so they are also kept as the last prompt left them.
        self._saved: Snapshot | None = None
        self._saved_length = 0  # How many of `_tokens` that copy agrees with.

    def allocate(self) -> State:
        if self._state is None:
            self._state, self._cached = self.programs.new_state(), 0
            self._save()  # So that no request waits for the copy to compile.
        return self._state

    def forget(self) -> None:
        self._cached = 0

    def change_cache(self, change: Callable[[Cache], Cache]) -> None:
        state = self.allocate()
        self._state, self._cached = state._replace(cache=change(state.cache)), 0

    def call(self, name: str, size: int, argument: np.ndarray) -> Any:
        """Runs a program on the state, and returns its result, which may still be on its way."""
        program = self.programs.get(name, size)
        # The call consumes the state. If an interrupt loses its result, the next request starts afresh.
        state, self._state = self._state, None
        assert state is not None
        result, self._state = program(self.programs.weights, state, argument)
        return result

    def begin(
        self, tokens: Sequence[int], end: int, sampler: np.ndarray = GREEDY, stop_ids: Collection[int] = ()
    ) -> int:
        """Makes `tokens` the slot's text, to be continued up to length `end`. Returns how many are cached."""
        state = self.allocate()
        # The last token is read again, for its logits.
        limit = min(self._cached + self._read_again, len(self._tokens), len(tokens) - 1)
        differences = np.flatnonzero(np.array(self._tokens[:limit]) != np.array(tokens[:limit]))
        self._cached = max(0, (int(differences[0]) if len(differences) else limit) - self._read_again)
        state = self._rewind(state)
        self._tokens = list(tokens)
        padded = np.zeros((1, self.context), np.int32)
        padded[0, : len(tokens)] = tokens
        stops = np.array([[*stop_ids, *[-1] * (self._stop_count - len(stop_ids))]], np.int32)
        texts = Texts(padded, np.array([len(tokens)], np.int32), np.array([end], np.int32), stops, sampler[None])  # type: ignore[arg-type]
        self._state = state._replace(texts=jax.device_put(texts, self._device, may_alias=False))
        return self._cached

    def read_prompt(self, stop: int) -> int:
        """Reads the text up to `stop`, in chunks. At the text's end that gives its next token."""
        for start in range(self._cached, stop, self.chunk) or [stop]:
            count = min(self.chunk, stop - start)
            token = self.call("prefill", self.chunk, np.array([[0, start, count]], np.int32))
            self._cached = start + count
        token = int(np.asarray(token)[0])
        if stop == len(self._tokens):
            self._tokens.append(token)
        self._save()
        return token

    def collect(self, k: int, result: jax.Array) -> Report:
        """Waits for a round that `call` has started. Rounds are collected in order."""
        report = Report.unpack(np.asarray(result)[0].tolist(), k)
        self._tokens += report.tokens
        self._cached = len(self._tokens) - 1
        return report

    def logits(self, tokens: Sequence[int], width: int) -> np.ndarray:
        self.forget()
        self.begin(tokens, len(tokens))
        spans = [(0, start, min(width, len(tokens) - start)) for start in range(0, len(tokens), width)]
        return np.concatenate(
            [np.asarray(self.call("score", width, np.array([span], np.int32)))[: span[2]] for span in spans]
        )

    def _save(self) -> None:
        snapshot = self.allocate().cache.snapshot()
        if any(snapshot):
            self._saved = None  # Freed first, so that there are never two.
            self._saved, self._saved_length = _copy(snapshot), self._cached

    def _rewind(self, state: State) -> State:
        """Lowers `_cached` to where the live cache, or else the saved one, can continue."""
        self._saved_length = min(self._saved_length, self._cached)
        if self._cached == 0 or _reaches(state.cache.snapshot(), self._cached):
            return state
        saved, self._saved, self._cached = self._saved, None, 0
        if saved is None or not _reaches(saved, self._saved_length):
            return state
        self._state = state = state._replace(cache=state.cache.restore(saved))
        self._cached = self._saved_length
        return state
