"""What EAGLE3 and MTP have in common: a layer or two that continue from the target's hidden states.

A head's position i pairs the target's state there with token i + 1, and predicts token i + 2. Further drafts pair the
head's own output with its own guess. Those positions are always written again from real states, accepted or not.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.drafters.chain import Chain
from jaxspec.drafters.interface import Budget, Draft, Drafter, Pass, Texts
from jaxspec.drafters.output_layer import OutputLayer
from jaxspec.models.cache import WIDEST_PASS, Cache
from jaxspec.models.errors import InputError
from jaxspec.models.layers.linear import Embedding
from jaxspec.models.ops.interface import CacheFormat, Heads, Ops, Rows
from jaxspec.models.target import Stream, Target

_BACKLOG = WIDEST_PASS  # Positions whose taps wait while the head rests.
_STEP_ROWS = 8  # So many waiting positions go along with the first draft, and the weights are read once.
_CATCH_UP_ROWS = 96


def require_fit(head: str, measure: str, expected: int, actual: int) -> None:
    if expected != actual:
        raise InputError(
            f"{head} was made for a model of {measure} {expected:,}, and this one's is {actual:,}. "
            "Use a head for this model; `jaxspec check --model M` lists the known ones."
        )


class State(NamedTuple):
    cache: Cache
    taps: Float[Array, "slots backlog features"]  # Position p's, at row p % backlog.
    position: Int[Array, " slots"]  # The cache is right for the positions below this.


class Head(Drafter):
    """A kind of head sets these attributes, and defines `fuse`, `__call__` and `remember`."""

    ops: Ops
    heads: Heads
    width: int
    layers: int
    tapped_features: int
    embedding: Embedding | None  # None borrows the target's.
    output: OutputLayer

    def fuse(self, target: Target, taps: Float[Array, "rows features"], rows: Rows) -> Stream:
        """The head's state, from the target's."""
        raise NotImplementedError

    def __call__(self, embedded: Stream, states: Stream, rows: Rows, cache: Cache) -> tuple[Stream, Stream, Cache]:
        """The input of the output layer, the state for the next draft, and the cache."""
        raise NotImplementedError

    def remember(self, embedded: Stream, states: Stream, rows: Rows, cache: Cache) -> Cache:
        """The same cache, with no work that its keys and values do not need."""
        raise NotImplementedError

    def new_state(self, slots: int, context: int, format: CacheFormat) -> State:
        # So small a cache is not worth quantising, nor a ring for its window.
        format = CacheFormat(pool_pages=format.pool_pages) if format.quantized else format
        cache = Cache.empty(self.ops, self.layers, self.heads, slots, context, format)
        return State(cache, jnp.zeros((slots, _BACKLOG, self.tapped_features)), jnp.zeros(slots, jnp.int32))

    def propose(self, target: Target, state: State, texts: Texts, budget: Budget, k: int) -> tuple[Draft, State]:
        slots, known = texts.slots, texts.length - 1
        budget = budget._replace(limit=jnp.where(known > 0, budget.limit, 0))
        chain = Chain.after(texts, k)
        asked = chain.wants_more(budget)
        state = self._catch_up(target, state, texts, slots, jnp.where(asked, known - _STEP_ROWS, 0))
        start = jnp.maximum(jnp.minimum(state.position, known - 1), 0)
        waiting = Rows.of(slots, start, jnp.where(asked, known - start, 0), _STEP_ROWS)

        def advance(progress: tuple[Chain, Stream, Array, Cache]) -> tuple[Chain, Stream, Array, Cache]:
            chain, states, position, cache = progress
            live, end = chain.wants_more(budget), chain.texts.length - 1
            rows = Rows.of(slots, position, jnp.where(live, end - position, 0), _STEP_ROWS)
            normed, carried, cache = self(self._embed_next(target, chain.texts, rows), states, rows, cache)
            last = chain.last_rows(live)
            logits = self.output(target, normed[rows.last], last, texts)
            return chain.extend(self.ops, logits, last, budget), carried[rows.last].repeat(_STEP_ROWS, 0), end, cache

        first = chain, self._fused(target, state, waiting), start, state.cache
        chain, _, _, cache = jax.lax.while_loop(lambda progress: progress[0].wants_more(budget).any(), advance, first)
        return chain.draft(), State(cache, state.taps, jnp.where(asked, known, state.position))

    def observe(self, target: Target, state: State, texts: Texts, seen: Pass) -> State:
        rows, end = seen.rows, seen.rows.start + seen.rows.count
        live = rows.count > 0
        position = state.position.at[rows.slot].min(jnp.where(live, rows.start, state.position[rows.slot]))
        is_full = live & (end - position[rows.slot] > _BACKLOG)
        state = self._catch_up(target, state._replace(position=position), texts, rows.slot, rows.start * is_full)
        taps = jnp.concatenate(seen.taps, axis=1).reshape(*rows.live.shape, -1)
        places = jnp.where(rows.live, rows.positions % _BACKLOG, _BACKLOG)
        state = state._replace(taps=state.taps.at[rows.slot[:, None], places].set(taps, mode="drop"))
        return self._catch_up(target, state, texts, rows.slot, (end - 1) * live) if seen.is_prompt else state

    def _catch_up(self, target: Target, state: State, texts: Texts, slots: Array, stop: Array) -> State:
        """Writes the waiting positions below `stop` to the cache."""

        def advance(progress: tuple[Cache, Array]) -> tuple[Cache, Array]:
            cache, position = progress
            rows = Rows.of(slots, position[slots], jnp.clip(stop - position[slots], 0, _CATCH_UP_ROWS), _CATCH_UP_ROWS)
            cache = self.remember(self._embed_next(target, texts, rows), self._fused(target, state, rows), rows, cache)
            return cache, position.at[slots].add(rows.count)

        start = state.cache, state.position
        cache, position = jax.lax.while_loop(lambda progress: (progress[1][slots] < stop).any(), advance, start)
        return State(cache, state.taps, position)

    def _fused(self, target: Target, state: State, rows: Rows) -> Stream:
        return self.fuse(target, state.taps[rows.slot[:, None], rows.positions % _BACKLOG].reshape(rows.size, -1), rows)

    def _embed_next(self, target: Target, texts: Texts, rows: Rows) -> Stream:
        tokens = texts.read(Rows.of(rows.slot, rows.start + 1, rows.count, rows.width)).reshape(-1)
        return (target.embedding if self.embedding is None else self.embedding)(tokens, rows)
