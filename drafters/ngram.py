"""Lookup: where the text's ending has occurred before, propose what followed it then.

It searches one corpus for each slot: earlier answers, the request's prediction, and the text itself. It also keeps its
place in the passage that the text has been copying, and so goes on after a difference before any ending matches again.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxspec.drafters.interface import Budget, Draft, Drafter, OwnPrompt, Texts
from jaxspec.models.target import Target
from jaxspec.ops.interface import CacheFormat

LONGEST_MATCH = 24
CANDIDATES = 8
REFERENCE_TOKENS = 16384  # Of earlier answers and the prediction together.
_END = -1  # Follows each of those.
_REACH, _NEAR_MATCH = 80, 4  # After a difference, so many places are compared with so many of the text's last tokens.
# Trust counts the tokens that were copied from a passage. Chat often repeats a phrase and leaves it, so the first
# few count for nothing.
_CHANCE_TRUST, _PREDICTION_TRUST, _MOST_TRUST = 8, 24.0, 48
_TRUST_AFTER_EDIT = 0.4
_FOUND_NEAR, _FOUND_ANYWHERE = 2, 4  # The matches that move the place.

Tokens = Int[Array, " capacity"]


def reference(answers: Sequence[np.ndarray], prediction: Sequence[int]) -> np.ndarray:
    """What lookup takes as its own prompt. The oldest answers come first, and are the first to be left out."""
    parts = [part for answer in answers for part in (answer, [_END])]
    return np.concatenate([*parts, np.array(prediction[:REFERENCE_TOKENS], np.int32)])[-REFERENCE_TOKENS:]


class Corpus(NamedTuple):
    """The host writes these. Each proposal copies the text in."""

    tokens: Int[Array, "slots capacity"]
    number: Int[Array, " slots"]  # Of the prompt.
    prediction: Int[Array, " slots"]  # Where each of these three starts.
    text: Int[Array, " slots"]
    answer: Int[Array, " slots"]


class Place(NamedTuple):
    """The text from `copy` on is expected to repeat the corpus from `source` on."""

    source: Int[Array, "*slots"]
    copy: Int[Array, "*slots"]  # type: ignore[assignment]
    trust: Float[Array, "*slots"]


class LookupState(NamedTuple):
    corpus: Corpus
    number: Int[Array, " slots"]  # Of the prompt that the place is for.
    place: Place


def _where(condition: Array, chosen: Place, other: Place) -> Place:
    return jax.tree.map(functools.partial(jnp.where, condition), chosen, other)


def _follow(tokens: Tokens, length: Array, place: Place, k: int) -> tuple[Place, Array, Float[Array, " k"]]:
    """The place after the text's new tokens, where the copy likely goes on, and the trust in each token there."""
    steps, back = jnp.arange(_REACH), jnp.arange(_NEAR_MATCH)

    def read(positions: Array) -> Array:
        return tokens.at[positions].get(mode="clip")

    differs = (read(place.source + steps) != read(place.copy + steps)) | (place.copy + steps >= length)
    run = jnp.min(jnp.where(differs, steps, _REACH))
    place = Place(place.source + run, place.copy + run, jnp.minimum(place.trust + run, _MOST_TRUST))

    # Since the difference the text has `added` tokens, in place of some that are skipped: most likely as many.
    added, differs = length - place.copy, read(place.source + steps[:, None] - 1 - back) != read(length - 1 - back)
    matched = jnp.minimum(jnp.min(jnp.where(differs, back, _NEAR_MATCH), axis=1), jnp.minimum(steps, added))
    scores = matched - jnp.log2(1.0 + jnp.abs(steps - added)) / 2
    skipped = jnp.argmax(jnp.where(place.source + steps < length, scores, -jnp.inf))
    lengths, edits = matched[skipped] + jnp.arange(k), jnp.maximum(added, skipped) - matched[skipped]
    # Each token that matches again restores much of the trust.
    trust = lengths + place.trust * _TRUST_AFTER_EDIT ** (edits / (1 + lengths) ** 3)
    found = Place(place.source + skipped, length, trust[0])
    return _where(lengths[0] >= _FOUND_NEAR, found, place), found.source, trust


