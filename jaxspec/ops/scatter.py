"""Writes that leave out dead rows without going out of bounds. Apple's plugins check no index."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


def set_integers(array: Int[Array, "..."], where: tuple[Array, ...], values: Any, live: Bool[Array, "..."]) -> Array:
    """A dead entry, or one past the end, adds zero somewhere. Live ones must have places of their own."""
    for index, size in zip(where, array.shape, strict=True):
        live = live & (index >= 0) & (index < size)
    where = tuple(jnp.where(live, index, 0) for index in where)
    return array.at[where].add(jnp.where(live, values - array[where], 0))


def set_by_repeating(array: Array, where: tuple[Any, ...], values: Array, live: Bool[Array, "..."]) -> Array:
    """A dead entry repeats a live one's write. If none is live, all write back what is there."""
    places, first = jnp.arange(live.size), jnp.argmax(live.reshape(-1))
    sources = jnp.where(live.reshape(-1), places, first)

    def of_sources(index: Any) -> Any:
        if isinstance(index, slice):
            return index
        return jnp.where(live.any(), jnp.broadcast_to(index, live.shape).reshape(-1)[sources], 0)

    where, values = tuple(map(of_sources, where)), values.reshape(live.size, *values.shape[live.ndim :])
    return array.at[where].set(jnp.where(live.any(), values[sources], array[where]))
