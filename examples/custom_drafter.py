"""A drafter in twenty lines: it guesses that a token is followed by whatever followed it last."""

import sys

import jax.numpy as jnp
from jax import Array

import jaxspec
from jaxspec.drafters.interface import Budget, Draft, Drafter, Pass, Texts

TABLE_SIZE = 4096  # Tokens share entries. A wrong guess costs only time.


class BigramDrafter(Drafter):
    costly = False

    def new_state(self, slots: int, context: int, format: object) -> Array:
        return jnp.zeros((slots, TABLE_SIZE), jnp.int32)

    def observe(self, target: object, table: Array, texts: Texts, seen: Pass) -> Array:
        rows = seen.rows
        following = texts.tokens.at[rows.slot[:, None], rows.positions + 1].get(mode="clip")
        entries = jnp.where(rows.live, texts.read(rows) % TABLE_SIZE, TABLE_SIZE)
        return table.at[rows.slot[:, None], entries].set(following, mode="drop")

    def propose(self, target: object, table: Array, texts: Texts, budget: Budget, k: int) -> tuple[Draft, Array]:
        chain = [texts.tokens[texts.slots, texts.length - 1]]
        for _ in range(k):
            chain.append(table[texts.slots, chain[-1] % TABLE_SIZE])
        tokens = jnp.stack(chain[1:], axis=1)
        return Draft(tokens, budget.limit, jnp.where(tokens > 0, 0.6, 0.0)), table


if __name__ == "__main__":
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    engine = jaxspec.load(model, BigramDrafter(), quantize="q8_0")
    prompt = "Write this three times: the ferry left the harbour at seven."
    drafted, plain = (
        each.generate(prompt, max_tokens=80, temperature=0) for each in (engine, engine.with_draft("none"))
    )
    print(drafted.text)
    print(f"{drafted.stats.accepted} drafts accepted; same text: {drafted.text == plain.text}")
