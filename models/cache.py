"""What a target remembers between passes."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxspec.models.errors import InputError
from jaxspec.models.ops.interface import CACHE_BLOCK, PAGE_TOKENS, CacheFormat, Heads, Ops, Pages, Rows


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    pages: Pages

    @classmethod
    def empty(cls, ops: Ops, layers: int, heads: Heads, slots: int, context: int, format: CacheFormat) -> "Cache":
        if format.quantized and heads.size % CACHE_BLOCK:
            raise InputError(
                f"--kv-type {format.type} rotates and packs heads in blocks of {CACHE_BLOCK}, and this model's head "
                f"size is {heads.size}. Use --kv-type f16."
            )
        per_slot = -(-context // PAGE_TOKENS)
        table = jnp.arange(slots * per_slot, dtype=jnp.int32).reshape(slots, per_slot)
        return cls(Pages(ops.new_pool(layers, slots * per_slot, heads, format), table, format))

    def commit(self, kept: Rows) -> "Cache":
        """Keeps only these first rows of the last pass.

        Pages need no work: no row sees a later position, and the next pass overwrites what was rejected.
        """
        return self
