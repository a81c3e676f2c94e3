"""Self-attention with grouped queries. Each layer has its own RoPE and window."""

import dataclasses
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxspec.errors import InputError
from jaxspec.models.cache import Cache, CacheKind, View
from jaxspec.models.layers.base import ZEROS, Rngs, Stream, parameter, value_of
from jaxspec.models.layers.linear import Branch, Linear
from jaxspec.models.layers.norm import RMSNorm
from jaxspec.ops.interface import Heads, HeadWeights, Rope, Rows

MAX_HEAD_SIZE = 576
LayerIndex = Int[Array, ""]  # A layer's place among those that use the same kind of cache.


def checked_heads(queries: int, kv: int, size: int, window: int = 0) -> Heads:
    if queries % kv or not 0 < size <= MAX_HEAD_SIZE:
        raise InputError(
            f"The model has {queries} query heads and {kv} key heads of size {size}. Use a model whose query "
            f"heads are a multiple of its key heads, of size 1 to {MAX_HEAD_SIZE}."
        )
    return Heads(queries, kv, size, scale=size**-0.5, window=window)


class Mixer(Branch):
    """The part of a block that mixes positions, and so has a cache."""

    heads: Any  # What the cache is sized by.

    @property
    def cache_kind(self) -> CacheKind:
        raise NotImplementedError

    @property
    def borrows(self) -> bool:
        """Whether it has no cache of its own, and reads that of the last earlier layer of its kind."""
        return False

    def __call__(
        self, x: Stream, rows: Rows, cache: Cache, layer: LayerIndex, *, norm: RMSNorm, residual: Stream | None = None
    ) -> tuple[Stream, Cache]:
        raise NotImplementedError


class Attention(Mixer):
    heads: Heads
    input_names: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    output_name = "o_proj"
    norm_names: ClassVar[tuple[str, str]] = ("q_norm", "k_norm")

    def __init__(
        self,
        width: int,
        heads: Heads,
        rope: Rope | None,
        *,
        bias: bool = False,
        output_bias: bool | None = None,
        q_norm: RMSNorm | None = None,
        k_norm: RMSNorm | None = None,
        gated: bool = False,
        sinks: bool = False,
        inputs: int | None = None,
        rngs: Rngs,
    ) -> None:
        """`output_bias` defaults to `bias`, and `inputs` to `width`. The two norms span one head or all, by their size.

        Where `gated`, each head's query is followed by as many logits, whose sigmoids scale what the head returns.
        """
        inputs, queries, keys = inputs or width, heads.queries * heads.size, heads.kv * heads.size
        sizes = [2 * queries if gated else queries]
        if not heads.borrows:
            sizes += [keys] if heads.keys_as_values else [keys, keys]
        if len(self.input_names) == 1:  # The three are one matrix.
            sizes = [sum(sizes)]
        self.input_names = self.input_names[: len(sizes)]
        for name, outputs in zip(self.input_names, sizes, strict=True):
            setattr(self, name, Linear(inputs, outputs, bias=bias, label="qkv", rngs=rngs))
        output_bias = bias if output_bias is None else output_bias
        setattr(self, self.output_name, Linear(queries, width, bias=output_bias, label="attention output", rngs=rngs))
        for name, norm in zip(self.norm_names, (q_norm, k_norm), strict=True):
            setattr(self, name, norm)
        self.sinks = parameter(rngs, ZEROS, heads.queries) if sinks else None
        self.heads, self.rope, self.gated = heads, rope, gated

    @property
    def borrows(self) -> bool:
        return self.heads.borrows

    @property
    def norms(self) -> list[RMSNorm | None]:
        """Of the queries, and of the keys."""
        return [getattr(self, name) for name in self.norm_names]

    @property
    def cache_kind(self) -> CacheKind:
        return "ring" if self.heads.window else "pages"

    def __call__(
        self,
        x: Float[Array, "rows inputs"],
        rows: Rows,
        cache: Cache,
        layer: LayerIndex,
        *,
        norm: RMSNorm | None,
        scale: float = 1.0,
        residual: Stream | None = None,
    ) -> tuple[Stream, Cache]:
        """scale * attention(norm(x)) + residual, and the cache with these rows' keys and values."""
        qkv = self.project(x, rows, norm)
        if self.gated:
            qkv, gates = self._without_gates(qkv)
        attended, cache = self._attend(qkv, rows, cache, layer, self.heads)
        if self.gated:
            attended = self.ops.gate(attended, rows, gates)
        return self.output_layer(attended, rows, scale=scale, residual=residual), cache

    def write_cache(
        self, x: Float[Array, "rows inputs"], rows: Rows, cache: Cache, layer: LayerIndex, *, norm: RMSNorm | None
    ) -> Cache:
        """The cache alone, for rows whose output nothing reads. That is most of a draft head's rows."""
        _, keys, *values = self.input_layers
        keys_and_values = keys(x, rows, beside=values, norm=norm)
        return self._attend(keys_and_values, rows, cache, layer, dataclasses.replace(self.heads, queries=0))[1]

    def turned_outputs(self) -> dict[str, int]:
        """The sizes of the two layers whose outputs RoPE turns."""
        return {name: getattr(self, name).outputs for name in ("q_proj", "k_proj")}

    def head_weights(self) -> HeadWeights:
        query_norm, key_norm = (None if norm is None else norm.operands() for norm in self.norms)
        if query_norm is None:
            return HeadWeights(value_of(self.sinks))
        return HeadWeights(value_of(self.sinks), query_norm.scale, key_norm and key_norm.scale, query_norm.epsilon)

    def cos_sin(self, rows: Rows, cache: Cache) -> Float[Array, "rows 2*pairs"] | None:
        """Layers with the same RoPE ask for the same table, which XLA computes once a pass."""
        rope, view = self.rope, cache.view or View()
        if rope is None:
            return None
        if view.places is None or view.start is None:
            start = rows.start if view.shifts is None else rows.start + view.shifts[rows.slot]
            return self.ops.rope_table(
                rows if view.shifts is None else Rows.of(rows.slot, start, rows.count, rows.width), rope
            )
        # M-RoPE: the pairs take the three axes in turn.
        places, ones = view.places.at[rows.positions.reshape(-1) - view.start].get(mode="clip"), jnp.ones(rows.size)
        tables = [self.ops.rope_table(Rows.of(0 * ones, axis, ones, 1), rope) for axis in places.T]
        return jnp.choose(np.tile(np.arange(len(rope.frequencies)) % 3, 2), tables, mode="clip")

    def _attend(self, qkv: Array, rows: Rows, cache: Cache, layer: LayerIndex, heads: Heads) -> tuple[Array, Cache]:
        pages, cos_sin = cache.pages_for(heads), self.cos_sin(rows, cache)
        if cache.view and self.cache_kind in cache.view.sees_ahead:
            heads = dataclasses.replace(heads, sees_span=True)
        attended, pool = self.ops.attention(qkv, rows, pages, layer, heads, cos_sin, self.head_weights())
        return attended, cache.with_pages(heads, dataclasses.replace(pages, pool=pool))

    def _without_gates(self, projected: Array) -> tuple[Array, Array]:
        count, heads = len(projected), self.heads
        paired, keys_and_values = jnp.split(projected, [2 * heads.queries * heads.size], axis=1)
        queries, gates = paired.reshape(count, heads.queries, 2, heads.size).transpose(2, 0, 1, 3).reshape(2, count, -1)
        return jnp.concatenate([queries, keys_and_values], axis=1), gates
