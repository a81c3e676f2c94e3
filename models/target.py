"""What every family has in common: an embedding, a stack of blocks and an output layer."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxspec.models.cache import Cache
from jaxspec.models.layers.linear import Embedding, Normalization, PackedMatrix
from jaxspec.models.ops.interface import CacheFormat, Heads, Ops, Rope, Rows
from jaxspec.models.settings import Settings
from jaxspec.models.weights import Weights

Stream = Float[Array, "rows width"]


@functools.partial(jax.jit, static_argnums=0)
def _run_block(graph: Any, state: Any, *arguments: Any) -> tuple[Stream, Cache]:
    """Jitted so that like blocks are traced once, which is most of the start-up time. XLA inlines the calls."""
    return nnx.merge(graph, state)(*arguments)


class Target(nnx.Module):
    """A family sets these attributes. Its blocks map (x, rows, turns, cache, layer) to (x, cache)."""

    gguf_names: ClassVar[Mapping[str, str]]

    ops: Ops
    heads: Heads
    rope: Rope | None
    max_context: int
    embedding: Embedding
    blocks: Sequence[nnx.Module]
    final_norm: Normalization
    head: PackedMatrix | None  # None where it is tied to the embedding.

    def __init__(self, settings: Settings, weights: Weights) -> None:
        raise NotImplementedError

    @property
    def vocabulary_size(self) -> int:
        return self.embedding.table.outputs

    def read_head(self, weights: Weights, tied: bool) -> PackedMatrix | None:
        if tied:
            weights.skip("lm_head.weight")
            return None
        return PackedMatrix(
            self.ops, weights.matrix("lm_head.weight", self.vocabulary_size, self.embedding.table.inputs)
        )

    def new_cache(self, slots: int, context: int, format: CacheFormat) -> Cache:
        return Cache.empty(self.ops, len(self.blocks), self.heads, slots, context, format)

    def embed(self, tokens: Int[Array, " rows"], rows: Rows) -> Stream:
        return self.embedding(tokens, rows)

    def __call__(
        self, tokens: Int[Array, " rows"], rows: Rows, cache: Cache, taps: Sequence[int] = ()
    ) -> tuple[Stream, tuple[Stream, ...], Cache]:
        """The residual stream after the last block, and at each boundary in `taps`: boundary b enters block b."""
        turns = self.ops.turns(rows, self.rope) if self.rope else None
        stream = [self.embed(tokens, rows)]
        for layer, block in enumerate(self.blocks):
            x, cache = _run_block(*nnx.split(block), stream[-1], rows, turns, cache, np.int32(layer))
            stream.append(x)
        return stream[-1], tuple(stream[boundary] for boundary in taps), cache

    def logits(self, x: Stream, rows: Rows) -> Float[Array, "rows vocabulary"]:
        head = self.embedding.table if self.head is None else self.head
        return self.ops.linear(x, rows, (head(),), norm=self.final_norm(), label="logits")
