"""Gemma 4's assistant: a few small blocks with queries alone, which attend to the target's own cache.

It has no cache, so it never catches up. All drafts of a round are made at the position of the text's last token.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from jaxspec.drafters.chain import Chain
from jaxspec.drafters.draft_head import DraftHead
from jaxspec.drafters.interface import Budget, Draft, Pass, Texts
from jaxspec.models import gemma4
from jaxspec.models.cache import NO_CACHE, Cache
from jaxspec.models.gemma4 import Gemma4Attention, Gemma4Block, Gemma4Config
from jaxspec.models.layers.base import Rngs, Stream
from jaxspec.models.layers.linear import Linear
from jaxspec.models.modules import ModuleList
from jaxspec.models.target import Target
from jaxspec.ops.interface import CacheFormat, Heads, Rope, Rows

LastStates = Float[Array, "slots target_width"]  # The target's, at the last position that it has read.


class AssistantConfig(Gemma4Config):
    backbone_hidden_size: int
    backbone_depth: int

    def borrows(self, layer: int) -> bool:
        return True

    def heads_and_rope(self, layer: int) -> tuple[Heads, Rope]:
        """Its window reaches so many positions back from the last that the target has read."""
        heads, rope = super().heads_and_rope(layer)
        return dataclasses.replace(heads, window=heads.window + 1 if heads.window else 0), rope


class _AttentionAhead(Gemma4Attention):
    def cos_sin(self, rows: Rows, cache: Cache) -> Float[Array, "rows 2*pairs"] | None:
        """A row sees what the target saw at its position, and its query stands at the next."""
        return super().cos_sin(Rows.of(rows.slot, rows.start + 1, rows.count, rows.width), cache)


class AssistantBlock(Gemma4Block):
    attention_type = _AttentionAhead


GGUF_NAMES = {
    **{ours.removeprefix("model."): theirs for ours, theirs in gemma4.GGUF_NAMES.items()},
    "lm_head": "token_embd",
    "pre_projection": "nextn.pre_projection",
    "post_projection": "nextn.post_projection",
}


class Assistant(DraftHead):
    kind = "Gemma 4's assistant"
    gguf = dataclasses.replace(
        gemma4.Gemma4.gguf,
        architecture="gemma4-assistant",
        names=GGUF_NAMES,
        keys={**gemma4.GGUF_KEYS, "backbone_hidden_size": "embedding_length_out"},
    )

    def __init__(self, config: AssistantConfig, *, rngs: Rngs) -> None:
        width, target_width, taps = config.hidden_size, config.backbone_hidden_size, (config.backbone_depth,)
        super().__init__(taps, target_width, width, config.vocab_size, has_embedding=False, has_lm_head=True, rngs=rngs)
        self.config = config
        self.pre_projection = Linear(2 * target_width, width, label="fusion", rngs=rngs)
        self.layers = ModuleList(
            [AssistantBlock(config, layer, rngs=rngs) for layer in range(config.num_hidden_layers)]
        )
        self.norm = config.new_norm(width, rngs)
        self.post_projection = Linear(width, target_width, label="fusion", rngs=rngs)

    def __call__(self, target: Target, tokens: Int[ArrayLike, "*batch time"]) -> Float[Array, "*batch time vocabulary"]:
        """Its first guess after each token but the first. Row i estimates row i + 1 of `target(tokens)`."""
        tokens = target.whole_sequences(tokens)[0]
        earlier, rows = target.whole_sequences(tokens[..., :-1])
        x, _, cache = target.forward(earlier.reshape(-1), rows, NO_CACHE)
        states = self.ops.norm(x, rows, target.final_norm())
        normed = self.forward(target, tokens[..., 1:].reshape(-1), states, rows, cache)
        return self.logits(target, normed, rows, None).reshape(*earlier.shape, -1)

    def forward(self, target: Target, tokens: Int[Array, " rows"], states: Stream, rows: Rows, cache: Cache) -> Stream:
        """The input of the output layer. Each block reads the cache of the target's last layer of its kind."""
        x = self.pre_projection(jnp.concatenate([target.embed(tokens, rows), states], axis=1), rows)
        for block in self.layers:
            last: Any = np.int32(len(target.cached_heads[block.mixer.cache_kind]) - 1)
            x, _ = block(x, rows, cache, last)
        return self.norm(x, rows)

    def new_state(self, slots: int, context: int, format: CacheFormat) -> LastStates:  # type: ignore[override]
        return jnp.zeros((slots, self.target_width))

    def observe(self, target: Target, state: LastStates, texts: Texts, seen: Pass) -> LastStates:  # type: ignore[override]
        rows = seen.rows
        return self.ops.set_live(state, (rows.slot,), seen.taps[0][rows.last], rows.count > 0)

    def propose_from(
        self, target: Target, cache: Cache, state: LastStates, texts: Texts, budget: Budget, k: int
    ) -> tuple[Draft, LastStates]:
        read = jnp.maximum(texts.length - 2, 0)
        budget = budget._replace(limit=jnp.where(texts.length > 1, budget.limit, 0))

        def advance(progress: tuple[Chain, Stream]) -> tuple[Chain, Stream]:
            chain, states = progress
            live = chain.wants_more(budget)
            rows, last = Rows.of(texts.slots, read, live, 1), chain.last_rows(live)
            normed = self.forward(target, chain.last_token, states, rows, cache)
            logits = self.logits(target, normed, last, texts)
            return chain.extend(self.ops, logits, last, budget), self.post_projection(normed, rows)

        chain = Chain.after(texts, k)
        states = self.ops.norm(state, chain.last_rows(chain.wants_more(budget)), target.final_norm())
        chain, _ = jax.lax.while_loop(lambda progress: progress[0].wants_more(budget).any(), advance, (chain, states))
        return chain.draft(), state
