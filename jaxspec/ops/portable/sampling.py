"""Gumbel-max sampling in plain JAX. The noise has the same bits as jaxspec/cpu_kernels/src/noise.h."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxspec.ops.interface import Rows
from jaxspec.ops.sampler_settings import BIAS_WORDS, Allowed, SamplerSettings

_MIDDLE_KEY = np.uint32(2**31)
_DIGIT_BITS = 2


def _mix(x: Array) -> Array:
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return x ^ x >> 16


def gumbel_noise(low: Array, high: Array, choice: Array, positions: Array, tokens: Array) -> Array:
    """A pure function of the seed's two words, the choice, the position and the token id, which broadcast together."""
    first, second = (
        _mix(_mix(_mix(_mix(np.uint32(state) ^ low) + high) ^ choice) + positions.astype(jnp.uint32))
        for state in (0x9E3779B9, 0x3C6EF372)
    )
    bits = _mix(_mix(tokens.astype(jnp.uint32) + first) ^ second) >> 1
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    return -jnp.log(-jnp.log1p(-uniform))


def _floats(words: Array) -> Array:
    return jax.lax.bitcast_convert_type(words, jnp.float32)


def adjusts(settings: SamplerSettings) -> Bool[Array, ""]:
    """Whether any slot has a penalty or a bias. One that was never used has a repeat penalty of 0."""
    repeat, presence, frequency = (_floats(settings[:, at]) for at in (3, 8, 9))
    return jnp.any((repeat != 1) & (repeat != 0) | (presence != 0) | (frequency != 0) | (settings[:, 11] > 0))


def adjusted(logits: Array, rows: Rows, history: Array, settings: SamplerSettings) -> Array:
    """With the penalties, then the biases."""
    slots, positions = jnp.repeat(rows.slot, rows.width), rows.positions.reshape(-1)
    history, settings = history[slots], settings[slots]
    lines, places = jnp.arange(len(logits))[:, None], jnp.arange(history.shape[1])
    age, window = positions[:, None] - places, settings[:, 12:13].astype(jnp.int32)
    counts = (age >= 0) & ((window == 0) | (age < window)) & (history >= 0) & (history < logits.shape[1])
    # One scatter gives both: whether a token is in the text, and how often it is in the answer.
    marks = jnp.stack([counts, counts & (places >= settings[:, 10:11].astype(jnp.int32))], axis=2).astype(jnp.int32)
    tallies = jnp.zeros((*logits.shape, 2), jnp.int32).at[lines, jnp.clip(history, 0, logits.shape[1] - 1)].add(marks)
    in_text, in_answer = tallies.transpose(2, 0, 1)
    repeat, presence, frequency = (_floats(settings[:, at, None]) for at in (3, 8, 9))
    logits = jnp.where(in_text > 0, jnp.where(logits > 0, logits / repeat, logits * repeat), logits)
    logits = jnp.where(in_answer > 0, logits - (frequency * in_answer + presence), logits)
    tokens, biases = jnp.split(settings[:, -2 * BIAS_WORDS :], 2, axis=1)
    is_known = tokens < logits.shape[1]  # A drafter's vocabulary may be the shorter.
    return logits.at[lines, jnp.where(is_known, tokens, 0).astype(jnp.int32)].add(
        jnp.where(is_known, _floats(biases), 0)
    )


def masked(logits: Array, allowed: Allowed) -> Array:
    bits = allowed[:, :, None] >> np.arange(32, dtype=np.uint32) & 1
    return jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]] > 0, logits, -jnp.inf)


def _ordered(logits: Array) -> Array:
    """Unsigned integers in the order of the floats."""
    bits = jax.lax.bitcast_convert_type(jnp.abs(logits), jnp.uint32)
    return jnp.where(logits < 0, _MIDDLE_KEY - bits, _MIDDLE_KEY + bits)


def _highest_floor(keys: Array, weights: Array, goal: Array) -> Array:
    """The highest key such that those from it up weigh `goal`, or 0. It is found a digit at a time, with no sort."""

    def add_digit(floor: Array, shift: Array) -> tuple[Array, None]:
        candidates = [floor + (np.uint32(digit) << shift) for digit in range(1, 2**_DIGIT_BITS)]
        for candidate in candidates:  # The sums are independent, so XLA can take them in one reading.
            weight = jnp.where(keys >= candidate, weights, 0).sum(1, keepdims=True)
            floor = jnp.where(weight >= goal, candidate, floor)
        return floor, None

    shifts = jnp.asarray(np.arange(0, 32, _DIGIT_BITS, dtype=np.uint32)[::-1])
    return jax.lax.scan(add_digit, jnp.zeros((len(keys), 1), jnp.uint32), shifts)[0]


def _unless_unused(used: Array, floor: Callable[[], Array]) -> Array:
    """A filter's search costs more than all the rest, so it runs only if some row asks for it."""
    unfiltered = jnp.zeros(used.shape, jnp.uint32)
    return jax.lax.cond(used.any(), lambda: jnp.where(used, floor(), unfiltered), lambda: unfiltered)


def _kept(logits: Array, temperature: Array, top_k: Array, top_p: Array, min_p: Array) -> Array:
    keys, peak, random = _ordered(logits), logits.max(1, keepdims=True), temperature > 0
    kept = keys >= _unless_unused(random & (top_k > 0), lambda: _highest_floor(keys, jnp.ones_like(keys), top_k))

    def nucleus_floor() -> Array:
        mass = jnp.where(kept, jnp.exp((logits - peak) / jnp.maximum(temperature, 1e-30)), 0)
        return _highest_floor(keys, mass, jnp.maximum(top_p * mass.sum(1, keepdims=True), 0.5))  # The peak has 1.

    kept &= keys >= _unless_unused(random & (top_p < 1), nucleus_floor)
    return kept & (logits >= peak + temperature * jnp.log(min_p)) | ~random


def sample(
    logits: Float[Array, "rows vocabulary"],
    rows: Rows,
    history: Int[Array, "slots capacity"],
    settings: SamplerSettings,
    allowed: Allowed | None = None,
) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
    logits = adjusted(logits, rows, history, settings)
    logits = logits if allowed is None else masked(logits, allowed)
    settings = settings[jnp.repeat(rows.slot, rows.width)]
    temperature, top_p, min_p = _floats(settings[:, :3]).T[:, :, None]
    low, high, choice = settings[:, 5:8].T[:, :, None]

    noise = gumbel_noise(low, high, choice, rows.positions.reshape(-1, 1), jnp.arange(logits.shape[1]))
    is_kept = _kept(logits, temperature, settings[:, 4:5], top_p, min_p)
    scores = jnp.where(is_kept, logits + temperature * noise, -jnp.inf)
    tokens = jnp.argmax(scores, axis=1)
    runner_up = jnp.max(jnp.where(jnp.arange(logits.shape[1]) == tokens[:, None], -jnp.inf, scores), axis=1)
    return tokens.astype(jnp.int32), scores.max(1) - runner_up
