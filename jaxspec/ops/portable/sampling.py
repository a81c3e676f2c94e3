"""Gumbel-max sampling in plain JAX. The noise has the same bits as jaxspec/cpu_kernels/src/noise.h."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxspec.ops.interface import Rows
from jaxspec.ops.sampler_settings import (
    BIAS_WORDS,
    BREAKER_WORDS,
    BREAKERS_START,
    LONGEST_DRY_MATCH,
    STEPS,
    STEPS_WORD,
    Allowed,
    SamplerSettings,
)

_MIDDLE_KEY = np.uint32(2**31)
_DIGIT_BITS = 2
_COIN_TOKEN = 2**31 - 1


def _mix(x: Array) -> Array:
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return x ^ x >> 16


def _random_bits(low: Array, high: Array, choice: Array, positions: Array, tokens: Array) -> Array:
    """A pure function of the seed's two words, the choice, the position and the token id, which broadcast together."""
    first, second = (
        _mix(_mix(_mix(_mix(np.uint32(state) ^ low) + high) ^ choice) + positions.astype(jnp.uint32))
        for state in (0x9E3779B9, 0x3C6EF372)
    )
    return (_mix(_mix(tokens.astype(jnp.uint32) + first) ^ second) >> 1).astype(jnp.float32)


def gumbel_noise(*key: Array) -> Array:
    uniform = jnp.minimum((_random_bits(*key) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    return -jnp.log(-jnp.log1p(-uniform))


def _floats(words: Array) -> Array:
    return jax.lax.bitcast_convert_type(words, jnp.float32)


def adjusts(settings: SamplerSettings) -> Bool[Array, ""]:
    """Whether any slot has a penalty, a bias or a step. One that was never used has a repeat penalty of 0."""
    repeat, presence, frequency = (_floats(settings[:, at]) for at in (3, 8, 9))
    has_more = (settings[:, 11] | settings[:, STEPS_WORD]) > 0
    return jnp.any((repeat != 1) & (repeat != 0) | (presence != 0) | (frequency != 0) | has_more)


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


def _dry_lengths(size: int, rows: Rows, history: Array, settings: SamplerSettings) -> Int[Array, "rows vocabulary"]:
    """For each token, the longest repetition that it would lengthen, or -1."""
    slots, positions = jnp.repeat(rows.slot, rows.width), rows.positions.reshape(-1, 1)
    words = jnp.take_along_axis(settings, BREAKERS_START + jnp.clip(history // 32, 0, BREAKER_WORDS - 1), axis=1)
    breaks = ((words >> (history % 32).astype(jnp.uint32) & 1 > 0) | (history < 0))[slots]
    history, window, places = history[slots], settings[slots, 23:24].astype(jnp.int32), jnp.arange(history.shape[1])
    first = jnp.where(window > 0, jnp.maximum(positions + 1 - window, 0), 0)
    is_next = (places > first) & (places <= positions) & ~breaks & (history < size)

    def look_back(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        back, matches, lengths = carry
        at = jnp.clip(positions - back, 0, len(places) - 1)
        matches &= jnp.roll(history, back + 1, axis=1) == jnp.take_along_axis(history, at, axis=1)
        matches &= (places - 1 - back >= first) & ~jnp.take_along_axis(breaks, at, axis=1)
        return back + 1, matches, lengths + matches

    start = jnp.int32(0), is_next, jnp.where(is_next, 0, -1)
    lengths = jax.lax.while_loop(lambda carry: (carry[0] < LONGEST_DRY_MATCH) & carry[1].any(), look_back, start)[2]
    return jnp.full((len(slots), size), -1).at[jnp.arange(len(slots))[:, None], history.clip(0, size - 1)].max(lengths)


def stepped(logits: Array, rows: Rows, history: Array, settings: SamplerSettings) -> Array:
    """After each slot's steps. The draw divides by the temperature, so here it only sets the scale."""
    words = settings[jnp.repeat(rows.slot, rows.width), :BREAKERS_START].T[:, :, None]
    top_p, min_p, typical_p, xtc_probability, xtc_threshold, dry_multiplier, dry_base = _floats(words[14:21])
    coin = _random_bits(words[5], words[6], words[7], rows.positions.reshape(-1, 1), jnp.int32(_COIN_TOKEN)) * 2.0**-31

    def run_step(carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        steps, logits, scale = carry
        is_dry, is_top_k, is_typical, is_top_p, is_min_p, is_xtc, is_temperature = (
            steps & 15 == number + 1 for number in range(len(STEPS))
        )
        excess = _dry_lengths(logits.shape[1], rows, history, settings) - words[22].astype(jnp.int32)
        penalty = scale * dry_multiplier * jnp.exp(jnp.minimum(excess * jnp.log(dry_base), 60))
        logits = jnp.where(is_dry & (excess >= 0), logits - penalty, logits)
        surprise = -jax.nn.log_softmax(logits / scale)
        shares = jnp.exp(-surprise)
        entropy = jnp.where(shares > 0, shares * surprise, 0).sum(1, keepdims=True)
        keys = _ordered(jnp.where(is_typical, -jnp.abs(surprise - entropy), logits))
        goal = jnp.where(is_top_k, words[21], jnp.maximum(jnp.where(is_typical, typical_p, top_p), 1e-30))
        floor = _highest_floor(keys, jnp.where(is_top_k, 1, shares), goal)
        drops = (is_top_k | is_typical | is_top_p) & (keys < floor)
        drops |= is_min_p & (logits < logits.max(1, keepdims=True) + scale * jnp.log(min_p))
        ceiling = jnp.where((shares >= xtc_threshold) & (shares > 0), logits, jnp.inf).min(1, keepdims=True)
        drops |= is_xtc & (coin <= xtc_probability) & (logits > ceiling)
        return steps >> 4, jnp.where(drops, -jnp.inf, logits), jnp.where(is_temperature, _floats(words[0]), scale)

    start = words[STEPS_WORD], logits, jnp.ones((len(logits), 1), jnp.float32)
    return jax.lax.while_loop(lambda carry: carry[0].any(), run_step, start)[1]


def sample(
    logits: Float[Array, "rows vocabulary"],
    rows: Rows,
    history: Int[Array, "slots capacity"],
    settings: SamplerSettings,
    allowed: Allowed | None = None,
) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
    logits = adjusted(logits, rows, history, settings)
    logits = stepped(logits if allowed is None else masked(logits, allowed), rows, history, settings)
    settings = settings[jnp.repeat(rows.slot, rows.width), :STEPS_WORD]
    temperature, top_p, min_p = _floats(settings[:, :3]).T[:, :, None]
    low, high, choice = settings[:, 5:8].T[:, :, None]

    noise = gumbel_noise(low, high, choice, rows.positions.reshape(-1, 1), jnp.arange(logits.shape[1]))
    is_kept = _kept(logits, temperature, settings[:, 4:5], top_p, min_p)
    scores = jnp.where(is_kept, logits + temperature * noise, -jnp.inf)
    tokens = jnp.argmax(scores, axis=1)
    runner_up = jnp.max(jnp.where(jnp.arange(logits.shape[1]) == tokens[:, None], -jnp.inf, scores), axis=1)
    return tokens.astype(jnp.int32), scores.max(1) - runner_up
