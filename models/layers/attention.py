"""Self-attention between its two projections."""

import dataclasses

from flax import nnx
from jaxtyping import Array, Float, Int

from jaxspec.models.errors import InputError
from jaxspec.models.layers.linear import Linear
from jaxspec.models.ops.interface import Heads, HeadWeights, Norm, Pages, Rows
from jaxspec.models.settings import Settings

MAX_HEAD_SIZE = 512


def checked_heads(settings: Settings, queries: int, kv: int, size: int) -> Heads:
    if queries % kv or not 0 < size <= MAX_HEAD_SIZE:
        raise InputError(
            f"{settings.source} has {queries} query heads and {kv} key heads of size {size}. Use a model whose query "
            f"heads are a multiple of its key heads, of size 1 to {MAX_HEAD_SIZE}."
        )
    return Heads(queries, kv, size, scale=size**-0.5)


class SelfAttention(nnx.Module):
    def __init__(self, heads: Heads, qkv: Linear, output: Linear) -> None:
        self.heads, self.qkv, self.output = heads, qkv, output

    def __call__(
        self,
        x: Float[Array, "rows width"],
        norm: Norm,
        rows: Rows,
        turns: Float[Array, "rows 2*pairs"] | None,
        pages: Pages,
        layer: Int[Array, ""],
    ) -> tuple[Float[Array, "rows width"], Pages]:
        """x + attention(norm(x)), and the cache with these rows written."""
        qkv = self.qkv(x, rows, norm)
        attended, pool = self.qkv.ops.attention(qkv, rows, pages, layer, self.heads, turns, HeadWeights())
        return self.output(attended, rows, residual=x), dataclasses.replace(pages, pool=pool)
