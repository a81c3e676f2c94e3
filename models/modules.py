"""Modules as lists of arrays, and their sizes. All of it works on shapes alone too."""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from flax import nnx

Module = TypeVar("Module", bound=nnx.Module)


def flatten(module: Module) -> tuple[list[jax.Array], Callable[[Sequence[jax.Array]], Module]]:
    """Its weights, and a function that makes it again from them. Walking it at each call would outlast a small pass."""
    graph, state = nnx.split(module)
    weights, tree = jax.tree.flatten(state)
    return weights, lambda given: nnx.merge(graph, jax.tree.unflatten(tree, given))


def byte_count(tree: Any) -> int:
    """On one device."""

    def held(leaf: Any) -> int:
        sharding = getattr(leaf, "sharding", None)
        return math.prod(sharding.shard_shape(leaf.shape) if sharding else leaf.shape)

    return sum(held(leaf) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def weight_bytes(module: Any) -> int:
    return byte_count(nnx.state(module))
