"""Self-attention between its two projections."""

import dataclasses

import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxspec.models.errors import InputError
from jaxspec.models.layers.linear import Linear, Normalization, parameter, value_of
from jaxspec.models.ops.interface import Heads, HeadWeights, Norm, Pages, Rows
from jaxspec.models.settings import Settings
from jaxspec.models.weights import Weights

MAX_HEAD_SIZE = 512


def checked_heads(settings: Settings, queries: int, kv: int, size: int) -> Heads:
    if queries % kv or not 0 < size <= MAX_HEAD_SIZE:
        raise InputError(
            f"{settings.source} has {queries} query heads and {kv} key heads of size {size}. Use a model whose query "
            f"heads are a multiple of its key heads, of size 1 to {MAX_HEAD_SIZE}."
        )
    return Heads(queries, kv, size, scale=size**-0.5)


class SelfAttention(nnx.Module):
    """`norms` are those of the queries and of the keys. The sigmoid of `gate` scales what attention returns."""

    def __init__(
        self,
        heads: Heads,
        qkv: Linear,
        output: Linear,
        norms: tuple[Normalization, Normalization] | None = None,
        sinks: nnx.Param | None = None,
        gate: Linear | None = None,
    ) -> None:
        self.heads, self.qkv, self.output, self.sinks, self.gate = heads, qkv, output, sinks, gate
        self.query_norm = norms[0] if norms else None
        self.key_norm = norms[1] if norms else None

    def __call__(
        self,
        x: Float[Array, "rows inputs"],
        norm: Norm | None,
        rows: Rows,
        turns: Float[Array, "rows 2*pairs"] | None,
        pages: Pages,
        layer: Int[Array, ""],
        residual: Float[Array, "rows width"] | None = None,
    ) -> tuple[Float[Array, "rows width"], Pages]:
        """`residual` (by default x) + attention(norm(x)), and the cache with these rows written."""
        ops, qkv = self.qkv.ops, self.qkv(x, rows, norm)
        attended, pool = ops.attention(qkv, rows, pages, layer, self.heads, turns, self._learned())
        if self.gate is not None:
            attended = ops.gate(attended, rows, self.gate(x, rows, norm))
        y = self.output(attended, rows, residual=x if residual is None else residual)
        return y, dataclasses.replace(pages, pool=pool)

    def remember(
        self,
        x: Float[Array, "rows inputs"],
        norm: Norm | None,
        rows: Rows,
        turns: Float[Array, "rows 2*pairs"] | None,
        pages: Pages,
        layer: Int[Array, ""],
    ) -> Pages:
        """Only the cache's write. The weights must have been read with `queries_apart`."""
        kv, heads = self.qkv.after_first(x, rows, norm), dataclasses.replace(self.heads, queries=0)
        pool = self.qkv.ops.attention(kv, rows, pages, layer, heads, turns, self._learned())[1]
        return dataclasses.replace(pages, pool=pool)

    def _learned(self) -> HeadWeights:
        if self.query_norm is None or self.key_norm is None:
            return HeadWeights(value_of(self.sinks))
        return HeadWeights(value_of(self.sinks), self.query_norm().scale, self.key_norm().scale, self.key_norm.epsilon)


def read_attention(
    weights: Weights,
    width: int,
    heads: Heads,
    interleaved: bool = False,
    *,
    norms: tuple[Normalization, Normalization] | None = None,
    sinks: bool = False,
    gated: bool = False,
    inputs: int | None = None,
) -> SelfAttention:
    """`interleaved` says that each head's RoPE pairs are neighbouring rows, as in a GGUF of Llama.

    Where `gated`, each head's queries are followed by as many rows for its gate. `inputs` defaults to `width`.
    """
    inner, keys = heads.queries * heads.size, heads.kv * heads.size
    sizes = {"q_proj": inner * (1 + gated), "k_proj": keys, "v_proj": keys}
    matrices = weights.matrices(sizes, inputs or width, joined="qkv_proj")
    bias = None
    if weights.has("qkv_proj.bias"):
        bias = weights.values("qkv_proj.bias", sum(sizes.values()))
    elif weights.has("q_proj.bias"):
        bias = np.concatenate([weights.values(f"{name}.bias", size) for name, size in sizes.items()])

    orders, gate = [np.arange(size) for size in sizes.values()], None
    if gated:
        orders[0], gate_rows = orders[0].reshape(-1, 2, heads.size).swapaxes(0, 1).reshape(2, -1)
        gate_bias = None if bias is None else bias[gate_rows]
        gate = Linear(weights, [matrices[0].take(gate_rows)], gate_bias, label="qkv")
        matrices[0] = matrices[0].take(orders[0])
    if interleaved:
        orders[:2] = [order.reshape(-1, heads.size // 2, 2).swapaxes(1, 2).reshape(-1) for order in orders[:2]]
        matrices[:2] = [matrices[0].take(orders[0]), matrices[1].take(orders[1])]
    if bias is not None:
        bias = bias[np.concatenate([orders[0], sizes["q_proj"] + orders[1], sizes["q_proj"] + keys + orders[2]])]
    return SelfAttention(
        heads,
        Linear(weights, matrices, bias, label="qkv", first_apart=weights.queries_apart),
        Linear.named(weights, inner, {"o_proj": width}, weights.has("o_proj.bias"), label="attention output"),
        norms,
        parameter(weights, weights.values("sinks", heads.queries) if sinks else None),
        gate,
    )