def _vote(tokens: Tokens, length: Array, starts: Int[Array, " n"], weights: Float[Array, "n k"]) -> Draft:
    """The candidates vote on what follows."""
    k = weights.shape[1]
    # A continuation that runs into the end of the text repeats itself.
    continuations = tokens[starts[:, None] + jnp.arange(k) % jnp.maximum(length - starts, 1)[:, None]]
    counts = jnp.min(jnp.where((continuations == _END) | (weights == 0), jnp.arange(k), k), axis=1)
    weights = jnp.where(jnp.arange(k) < counts[:, None], weights, 0)

    same = continuations[:, None] == continuations[None]
    agreed = jnp.min(jnp.where(same, k, jnp.arange(k)), axis=2, keepdims=True)  # Tokens that two candidates share.
    support = jnp.sum(jnp.where(jnp.arange(k) < agreed, weights, 0), axis=1)
    voters = jnp.sum(jnp.where(jnp.arange(k) <= agreed, weights, 0), axis=1)
    confidence = support / (voters + 3)  # The constant is the weight of "something new".
    best = jnp.argmax(jnp.where(counts > 0, confidence[:, 0] * (1 + confidence[:, min(1, k - 1)]), 0))
    return Draft(jnp.maximum(continuations[best], 0), counts[best], confidence[best])


def _look_up(
    tokens: Tokens, length: Array, place: Place, starts: Int[Array, " n"], matched: Int[Array, " n"], k: int
) -> tuple[Draft, Place]:
    """A longer match weighs more. The place is one more candidate, unless it is among the matches."""
    place, start, trust = _follow(tokens, length, place, k)
    is_better = (matched[0] >= _FOUND_ANYWHERE) & (matched[0] > trust[0])
    place = _where(is_better, Place(starts[0], length, matched[0].astype(jnp.float32)), place)
    weights = jnp.where(matched[:, None] > 0, matched[:, None] + jnp.arange(k), 0)
    is_same = (starts == start)[:, None]
    own = jnp.maximum(trust - _CHANCE_TRUST, jnp.where(is_same, weights, 0).max(axis=0))
    return _vote(tokens, length, jnp.append(start, starts), jnp.vstack([own, jnp.where(is_same, 0, weights)])), place


class NgramDrafter(Drafter):
    costly = False
    has_own_text = True

    def new_state(self, slots: int, context: int, format: CacheFormat) -> LookupState:
        zeros = jnp.zeros(slots, jnp.int32)
        corpus = Corpus(jnp.zeros((slots, REFERENCE_TOKENS + 1 + context), jnp.int32), zeros, zeros, zeros, zeros)
        return LookupState(corpus, zeros, Place(zeros, zeros, jnp.zeros(slots)))

    def with_prompts(
        self, state: LookupState, prompts: Mapping[int, OwnPrompt], put: Callable[[Any], Any]
    ) -> LookupState:
        """Their ids are what `reference` gives."""
        corpus = Corpus(*(np.zeros(part.addressable_data(0).shape, np.int32) for part in state.corpus))  # type: ignore[arg-type]
        for slot, prompt in prompts.items():
            ids = np.concatenate([() if prompt.ids is None else prompt.ids, [_END]])
            corpus.tokens[slot, : len(ids)], corpus.number[slot] = ids, prompt.number
            corpus.prediction[slot] = np.flatnonzero(ids[:-1] == _END).max(initial=-1) + 1
            corpus.text[slot], corpus.answer[slot] = len(ids), len(ids) + prompt.length
        return state._replace(corpus=put(corpus))

    def propose(
        self, target: Target, state: LookupState, texts: Texts, budget: Budget, k: int
    ) -> tuple[Draft, LookupState]:
        corpus, tokens = state.corpus, state.corpus.tokens
        for slot in range(len(tokens)):  # Under vmap this would be a scatter, which is far slower than a copy.
            tokens = jax.lax.dynamic_update_slice(tokens, texts.tokens[slot, None], (slot, corpus.text[slot]))
        length = corpus.text + texts.length
        trust = jnp.where(corpus.prediction + 1 < corpus.text, _PREDICTION_TRUST, 0)
        place = _where(state.number == corpus.number, state.place, Place(corpus.prediction, corpus.answer, trust))
        matches = target.ops.matches(tokens, length, CANDIDATES, LONGEST_MATCH)
        draft, place = jax.vmap(functools.partial(_look_up, k=k))(tokens, length, place, *matches)
        draft = draft._replace(count=jnp.minimum(draft.count, budget.limit))
        return draft, LookupState(corpus._replace(tokens=tokens), corpus.number, place)
