"""How many bytes arrays and modules take. Both work on shapes alone."""

from typing import Any

import jax
from flax import nnx


def byte_count(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def weight_bytes(module: Any) -> int:
    return byte_count(nnx.state(module))
