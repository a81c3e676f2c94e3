"""Tables between a target's tokens and a drafter's pieces, which is what its own tokens are called here.

Both directions work alike. An entry is spelt as parts in the other vocabulary, and its first part may join the end of
the text there: the piece `\\n···` is the tokens `\\n` and `···`, and after `:` it leaves `:\\n` and `···`.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxspec.models.layers.base import Buffer

MAX_PARTS = 8  # Only the start of an entry that has more is translated.
JOIN_BUCKETS = 16381  # A prime.
_SHORTLIST = 1024


class TranslationTables(NamedTuple):
    """-1 stands for none. A join is two entries of one vocabulary, and the entry that they make together."""

    pieces: Int[np.ndarray, "tokens max_parts"]  # How the drafter spells each token.
    tokens: Int[np.ndarray, "pieces max_parts"]  # How the target spells each piece.
    piece_joins: Int[np.ndarray, "buckets _ 3"]
    token_joins: Int[np.ndarray, "buckets _ 3"]
    open_ends: Int[np.ndarray, " pieces"]  # For a line break that longer pieces start with, its token.


def bucket_of(first: Any, second: Any) -> Any:
    """Where a table of joins has this pair."""
    return (first * 131 + second) % JOIN_BUCKETS


class Translation(nnx.Module):
    """The tables on the device."""

    def __init__(
        self, pieces: Buffer, tokens: Buffer, piece_joins: Buffer, token_joins: Buffer, open_ends: Buffer
    ) -> None:
        self.pieces, self.tokens, self.open_ends = pieces, tokens, open_ends
        self.piece_joins, self.token_joins = piece_joins, token_joins

    def as_pieces(self, tokens: Int[Array, " slots"], last_piece: Int[Array, " slots"]) -> "Parts":
        return _after(last_piece, self.pieces[...].at[tokens].get(mode="clip"), self.piece_joins[...])

    def as_tokens(self, pieces: Int[Array, " slots"], last_token: Int[Array, " slots"]) -> "Parts":
        return _after(last_token, self.tokens[...].at[pieces].get(mode="clip"), self.token_joins[...])

    def piece_logits(self, logits: Float[Array, "slots tokens"], is_wanted: Array) -> Float[Array, "slots pieces"]:
        """Each piece gets the logit of its first token."""
        first, unwanted = self.tokens[...], jnp.zeros((len(logits), len(self.tokens[...])))
        return jax.lax.cond(is_wanted, lambda: logits.at[:, first[:, 0]].get(mode="clip"), lambda: unwanted)

    def shortlist(self, logits: Float[Array, "slots pieces"]) -> "Shortlist":
        """The best of each set of pieces whose ids are equal modulo `_SHORTLIST`. Likely ones seldom share a set."""
        size = min(_SHORTLIST, logits.shape[1])
        sets = jnp.pad(logits, ((0, 0), (0, -logits.shape[1] % size)), constant_values=-jnp.inf)
        sets = sets.reshape(len(logits), -1, size)
        best = sets.max(axis=1)
        # Two plain reductions are vectorised, and an argmax is not.
        places = jnp.where(sets == best[:, None], jnp.arange(sets.shape[1])[:, None], sets.shape[1] - 1).min(axis=1)
        pieces = places * size + jnp.arange(size)
        return Shortlist(pieces, best, self.tokens[...].at[pieces, 0].get(mode="clip"))


class Shortlist(NamedTuple):
    """The pieces that take part in a draw. Moving all of a vocabulary's logits would add a tenth to a step."""

    pieces: Int[Array, "slots n"]
    logits: Float[Array, "slots n"]
    tokens: Int[Array, "slots n"]  # The first of each piece.

    def token_logits(self, size: int) -> Float[Array, "slots size"]:
        """Each token gets the logit of the best piece that starts with it, so that the target's noise applies."""
        places = jnp.arange(len(self.tokens))[:, None], jnp.maximum(self.tokens, 0)
        logits = jnp.where(self.tokens < 0, -jnp.inf, self.logits)
        return jnp.full((len(self.tokens), size), -jnp.inf).at[places].max(logits)

    def best_for(self, tokens: Int[Array, " slots"]) -> tuple[Int[Array, " slots"], Float[Array, " slots"]]:
        """The piece that gave each of these tokens its logit, and its probability."""
        logits = jnp.where(self.tokens == tokens[:, None], self.logits, -jnp.inf)
        pieces = self.pieces[jnp.arange(len(tokens)), jnp.argmax(logits, axis=1)]
        return pieces, 1 / jnp.exp(self.logits - logits.max(axis=1, keepdims=True)).sum(axis=1)


class Parts(NamedTuple):
    ids: Int[Array, "slots max_parts"]  # Padded with -1.
    replaces_last: Array  # Whether the first of them includes the text's last entry, and takes its place.


def _after(last: Int[Array, " slots"], parts: Int[Array, "slots max_parts"], joins: Array) -> Parts:
    first, second, whole = jnp.moveaxis(joins[bucket_of(last, parts[:, 0])], 2, 0)
    joined = jnp.max(jnp.where((first == last[:, None]) & (second == parts[:, :1]), whole, -1), axis=1, keepdims=True)
    return Parts(jnp.where((jnp.arange(MAX_PARTS) == 0) & (joined >= 0), joined, parts), joined[:, 0] >= 0)
