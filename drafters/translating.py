"""A smaller model with any tokenizer. It keeps a text of its own, in its own pieces and its own chat template.

That text is a prompt from the host, followed by the target's later tokens, each spelt as pieces. It is a window: once
it is full, its middle is dropped. So a step costs the same however long the target's text is.

Where it differed from the target about the last token, it tends to differ about the next ones too. So a share of that
difference in logits, the *hint*, is added to its own.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxspec.drafters.chain import Chain
from jaxspec.drafters.interface import Budget, Draft, OwnPrompt, Pass, Texts
from jaxspec.drafters.small_model import ModelDrafter
from jaxspec.drafters.translation import MAX_PARTS, Translation
from jaxspec.drafters.trimming import Trimming
from jaxspec.models.cache import Cache
from jaxspec.models.target import Target
from jaxspec.ops.interface import CacheFormat, Rows
from jaxspec.ops.scatter import set_integers

_CAPACITY = 1536  # Pieces. A prompt takes up to half.
# The share for the first draft, and what is left of it at each further one. Both were fitted for SmolLM2-135M on the
# answers of SmolLM3, SmolLM2-1.7B and Granite.
_HINT_SHARE, _HINT_DECAY = 0.28, 0.62


class PaddedPrompts(NamedTuple):
    """Each slot's prompt as the drafter is to see it. The host writes these."""

    pieces: Int[Array, "slots half_capacity"]
    length: Int[Array, " slots"]
    covered: Int[Array, " slots"]  # How many of the target's tokens it stands for.
    number: Int[Array, " slots"]
    epoch: Int[Array, " slots"]


class OwnText(NamedTuple):
    """The drafter's state. What a new prompt has in common with the slot's last text is not read again."""

    prompts: PaddedPrompts
    number: Int[Array, " slots"]  # Of the prompt that the text starts from.
    epoch: Int[Array, " slots"]
    pieces: Int[Array, "slots capacity"]  # The text, and after it the pieces of drafts.
    length: Int[Array, " slots"]
    translated: Int[Array, " slots"]  # How many of the target's tokens the text covers.
    cache: Cache
    cached: Int[Array, " slots"]  # The cache is right for so many of `pieces`.
    target_logits: Float[Array, "slots tokens"]  # As in the last `Pass`,
    has_logits: Bool[Array, " slots"]  # if they were kept.

    @property
    def last_piece(self) -> Int[Array, " slots"]:
        return self.pieces[jnp.arange(len(self.pieces)), jnp.maximum(self.length - 1, 0)]

    def written(self, positions: Int[Array, "slots n"], values: Int[Array, "slots n"]) -> "OwnText":
        """With these pieces set. -1 sets none."""
        slots, capacity = jnp.arange(len(self.pieces))[:, None], self.pieces.shape[1]
        positions = jnp.where(values >= 0, positions, capacity)
        changes = jnp.where(self.pieces.at[slots, positions].get(mode="clip") != values, positions, capacity)
        pieces = set_integers(self.pieces, (slots, positions), values, values >= 0)
        return self._replace(pieces=pieces, cached=jnp.minimum(self.cached, changes.min(axis=1)))


class _Progress(NamedTuple):
    chain: Chain
    text: OwnText
    end: Int[Array, " slots"]  # Of the text with its drafts.
    owed: Int[Array, " slots"]  # A token of the target's text that the next piece must start with, or -1.
    hint: Float[Array, "slots pieces"]  # The target's logits; from the first guess on, less the drafter's own.


