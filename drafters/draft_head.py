"""What all heads have in common: a KV cache that is filled from the target's hidden states, and an output layer."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.drafters.interface import Drafter, Pass, Texts
from jaxspec.drafters.trimming import Trimming
from jaxspec.models.cache import NO_CACHE, WIDEST_PASS, Cache
from jaxspec.models.layers.base import ZEROS, Buffer, Layer, Rngs, Stream, initial
from jaxspec.models.layers.linear import Embedding, Linear
from jaxspec.models.modules import weight_bytes
from jaxspec.models.target import Target
from jaxspec.ops.interface import CacheFormat, Packed, Rows

_BACKLOG = WIDEST_PASS  # Positions whose taps wait while the head rests.
_CATCH_UP_ROWS = 96

Taps = Float[Array, "rows features"]  # The tapped states, side by side.


class HeadState(NamedTuple):
    cache: Cache
    taps: Float[Array, "slots backlog features"]  # Position p's, at row p % backlog.
    position: Int[Array, " slots"]  # The cache is right for the positions below this.

    def taps_at(self, rows: Rows) -> Taps:
        return self.taps[rows.slot[:, None], rows.positions % _BACKLOG].reshape(rows.size, -1)


class DraftHead(Drafter, Layer):
    """A drafter that follows the target's hidden states. A kind of head defines `cache_taps` and `propose`."""

    kind: str  # For the user.
    layers: Any  # Its blocks, all of attention.
    trimming = Trimming()

    def __init__(
        self,
        taps: tuple[int, ...],
        target_width: int,
        width: int,
        vocabulary: int,
        *,
        has_embedding: bool,
        has_lm_head: bool,
        draft_vocabulary: int | None = None,
        rngs: Rngs,
    ) -> None:
        self.boundaries, self.target_width, self.width, self.vocabulary_size = taps, target_width, width, vocabulary
        outputs = draft_vocabulary or vocabulary
        self.embed_tokens = Embedding(vocabulary, width, rngs=rngs) if has_embedding else None
        self.lm_head = Linear(width, outputs, rngs=rngs) if has_lm_head or draft_vocabulary else None
        # Row i of the output layer is the target's token i + d2t[i].
        self.d2t = Buffer(initial(rngs, ZEROS, outputs, dtype=jnp.int32)) if draft_vocabulary else None

    @property
    def taps(self) -> tuple[int, ...]:
        return self.boundaries

    def cache_taps(self, target: Target, texts: Texts, taps: Taps, rows: Rows, cache: Cache) -> Cache:
        """Writes these positions to the cache."""
        raise NotImplementedError

    def new_state(self, slots: int, context: int, format: CacheFormat) -> HeadState:
        # So small a cache is not worth quantising, nor a ring for its window.
        format = CacheFormat(pool_pages=format.pool_pages) if format.quantized else format
        cache = Cache.empty(self.ops, len(self.layers), self.layers[0].mixer.heads, slots, context, format)
        waiting = jnp.zeros((slots, _BACKLOG, len(self.taps) * self.target_width))
        return HeadState(cache, waiting, jnp.zeros(slots, jnp.int32))

    def observe(self, target: Target, state: HeadState, texts: Texts, seen: Pass) -> HeadState:
        rows, end = seen.rows, seen.rows.start + seen.rows.count
        live = rows.count > 0
        position = state.position.at[rows.slot].min(jnp.where(live, rows.start, state.position[rows.slot]))
        is_full = live & (end - position[rows.slot] > _BACKLOG)
        state = state._replace(position=position)
        state = self.catch_up(target, state, texts, rows.slot, jnp.where(is_full, rows.start, 0))
        taps = jnp.concatenate(seen.taps, axis=1).reshape(*rows.live.shape, -1)
        # Every live row waits. Asking makes XLA write after the loop above has read, and not copy the old taps for it.
        waits = rows.live & (rows.positions >= state.position[rows.slot, None])
        places = rows.slot[:, None], rows.positions % _BACKLOG
        state = state._replace(taps=self.ops.set_live(state.taps, places, taps, waits))
        return self.catch_up(target, state, texts, rows.slot, jnp.where(live, end - 1, 0)) if seen.is_prompt else state

    def catch_up(
        self, target: Target, state: HeadState, texts: Texts, slots: Array, stop: Array, width: int = _CATCH_UP_ROWS
    ) -> HeadState:
        """Writes the waiting positions below `stop` to the cache."""

        def advance(progress: tuple[Cache, Array]) -> tuple[Cache, Array]:
            cache, position = progress
            rows = Rows.of(slots, position[slots], jnp.clip(stop - position[slots], 0, width), width)
            return self.cache_taps(target, texts, state.taps_at(rows), rows, cache), position.at[slots].add(rows.count)

        start = state.cache, state.position
        cache, position = jax.lax.while_loop(lambda progress: (progress[1][slots] < stop).any(), advance, start)
        return HeadState(cache, state.taps, position)

    def embed(self, target: Target, tokens: Int[Array, "spans width"], rows: Rows) -> Stream:
        return (target.embedding if self.embed_tokens is None else self.embed_tokens)(tokens.reshape(-1), rows)

    def tapped_states(self, target: Target, tokens: Int[Array, "*batch time"], rows: Rows) -> Taps:
        """What the head reads of the target, over whole sequences."""
        return jnp.concatenate(target.forward(tokens.reshape(-1), rows, NO_CACHE, self.taps)[1], axis=1)

    def trim_vocabulary(self, target: Target) -> None:
        """Lets the head score only the common part of a whole vocabulary, while the text shows that this pays."""
        if self.d2t is None:
            whole_bytes = target.output_bytes if self.lm_head is None else weight_bytes(self.lm_head)
            self.trimming = Trimming.that_pays(self.vocabulary_size, whole_bytes, target.bytes_a_pass)

    def logits(self, target: Target, x: Stream, rows: Rows, texts: Texts | None) -> Float[Array, "rows vocabulary"]:
        """Under the target's ids, which the sampler's noise goes by."""
        whole = target.output() if self.lm_head is None else self.lm_head.segments()[0]
        score = functools.partial(self.scores, x, rows)
        return (
            score(whole)
            if texts is None
            else self.trimming.logits(score, whole, texts.tokens, texts.length, rows.count > 0)
        )

    def scores(self, x: Array, rows: Rows, matrix: Packed) -> Float[Array, "rows vocabulary"]:
        """x times a matrix over the draft vocabulary. The target's other tokens get minus infinity."""
        values = self.ops.linear(x, rows, (matrix,), label="draft logits")
        places = slice(matrix.outputs) if self.d2t is None else self.d2t[...] + jnp.arange(matrix.outputs)
        return jnp.full((len(x), self.vocabulary_size), -jnp.inf).at[:, places].set(values)
