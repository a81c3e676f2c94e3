"""Times single passes of a target."""

import time

import numpy as np

from jaxspec.engine.engine import Engine
from jaxspec.engine.options import require_range

PREFILL_TOKENS = 256
_MOST_ROWS = 64


class PassTimer:
    """Takes over the engine's cache, and fills it to `depth`."""

    def __init__(self, engine: Engine, depth: int = 64) -> None:
        require_range("depth", depth, 0, whole=True)
        self._session, vocabulary_size = engine.take_session(max(depth + _MOST_ROWS, PREFILL_TOKENS + 1))
        self._tokens = np.random.default_rng(0).integers(vocabulary_size, size=self._session.context).tolist()
        self._depth, self._filled = depth, False

    def pass_ms(self, width: int) -> float:
        """One pass of so many rows at the depth, with logits for each."""
        session = self._session
        session.programs.get("score", width)
        if not self._filled:
            session.begin(self._tokens[: self._depth + _MOST_ROWS], session.context)
            session.read_prompt(self._depth)
            self._filled = True
        spans = np.array([[0, self._depth, width]], np.int32)
        start = time.perf_counter()
        session.call("score", width, spans).block_until_ready()
        return 1000 * (time.perf_counter() - start)

    def prefill_ms(self, tokens: int = PREFILL_TOKENS) -> float:
        """A prompt read into an empty cache, with logits for its last row."""
        session = self._session
        session.programs.get("prefill", session.chunk)
        session.forget()
        session.begin(self._tokens[:tokens], session.context)
        self._filled = False
        start = time.perf_counter()
        session.read_prompt(tokens)
        return 1000 * (time.perf_counter() - start)