def _kept_head(capacity: int) -> int:
    """How many pieces at the start of a text always stay. Models put much of their attention there."""
    return max(1, capacity // 16)


def _dropped(length: int, window: int) -> int:
    """How much of a long prompt goes. It grows in large steps, so that a chat's next turn mostly starts alike."""
    step = max(1, window // 3)
    return -(-max(0, length - window) // step) * step


class TranslatingDrafter(ModelDrafter):
    has_own_text = True

    def __init__(self, model: Target, translation: Translation, trimming: Trimming) -> None:
        super().__init__(model, trimming)
        self.translation, self.capacity = translation, min(_CAPACITY, model.max_context)

    @property
    def window(self) -> int:
        return self.capacity // 2

    def new_state(self, slots: int, context: int, format: CacheFormat) -> OwnText:  # type: ignore[override]
        zeros = jnp.zeros(slots, jnp.int32)
        prompts = PaddedPrompts(jnp.zeros((slots, self.window), jnp.int32), zeros, zeros, zeros, zeros)
        cache = self.model.new_cache(slots, self.capacity, CacheFormat("f32" if format.type == "f32" else "f16"))
        pieces = jnp.zeros((slots, self.capacity), jnp.int32)
        logits = jnp.zeros((slots, self.translation.pieces.shape[0]))
        return OwnText(prompts, zeros, zeros, pieces, zeros, zeros, cache, zeros, logits, zeros > 0)

    def with_prompts(self, state: OwnText, prompts: Mapping[int, OwnPrompt], put: Callable[[Any], Any]) -> OwnText:
        """Each is cut to the window."""
        slots, head = len(state.number.addressable_data(0)), _kept_head(2 * self.window)
        pieces, (length, covered, number, epoch) = (
            np.zeros((slots, self.window), np.int32),
            np.zeros((4, slots), np.int32),
        )
        for slot, prompt in prompts.items():
            number[slot], epoch[slot], covered[slot] = prompt.number, prompt.epoch, prompt.length
            if prompt.ids is None:  # It spells the last of the target's tokens itself.
                covered[slot] = _dropped(prompt.length, self.window)
            else:
                kept = [*prompt.ids[:head], *prompt.ids[head + _dropped(len(prompt.ids), self.window) :]]
                pieces[slot, : len(kept)], length[slot] = kept, len(kept)
        return state._replace(prompts=PaddedPrompts(*put((pieces, length, covered, number, epoch))))

    def observe(self, target: Target, state: OwnText, texts: Texts, seen: Pass) -> OwnText:  # type: ignore[override]
        slots, is_seen = seen.rows.slot, seen.rows.count > 0
        if seen.logits is None or seen.rows.width == 1:  # Copying them would slow the round without drafts.
            return state._replace(has_logits=state.has_logits.at[slots].min(~is_seen))
        logits = state.target_logits.at[slots].set(seen.logits) if seen.is_prompt else seen.logits
        return state._replace(target_logits=logits, has_logits=state.has_logits.at[slots].set(is_seen))

    def propose(self, target: Target, state: OwnText, texts: Texts, budget: Budget, k: int) -> tuple[Draft, OwnText]:  # type: ignore[override]
        chain = Chain.after(texts, k)
        state = self._caught_up(state, texts, asked := chain.wants_more(budget))
        slots, width = texts.slots, self.reading_width

        def wants_more(progress: _Progress) -> Bool[Array, " slots"]:
            return progress.chain.wants_more(budget) & (progress.end > 0) & (progress.end <= self.capacity)

        def advance(progress: _Progress) -> _Progress:
            """Reads some pieces, and guesses one more in the slots that have none left to read."""
            chain, text, end, owed, hint = progress
            is_first = (end == state.length) & (end > 1)  # It also reads the piece before, for the hint.
            start = jnp.clip(text.cached, 0, jnp.maximum(end - 1 - is_first, 0))
            if (floor := text.cache.floor) is not None:  # A cache that cannot go back so far starts again.
                start = jnp.where(start >= floor, start, 0)
            rows = Rows.of(slots, start, jnp.where(wants_more(progress), jnp.minimum(end - start, width), 0), width)
            read = text.pieces.at[slots[:, None], rows.positions].get(mode="clip")
            x, _, cache = self.model.forward(read.reshape(-1), rows, text.cache)
            text = text._replace(cache=cache, cached=jnp.where(rows.count > 0, start + rows.count, text.cached))
            guesses = (rows.count > 0) & (text.cached == end)
            backwards = x[(rows.last[:, None] - jnp.arange(2)).reshape(-1)]
            both = self.logits(backwards, Rows.of(slots, start, guesses * (1 + is_first), 2), text.pieces, end)
            hint = jnp.where((guesses & is_first)[:, None], hint - both[1::2], hint)
            is_hinted = state.has_logits & (end >= jnp.maximum(state.length, 2))
            share = jnp.where(is_hinted, _HINT_SHARE * _HINT_DECAY ** (end - state.length), 0)
            logits = both[::2] + share[:, None] * jnp.where(jnp.abs(hint) < jnp.inf, hint, 0)
            chain, piece = self._guess(chain, logits, chain.last_rows(guesses), owed, budget)
            text = text.written(end[:, None], jnp.where(guesses, piece, -1)[:, None])
            return _Progress(chain, text, end + guesses, jnp.where(guesses, -1, owed), hint)

        # A line break and the indentation after it may be one piece, so a text that ends in one has it guessed again.
        last_piece = state.last_piece
        owed = jnp.where(state.length > 1, self.translation.open_ends[...][last_piece], -1)
        settled = jnp.clip(state.length - 2, 0, state.cached)  # The last piece may change, by that or by a join.
        known = state.cache.commit(Rows.of(slots, jnp.zeros_like(slots), settled, 1))
        hint = self.translation.piece_logits(state.target_logits, asked.any())
        first = _Progress(chain, state._replace(cache=known), state.length - (owed >= 0), owed, hint)
        chain, state, *_ = jax.lax.while_loop(lambda progress: wants_more(progress).any(), advance, first)
        return chain.draft(), state.written(state.length[:, None] - 1, jnp.where(owed >= 0, last_piece, -1)[:, None])

    def _guess(self, chain: Chain, logits: Array, last: Rows, owed: Array, budget: Budget) -> tuple[Chain, Array]:
        """The next piece, and the chain with its tokens."""
        translation, live, owes = self.translation, last.count > 0, owed >= 0
        shortlist = translation.shortlist(logits)
        token, lead = chain.draw(self.model.ops, shortlist.token_logits(len(translation.pieces[...])), last)
        piece, probability = shortlist.best_for(jnp.where(owes, owed, token))
        confidence = jnp.nan_to_num(lead + probability) / 2  # The lead alone overlooks a crowd of runners-up.
        tokens, is_joined = translation.as_tokens(piece, jnp.where(live & (chain.length > 0), chain.last_token, -1))
        count = jnp.where(live, jnp.maximum(jnp.count_nonzero(tokens >= 0, axis=1), 1) - owes, 0)
        tokens = jnp.maximum(jnp.where(owes[:, None], jnp.roll(tokens, -1, axis=1), tokens), 0)
        return chain.with_tokens(tokens, count, confidence, budget, is_joined), piece

    def _caught_up(self, state: OwnText, texts: Texts, asked: Bool[Array, " slots"]) -> OwnText:
        """The text with all of the target's tokens, in the slots that are asked."""
        capacity, prompts, head = self.capacity, state.prompts, _kept_head(self.capacity)
        after_sliding, places = head + capacity // 4, jnp.arange(capacity)
        most = max(capacity - head - MAX_PARTS, after_sliding)

        def is_behind(text: OwnText) -> Bool[Array, " slots"]:
            return asked & (text.translated < texts.length)

        def rewritten(text: OwnText) -> OwnText:
            """Starts from a new prompt, or drops the middle of a full text."""
            is_new, is_full = asked & (text.number != prompts.number), asked & (text.length > most)
            sources = jnp.where(places < head, places, places + text.length[:, None] - after_sliding)
            slid = jnp.take_along_axis(text.pieces, jnp.clip(sources, 0, capacity - 1), axis=1)
            prompt = jnp.pad(prompts.pieces, ((0, 0), (0, capacity - self.window)))
            length = jnp.where(is_new, prompts.length, jnp.where(is_full, after_sliding, text.length))
            is_rewritten = (is_new | is_full)[:, None] & (places < length[:, None])
            text = text.written(places[None], jnp.where(is_rewritten, jnp.where(is_new[:, None], prompt, slid), -1))
            return text._replace(
                number=jnp.where(is_new, prompts.number, text.number),
                epoch=jnp.where(is_new, prompts.epoch, text.epoch),
                cached=jnp.where(is_new & (prompts.epoch != text.epoch), 0, text.cached),
                length=length,
                translated=jnp.where(is_new, prompts.covered, text.translated),
            )

        def fits(text: OwnText) -> Bool[Array, " slots"]:
            return is_behind(text) & (text.length <= most)

        def with_next_token(text: OwnText) -> OwnText:
            live, token = fits(text), texts.tokens.at[texts.slots, text.translated].get(mode="clip")
            new, is_joined = self.translation.as_pieces(token, jnp.where(live & (text.length > 0), text.last_piece, -1))
            new, start = jnp.where(live[:, None], new, -1), text.length - is_joined
            return text.written(start[:, None] + jnp.arange(MAX_PARTS), new)._replace(
                length=jnp.minimum(start + jnp.count_nonzero(new >= 0, axis=1), capacity),
                translated=text.translated + live,
            )

        def advance(text: OwnText) -> OwnText:
            return jax.lax.while_loop(lambda text: fits(text).any(), with_next_token, rewritten(text))

        def is_stale(text: OwnText) -> Array:
            return jnp.any(is_behind(text) | (asked & (text.number != prompts.number)))

        return jax.lax.while_loop(is_stale, advance, state)
