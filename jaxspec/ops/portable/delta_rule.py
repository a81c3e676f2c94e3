"""Gated DeltaNet, a position at a time. One loop body serves old and new positions, so both round alike."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxspec.ops.interface import DeltaHeads, DeltaMemory, DeltaWeights, Rows, SetLive

_UNIT_EPSILON = 1e-6

State = Float[Array, "spans value_heads key_size value_size"]


def _unit(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.sum(x * x, -1, keepdims=True) + _UNIT_EPSILON)


def step_inputs(
    window: Float[Array, "steps conv_size recorded"], heads: DeltaHeads, weights: DeltaWeights
) -> tuple[Array, Array, Array, Array, Array]:
    """Each value head's query, key, value, fade and strength, from the journal's entries up to a position."""
    mixed = jax.nn.silu(jnp.sum(window[:, :, : heads.channels] * weights.convolution, axis=1))
    directions, values = jnp.split(mixed, [2 * heads.keys * heads.key_size], axis=1)
    order = np.arange(heads.values)
    key_head = order % heads.keys if heads.tiled else order // (heads.values // heads.keys)
    query, key = _unit(directions.reshape(-1, 2, heads.keys, heads.key_size))[:, :, key_head].swapaxes(0, 1)
    strength, decay = jnp.split(window[:, -1, heads.channels :], 2, axis=1)
    fade = jnp.exp(weights.decay[0] * jax.nn.softplus(decay + weights.decay[1]))
    values = values.reshape(-1, heads.values, heads.value_size)
    return query * heads.key_size**-0.5, key, values, fade, jax.nn.sigmoid(strength)


def _update(
    state: State, query: Array, key: Array, values: Array, fade: Array, strength: Array
) -> tuple[State, Float[Array, "spans value_heads value_size"]]:
    state = state * fade[:, :, None, None]
    error = values - jnp.sum(state * key[..., None], axis=2)
    state = state + key[..., None] * (error * strength[:, :, None])[:, :, None]
    return state, jnp.sum(state * query[..., None], axis=2)


def recur_from_start(
    entries: Float[Array, "spans width recorded"], heads: DeltaHeads, weights: DeltaWeights
) -> Float[Array, "spans width value_heads value_size"]:
    """What each row of whole sequences reads from the state. Its loop has a fixed length, and so a derivative."""
    spans, width, _ = entries.shape
    padded = jnp.pad(entries, ((0, 0), (heads.conv_size - 1, 0), (0, 0)))
    windows = jnp.stack([padded[:, offset : offset + width] for offset in range(heads.conv_size)], axis=2)
    empty = jnp.zeros((spans, heads.values, heads.key_size, heads.value_size))

    def step(state: State, window: Array) -> tuple[State, Array]:
        return _update(state, *step_inputs(window, heads, weights))

    return jax.lax.scan(step, empty, windows.swapaxes(0, 1))[1].swapaxes(0, 1)


def recur(
    set_live: SetLive,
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
    spans, journal_rows = jnp.arange(len(entries)), memory.journal.shape[2]

    def step(i: Array, carry: tuple[Array, State, State, Array]) -> tuple[Array, State, State, Array]:
        journal, state, kept, outputs = carry
        position = before + i
        is_new, row = (position >= rows.start) & (position < end), jnp.clip(position - rows.start, 0, rows.width - 1)
        journal = set_live(journal, (layer, rows.slot, position % journal_rows), entries[spans, row], is_new)
        seen = position[:, None] + jnp.arange(1 - heads.conv_size, 1)
        window = jnp.where(seen[:, :, None] >= 0, journal[layer, rows.slot[:, None], seen % journal_rows], 0)
        state, output = _update(state, *step_inputs(window, heads, weights))
        outputs = set_live(outputs, (spans, row), output, is_new)
        return journal, state, jnp.where((position < after)[:, None, None, None], state, kept), outputs

    state = jnp.where((before > 0)[:, None, None, None], memory.state[layer, rows.slot], 0)
    outputs = jnp.zeros((len(entries), rows.width, heads.values, heads.value_size))
    steps = jnp.max(jnp.where(rows.count > 0, end - before, 0))
    journal, _, kept, outputs = jax.lax.fori_loop(0, steps, step, (memory.journal, state, state, outputs))
    written = set_live(memory.state, (layer, rows.slot), kept, rows.count > 0)
    return outputs, DeltaMemory(written, journal)


def recur_with(
    kernel: Callable[..., tuple[Array, Array]],
    set_live: SetLive,
    entries: Float[Array, "spans width recorded"],
    rows: Rows,
    memory: DeltaMemory,
    advance: Int[Array, "spans 2"],
    layer: Int[Array, ""],
    heads: DeltaHeads,
    weights: DeltaWeights,
) -> tuple[Float[Array, "spans width value_heads value_size"], DeltaMemory]:
    """Like `recur`, but every step's inputs are made at once, and `kernel` runs only the recurrence."""
    (before, after), end = advance.T, rows.start + rows.count
    spans, journal_rows = jnp.arange(len(entries))[:, None], memory.journal.shape[2]
    positions = before[:, None] + jnp.arange(1 - heads.conv_size, journal_rows + 1 - heads.conv_size + rows.width)
    row = positions - rows.start[:, None]
    old = jnp.where(positions[..., None] >= 0, memory.journal[layer, rows.slot[:, None], positions % journal_rows], 0)
    timeline = jnp.where(row[..., None] < 0, old, entries[spans, jnp.clip(row, 0, rows.width - 1)])
    timeline = jax.lax.optimization_barrier(timeline)
    steps = timeline.shape[1] + 1 - heads.conv_size
    windows = jnp.stack([timeline[:, tap : tap + steps] for tap in range(heads.conv_size)], axis=2)
    inputs = jax.vmap(lambda window: step_inputs(window, heads, weights))(windows)
    plans = jnp.stack([rows.slot, jnp.where(rows.count > 0, end - before, 0), after - before, before > 0], axis=1)
    outputs, state = kernel(plans, layer, *inputs, memory.state)

    recorded = rows.live & (rows.positions >= end[:, None] - journal_rows)  # Later rows would overwrite the others.
    where = (layer, rows.slot[:, None], rows.positions % journal_rows)
    # These equal `entries` wherever they are recorded. XLA copies a journal unless its write depends on its read.
    recorded_entries = timeline[spans, rows.positions - positions[:, :1]]
    journal = set_live(memory.journal, where, recorded_entries, recorded)
    return outputs[spans, rows.positions - before[:, None]], DeltaMemory(state, journal)
