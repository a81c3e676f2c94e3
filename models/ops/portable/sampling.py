"""Gumbel-max sampling in plain JAX. The noise has the same bits as cpu_kernels/src/noise.h."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt32

from jaxspec.models.ops.interface import Rows, SamplerSettings


def _mix(x: Array) -> Array:
    x = (x ^ x >> 16) * np.uint32(0x7FEB352D)
    x = (x ^ x >> 15) * np.uint32(0x846CA68B)
    return x ^ x >> 16


def gumbel_noise(settings: UInt32[Array, "rows 8"], positions: Int[Array, " rows"], size: int) -> Float[Array, "rows size"]:
    """A pure function of (seed, choice, position, token id)."""
    low, high, choice = (settings[:, i, None] for i in (5, 6, 7))
    first, second = (
        _mix(_mix(_mix(_mix(np.uint32(state) ^ low) + high) ^ choice) + positions[:, None].astype(jnp.uint32))
        for state in (0x9E3779B9, 0x3C6EF372)
    )
    bits = _mix(_mix(jnp.arange(size, dtype=jnp.uint32) + first) ^ second) >> 1
    uniform = jnp.minimum((bits.astype(jnp.float32) + 0.5) * 2.0**-31, 1 - 2.0**-24)
    return -jnp.log(-jnp.log1p(-uniform))


def _penalize(logits: Array, history: Array, positions: Array, penalty: Array) -> Array:
    earlier = jnp.where(jnp.arange(history.shape[1]) <= positions[:, None], history, logits.shape[1])
    seen = jnp.zeros(logits.shape, bool).at[jnp.arange(len(logits))[:, None], earlier].set(True, mode="drop")
    return jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)


def _lowest_kept(logits: Array, temperature: Array, top_k: Array, top_p: Array) -> Array:
    """The smallest logit that top-k and then top-p leave."""
    ranked = -jnp.sort(-logits, axis=1)
    size = logits.shape[1]
    kept = ranked >= jnp.take_along_axis(ranked, jnp.where(top_k > 0, jnp.minimum(top_k, size), size) - 1, axis=1)
    mass = jnp.where(kept, jnp.exp((ranked - ranked[:, :1]) / temperature), 0)
    kept &= (jnp.cumsum(mass, axis=1) - mass < top_p * mass.sum(1, keepdims=True)) | (top_p >= 1)
    return jnp.min(jnp.where(kept, ranked, ranked[:, :1]), axis=1, keepdims=True)


def sample(
    logits: Float[Array, "rows vocabulary"], rows: Rows, history: Int[Array, "slots capacity"], settings: SamplerSettings
) -> tuple[Int[Array, " rows"], Float[Array, " rows"]]:
    slots, positions = jnp.repeat(rows.slot, rows.width), rows.positions.reshape(-1)
    settings = settings[slots]
    temperature, top_p, min_p, penalty = jax.lax.bitcast_convert_type(settings[:, :4], jnp.float32).T[:, :, None]
    top_k = settings[:, 4:5].astype(jnp.int32)

    logits = _penalize(logits, history[slots], positions, penalty)
    floor = jax.lax.cond(  # The sort costs more than a small model's whole pass.
        jnp.any((temperature > 0) & ((top_k > 0) | (top_p < 1))),
        lambda: _lowest_kept(logits, jnp.maximum(temperature, 1e-30), top_k, top_p),
        lambda: jnp.full_like(temperature, -jnp.inf),
    )
    floor = jnp.maximum(floor, logits.max(1, keepdims=True) + temperature * jnp.log(min_p))
    noisy = logits + temperature * gumbel_noise(settings, positions, logits.shape[1])
    scores = jnp.where((logits >= floor) | (temperature == 0), noisy, -jnp.inf)
    tokens = jnp.argmax(scores, axis=1)
    runner_up = jnp.max(jnp.where(jnp.arange(logits.shape[1]) == tokens[:, None], -jnp.inf, scores), axis=1)
    return tokens.astype(jnp.int32), scores.max(1) - runner_up
