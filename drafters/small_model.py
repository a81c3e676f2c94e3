"""A smaller model with the target's tokenizer, sampling with the target's own noise."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.drafters.interface import Budget, Draft, Drafter, Pass, Texts
from jaxspec.models.cache import Cache
from jaxspec.models.ops.interface import CacheFormat, Rows
from jaxspec.models.target import Target

_CATCH_UP_ROWS = 48


class State(NamedTuple):
    cache: Cache
    position: Int[Array, " slots"]  # How many tokens the model has read.


class _Progress(NamedTuple):
    state: State
    texts: Texts  # With the drafts so far appended.
    confidence: Float[Array, "slots k"]
    survival: Float[Array, " slots"]  # The chance that all drafts so far are accepted.


class ModelDrafter(Drafter):
    def __init__(self, model: Target, vocabulary_size: int) -> None:
        """`vocabulary_size` is the target's, which may be padded differently."""
        self.model, self.vocabulary_size = model, vocabulary_size

    def new_state(self, slots: int, context: int, format: CacheFormat) -> State:
        return State(
            self.model.new_cache(slots, min(context, self.model.max_context), format), jnp.zeros(slots, jnp.int32)
        )

    def propose(self, state: State, texts: Texts, budget: Budget, k: int) -> tuple[Draft, State]:
        model, slots = self.model, texts.slots
        # Past its own context the drafter proposes nothing, and the target goes on alone.
        limit = jnp.minimum(budget.limit, model.max_context - texts.length + 1)
        width = model.ops.tile or _CATCH_UP_ROWS

        def wanted(progress: _Progress) -> Array:
            drafted = progress.texts.length - texts.length
            return (drafted < limit) & (progress.survival > budget.thresholds[jnp.minimum(drafted, k - 1)])

        def advance(progress: _Progress) -> _Progress:
            """Reads some unread tokens, and drafts one more in the slots that have none left."""
            (cache, position), so_far = progress.state, progress.texts
            count = jnp.where(wanted(progress), jnp.minimum(so_far.length - position, width), 0)
            rows = Rows.of(slots, position, count, width)
            x, _, cache = model(so_far.read(rows).reshape(-1), rows, cache)
            drafts = (count > 0) & (position + count == so_far.length)
            last = Rows.of(slots, so_far.length - 1, drafts, 1)
            logits = model.logits(x[slots * width + jnp.maximum(count - 1, 0)], last)[:, : self.vocabulary_size]
            token, margin = model.ops.sample(logits, last, so_far.tokens, so_far.sampler)
            confidence = 1 - jnp.exp(-margin / 2)
            extended = so_far.write(Rows.of(slots, so_far.length, drafts, 1), token[:, None])
            here = drafts[:, None] & (jnp.arange(k) == (so_far.length - texts.length)[:, None])
            return _Progress(
                State(cache, position + count),
                extended._replace(length=so_far.length + drafts),
                jnp.where(here, confidence[:, None], progress.confidence),
                progress.survival * jnp.where(drafts, budget.chance(confidence), 1),
            )

        known = state.cache.commit(Rows.of(slots, texts.length - 1, jnp.ones_like(slots), 1))
        start = _Progress(state._replace(cache=known), texts, jnp.zeros((len(slots), k)), jnp.ones(len(slots)))
        done = jax.lax.while_loop(lambda progress: wanted(progress).any(), advance, start)
        count = done.texts.length - texts.length
        return Draft(done.texts.read(Rows.of(slots, texts.length, count, k)), count, done.confidence), done.state

    def observe(self, state: State, texts: Texts, seen: Pass) -> State:
        """Forgets what it read that turned out not to be the text."""
        valid = seen.rows.start if seen.is_prompt else seen.rows.start + seen.rows.count
        if (floor := state.cache.floor) is not None:  # A cache that cannot go back so far starts again.
            valid = jnp.where(valid >= floor[seen.rows.slot], valid, 0)
        return state._replace(position=state.position.at[seen.rows.slot].min(valid))
