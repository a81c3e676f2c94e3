"""Routing, and the sorting of a pass's choices into blocks of rows that share an expert."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec.ops.interface import ExpertWeights, Routing

_LEAST_BLOCK = 16


class Blocks(NamedTuple):
    """Only the first `filled` blocks hold anything. An expert's blocks are neighbours."""

    rows: Int[Array, "blocks block"]  # The row of the pass that fills each place.
    expert: Int[Array, " blocks"]
    filled: Int[Array, ""]


def route(
    logits: Float[Array, "rows experts"],
    routing: Routing,
    experts: ExpertWeights,
    top_k: Callable[[Array, int], Array],
) -> tuple[Int[Array, "rows chosen"], Float[Array, "rows chosen"]]:
    """Each row's experts, best first, and their weights."""
    mass = jax.nn.sigmoid(logits) if routing.sigmoid else jax.nn.softmax(logits)
    scores = mass if routing.sigmoid else logits
    chosen = top_k(scores if experts.choice_bias is None else scores + experts.choice_bias, routing.chosen)
    weights = jnp.take_along_axis(mass, chosen, axis=1)
    if routing.renormalize:
        weights = weights / weights.sum(1, keepdims=True)
    if experts.output_scale is not None:
        weights = weights * experts.output_scale[chosen]
    return chosen, weights if routing.scale == 1 else routing.scale * weights


def _running_sums(counts: Array) -> Array:
    """Along the first axis, as a product: cumsum becomes a windowed reduction, which not every plugin has."""
    return jnp.matmul(jnp.tri(len(counts)), counts.astype(jnp.float32), precision="highest").astype(jnp.int32)


def sort_into_blocks(
    chosen: Int[Array, "rows chosen"], is_run: Bool[Array, "rows chosen"], experts: int
) -> tuple[Blocks, Int[Array, "rows chosen"]]:
    """The blocks, and each choice's place in them. A round fits one block, so it reads each expert once."""
    rows = len(chosen)
    block = min(rows, max(_LEAST_BLOCK, 1 << (chosen.size // experts).bit_length()))
    most = min(experts, chosen.size) + (chosen.size // block if block < rows else 0)
    chooses = ((chosen[:, :, None] == jnp.arange(experts)) & is_run[:, :, None]).any(1).astype(jnp.int32)
    earlier = _running_sums(chooses) - chooses
    needed = -(-chooses.sum(0) // block)
    ends = _running_sums(needed)
    places = (ends - needed)[chosen] * block + jnp.take_along_axis(earlier, chosen, axis=1)
    places = jnp.where(is_run, places, most * block)
    filling = jnp.zeros(most * block + 1, jnp.int32).at[places].set(jnp.arange(rows)[:, None])[:-1]
    expert = jnp.minimum((jnp.arange(most)[:, None] >= ends).sum(1), experts - 1)
    return Blocks(filling.reshape(most, block), expert, ends[-1]), places
