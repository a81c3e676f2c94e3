"""Prompt lookup: where the text's ending has occurred before, propose what followed it then."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxspec.drafters.interface import Budget, Draft, Drafter, DrafterState, Texts

LONGEST_MATCH = 24
CANDIDATES = 8


def _match_lengths(tokens: Int[Array, " capacity"], length: Array) -> Int[Array, " capacity"]:
    """For each position, how many tokens before it equal the text's last ones."""
    padded = jnp.pad(tokens, (LONGEST_MATCH, 0), constant_values=-1)
    ending = jax.lax.dynamic_slice_in_dim(padded, length, LONGEST_MATCH)
    matched = jnp.zeros_like(tokens)
    for i in range(LONGEST_MATCH):
        matched = jnp.where(padded[i : i + len(tokens)] == ending[i], matched + 1, 0)
    return jnp.where(jnp.arange(len(tokens)) < length, matched, 0)


def _look_up(tokens: Int[Array, " capacity"], length: Array, k: int) -> Draft:
    """The longest and latest matches vote, and a longer match has more say."""
    matched = _match_lengths(tokens, length)
    _, starts = jax.lax.top_k(matched + jnp.arange(len(tokens)) / len(tokens), min(CANDIDATES, len(tokens)))
    # A continuation that runs into the end of the text repeats itself.
    continuations = tokens[starts[:, None] + jnp.arange(k) % jnp.maximum(length - starts, 1)[:, None]]
    lengths = matched[starts][:, None] + jnp.arange(k)
    say = jnp.where(matched[starts][:, None] > 0, lengths.astype(jnp.float32) ** 1.5, 0)

    same = continuations[:, None] == continuations[None]
    agreed = jnp.min(jnp.where(same, k, jnp.arange(k)), axis=2, keepdims=True)  # Tokens that two candidates share.
    support = jnp.sum(jnp.where(jnp.arange(k) < agreed, say, 0), axis=1)
    voters = jnp.sum(jnp.where(jnp.arange(k) <= agreed, say, 0), axis=1)
    confidence = support / (voters + 4)  # The constant is the say of "something new".
    best = jnp.argmax(confidence[:, 0] * (1 + confidence[:, min(1, k - 1)]))
    return Draft(continuations[best], jnp.where(matched[starts[0]] > 0, k, 0), confidence[best])


class NgramDrafter(Drafter):
    costly = False

    def propose(self, state: DrafterState, texts: Texts, budget: Budget, k: int) -> tuple[Draft, DrafterState]:
        draft = jax.vmap(lambda tokens, length: _look_up(tokens, length, k))(texts.tokens, texts.length)
        return draft._replace(count=jnp.minimum(draft.count, budget.limit)), state
