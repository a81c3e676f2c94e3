"""Gated DeltaNet, a position at a time. One loop body serves old and new positions, so both round alike."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxspec.models.ops.interface import DeltaHeads, DeltaMemory, DeltaWeights, Rows

_UNIT_EPSILON = 1e-6

State = Float[Array, "spans value_heads key_size value_size"]


def _unit(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + _UNIT_EPSILON)


def _update(
    state: State, window: Float[Array, "spans taps recorded"], heads: DeltaHeads, weights: DeltaWeights
) -> tuple[State, Float[Array, "spans value_heads value_size"]]:
    """`window` holds the journal's entries up to this position."""
    mixed = jax.nn.silu(jnp.sum(window[:, :, : heads.channels] * weights.convolution, axis=1))
    directions, values = jnp.split(mixed, [2 * heads.keys * heads.key_size], axis=1)
    order = np.arange(heads.values)
    key_head = order % heads.keys if heads.tiled else order // (heads.values // heads.keys)
    query, key = _unit(directions.reshape(-1, 2, heads.keys, heads.key_size))[:, :, key_head, :, None].swapaxes(0, 1)
    strength, decay = jnp.split(window[:, -1, heads.channels :], 2, axis=1)
    state = state * jnp.exp(weights.decay[0] * jax.nn.softplus(decay + weights.decay[1]))[:, :, None, None]
    error = values.reshape(-1, heads.values, heads.value_size) - jnp.sum(state * key, axis=2)
    state = state + key * (error * jax.nn.sigmoid(strength)[:, :, None])[:, :, None]
    return state, jnp.sum(state * query, axis=2) * heads.key_size**-0.5


def recur(
    entries: Float[Array, "spans width recorded"],
    rows: Rows,
    memory: DeltaMemory,
    advance: Int[Array, "spans 2"],
    layer: Int[Array, ""],
    heads: DeltaHeads,
    weights: DeltaWeights,
) -> tuple[Float[Array, "spans width value_heads value_size"], DeltaMemory]:
    """What each row reads from the state, before the gated norm."""
    (before, after), end = advance.T, rows.start + rows.count
    spans, (slots, journal_rows) = jnp.arange(len(entries)), memory.journal.shape[1:3]

    def step(i: Array, carry: tuple[Array, State, State, Array]) -> tuple[Array, State, State, Array]:
        journal, state, kept, outputs = carry
        position = before + i
        is_new, row = (position >= rows.start) & (position < end), jnp.clip(position - rows.start, 0, rows.width - 1)
        where = (layer, jnp.where(is_new, rows.slot, slots), position % journal_rows)
        journal = journal.at[where].set(entries[spans, row], mode="drop")
        seen = position[:, None] + jnp.arange(1 - heads.taps, 1)
        window = jnp.where(seen[:, :, None] >= 0, journal[layer, rows.slot[:, None], seen % journal_rows], 0)
        state, output = _update(state, window, heads, weights)
        outputs = outputs.at[spans, jnp.where(is_new, row, rows.width)].set(output, mode="drop")
        return journal, state, jnp.where((position < after)[:, None, None, None], state, kept), outputs

    state = jnp.where((before > 0)[:, None, None, None], memory.state[layer, rows.slot], 0)
    outputs = jnp.zeros((len(entries), rows.width, heads.values, heads.value_size))
    steps = jnp.max(jnp.where(rows.count > 0, end - before, 0))
    journal, _, kept, outputs = jax.lax.fori_loop(0, steps, step, (memory.journal, state, state, outputs))
    written = memory.state.at[layer, jnp.where(rows.count > 0, rows.slot, slots)].set(kept, mode="drop")
    return outputs, DeltaMemory(written, journal)
