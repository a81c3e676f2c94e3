"""The portable backend. A backend with kernels of its own overrides `matmul`, `attend` and the like."""

import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspec import cpu_kernels
from jaxspec.ops.host_experts import run_on_host
from jaxspec.ops.interface import (
    GATED,
    Activation,
    CacheFormat,
    DeltaHeads,
    DeltaMemory,
    DeltaWeights,
    ExpertWeights,
    Heads,
    HeadWeights,
    Norm,
    Ops,
    Packed,
    Pages,
    Pool,
    Rope,
    Routing,
    Rows,
)
from jaxspec.ops.matrix import Matrix
from jaxspec.ops.portable import attention, delta_rule, hadamard, matching, pool, sampling, short_conv
from jaxspec.ops.portable.dequantize import dequantize
from jaxspec.ops.portable.experts import Blocks, route, sort_into_blocks

_WIDENED_VALUES = 8 << 20  # A matmul holds at most this many weights as float32 at a time.


def normalize(x: Array, norm: Norm) -> Array:
    if norm.centered:
        x = x - x.mean(-1, keepdims=True)
    x = x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + norm.epsilon) * norm.scale
    return x if norm.bias is None else x + norm.bias


def norm_and_rope(x: Array, scale: Array | None, epsilon: float, cos_sin: Array | None) -> Array:
    """Queries or keys [rows, heads, size], ready to be multiplied. The norm spans one head or all, by its size."""
    if scale is not None:
        x = normalize(x.reshape(-1, scale.size), Norm(scale, None, epsilon, False)).reshape(x.shape)
    return x if cos_sin is None else attention.apply_rope(x, cos_sin)


def split_heads(qkv: Array, heads: Heads, weights: HeadWeights) -> tuple[Array, Array, Array]:
    """Queries, keys and values [rows, heads, size], of which the values have had their norm."""
    by_head, values_start = qkv.reshape(len(qkv), -1, heads.size), heads.queries + heads.kv
    q, k, v = by_head[:, : heads.queries], by_head[:, heads.queries : values_start], by_head[:, values_start:]
    if heads.borrows:
        return q, k, v
    return q, k, norm_and_rope(k if heads.keys_as_values else v, weights.value_norm, weights.epsilon, None)


def _gelu(x: Array) -> Array:
    return jax.nn.gelu(x, approximate=True)


def _clamped_swiglu(gate: Array, up: Array) -> Array:
    gate = jnp.minimum(gate, 7.0)
    return gate * jax.nn.sigmoid(1.702 * gate) * (jnp.clip(up, -7.0, 7.0) + 1)


GATES = {
    "swiglu": lambda gate, up: jax.nn.silu(gate) * up,
    "geglu": lambda gate, up: _gelu(gate) * up,
    "clamped_swiglu": _clamped_swiglu,
}


def activate(x: Array, activation: Activation) -> Array:
    if activation not in GATED:
        return {"none": lambda same: same, "gelu": _gelu, "tanh": jnp.tanh}[activation](x)
    return GATES[activation](*jnp.split(x, 2, axis=-1))


@dataclasses.dataclass(frozen=True)
class PortableOps(Ops):
    name = "xla"
    tile: ClassVar[int] = 8
    float_dtypes: ClassVar[dict[str, Any]] = {"F32": jnp.float32, "F16": jnp.float16, "BF16": jnp.bfloat16}

    failed: frozenset[str] = dataclasses.field(default=frozenset(), kw_only=True)  # Kernels, in the device's trial.

    def trusts(self, kernel: str) -> bool:
        return kernel not in self.failed

    def barrier(self, values: Any) -> Any:
        return jax.lax.optimization_barrier(values)

    def widen(self, type: str, stored: Array) -> Array:
        return stored.astype(jnp.float32) if type in self.float_dtypes else dequantize(type, stored)

    def pack(self, matrix: Matrix) -> Packed:
        dtype = np.dtype(self.float_dtypes.get(matrix.type, jnp.uint8))
        data: Any = jax.ShapeDtypeStruct((matrix.rows, matrix.row_bytes // dtype.itemsize), dtype)
        if matrix.reader:
            stored = cpu_kernels.allocate(matrix.rows * matrix.row_bytes).reshape(matrix.rows, -1)
            for start, piece in matrix.pieces():
                stored[start : start + len(piece)] = piece
            data = jax.device_put(stored.view(dtype))
        return Packed((data,), matrix.type, matrix.rows, matrix.columns)

    def embed(self, ids: Array, rows: Rows, table: Packed) -> Array:
        return self.widen(table.type, jnp.take(table.arrays[0], ids, axis=0, mode="clip"))

    def norm(self, x: Array, rows: Rows, norm: Norm, residual: Array | None = None, gain: Array | None = None) -> Array:
        y = normalize(x.reshape(-1, norm.scale.size), norm).reshape(x.shape)
        y = y if residual is None else y + residual
        return y if gain is None else y * gain

    def matmul(self, x: Array, weight: Packed) -> Array:
        """x @ weight.T"""
        # Without the barrier, XLA may widen every layer's weights before the first layer runs.
        x, stored = self.barrier((x, weight.arrays[0]))
        pieces = -(-weight.outputs * weight.inputs // _WIDENED_VALUES)
        step = -(-weight.outputs // pieces)

        def product(start: Array | int) -> Array:
            piece = self.widen(weight.type, jax.lax.dynamic_slice_in_dim(stored, start, step))
            return jnp.einsum("ri,oi->ro", x, piece, precision="highest")

        def add_piece(i: Array, y: Array) -> Array:
            start = jnp.minimum(i * step, weight.outputs - step)  # The last piece overlaps.
            return jax.lax.dynamic_update_slice_in_dim(y, product(start), start, axis=1)

        return (
            product(0) if pieces == 1 else jax.lax.fori_loop(0, pieces, add_piece, jnp.zeros((len(x), weight.outputs)))
        )

    def project(
        self,
        x: Array,
        rows: Rows,
        segments: tuple[Packed, ...],
        norm: Norm | None,
        bias: Array | None,
        activation: Activation,
    ) -> Array:
        """activation(norm(x) @ segments.T + bias)"""
        x = self.norm(x, rows, norm) if norm else x
        y = jnp.concatenate([self.matmul(x, segment) for segment in segments], axis=1)
        return activate(y if bias is None else y + bias, activation)

    def linear(
        self,
        x: Array,
        rows: Rows,
        segments: tuple[Packed, ...],
        *,
        norm: Norm | None = None,
        bias: Array | None = None,
        activation: Activation = "none",
        scale: float = 1.0,
        residual: Array | None = None,
        label: str = "linear",
    ) -> Array:
        with jax.named_scope(label):
            y = self.project(x, rows, segments, norm, bias, activation)
            y = y if scale == 1 else scale * y
            return y if residual is None else y + residual

    def linear_by_head(self, x: Array, rows: Rows, stack: Packed, outputs: int, label: str) -> Array:
        """As a mixture in which each head is an expert that all rows chose."""
        count, heads, _ = x.shape
        blocks = Blocks(jnp.tile(jnp.arange(count), (heads, 1)), jnp.arange(heads), jnp.int32(heads))
        with jax.named_scope(label):
            return self.expert_matmul(x.swapaxes(0, 1), stack, blocks, stack.outputs // heads)[..., :outputs].swapaxes(
                0, 1
            )

    def rope_table(self, rows: Rows, rope: Rope) -> Array:
        angles = rows.positions.reshape(-1, 1).astype(jnp.float32) * np.array(rope.frequencies, np.float32)
        return rope.magnitude * jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=1)

    def new_pool(self, layers: int, pages: int, heads: Heads, format: CacheFormat) -> Pool:
        return pool.new_pool(layers, pages, heads, format)

    def attend(
        self, q: Array, new: Array | None, rows: Rows, pages: Pages, layer: Array, heads: Heads, sinks: Array | None
    ) -> tuple[Array, Pool]:
        """Writes any `new` keys and values [rows, 2, kv_heads, size], then attends. `q` is scaled already."""
        pages = pool.with_written(self.set_live, pages, layer, rows, new)
        queries = q.reshape(-1, rows.width, heads.kv, heads.queries // heads.kv, heads.size)
        return attention.attend(queries, rows, pages, layer, heads, sinks), pages.pool

    @functools.partial(jax.named_call, name="attention")
    def attention(
        self,
        qkv: Array,
        rows: Rows,
        pages: Pages,
        layer: Array,
        heads: Heads,
        cos_sin: Array | None,
        weights: HeadWeights,
    ) -> tuple[Array, Pool]:
        key_block, value_block = pages.format.rotations(heads.size)

        def rotate(x: Array, block: int) -> Array:
            return self.fwht(x.reshape(-1, block)).reshape(x.shape) if block else x

        def prepare(x: Array, scale: Array | None) -> Array:
            return rotate(norm_and_rope(x, scale, weights.epsilon, cos_sin), key_block)

        q, k, v = split_heads(qkv, heads, weights)
        new = None if heads.borrows else jnp.stack([prepare(k, weights.key_norm), rotate(v, value_block)], axis=1)
        if not heads.queries:
            return q.reshape(rows.size, 0), pool.with_written(self.set_live, pages, layer, rows, new).pool
        q = prepare(q, weights.query_norm) * heads.scale
        output, written = self.attend(q, new, rows, pages, layer, heads, weights.sinks)
        return rotate(output, value_block).reshape(rows.size, -1), written

    def gate(self, x: Array, rows: Rows, logits: Array) -> Array:
        return x * jax.nn.sigmoid(logits)

    def cut(self, weight: Packed, first: Array, outputs: int) -> Packed:
        """So many of a matrix's outputs, still packed."""
        arrays = tuple(jax.lax.dynamic_slice_in_dim(each, first, outputs) for each in weight.arrays)
        return Packed(arrays, weight.type, outputs, weight.inputs)

    def expert_matmul(self, x: Array, stack: Packed, blocks: Blocks, stride: int) -> Array:
        """Each filled block of x [blocks, rows, inputs] times its expert, which has `stride` outputs of the stack."""

        def add_block(i: Array, y: Array) -> Array:
            return y.at[i].set(self.matmul(x[i], self.cut(stack, blocks.expert[i] * stride, stride)))

        return jax.lax.fori_loop(0, blocks.filled, add_block, jnp.zeros((*x.shape[:2], stride)))

    @functools.partial(jax.named_call, name="experts")
    def experts(
        self,
        x: Array,
        rows: Rows,
        norm: Norm,
        logits: Array,
        experts: ExpertWeights,
        routing: Routing,
        activation: Activation,
        shared: Array | None = None,
        residual: Array | None = None,
    ) -> Array:
        if experts.key is not None:
            return run_on_host(x, rows, norm, logits, experts, routing, activation, shared, residual)
        chosen, weights = route(logits[:, : routing.experts], routing, experts, self.top_k)
        held, chosen = routing.held or routing.experts, chosen if experts.first is None else chosen - experts.first
        is_run = rows.live.reshape(-1, 1) & (chosen >= 0) & (chosen < held)
        blocks, places = sort_into_blocks(chosen, is_run, held)

        def project(inputs: Array, stacks: tuple[Packed, ...], outputs: int, bias: Array | None) -> Array:
            products = [self.expert_matmul(inputs, stack, blocks, stack.outputs // held) for stack in stacks]
            y = jnp.concatenate([product[:, :, :outputs] for product in products], axis=2)
            return y if bias is None else y + bias[blocks.expert, None]

        inputs, width = self.norm(x, rows, norm)[blocks.rows], x.shape[1]
        hidden = activate(project(inputs, (experts.gate, experts.up), experts.down.inputs, experts.up_bias), activation)
        results = project(hidden, (experts.down,), width, experts.down_bias).reshape(-1, width)
        x = jnp.zeros_like(x) if residual is None else residual
        for rank in range(routing.chosen):
            result = jnp.take(results, places[:, rank], axis=0, mode="clip")
            x = x + weights[:, rank, None] * jnp.where(is_run[:, rank, None], result, 0)
        return x if shared is None else x + shared * jax.nn.sigmoid(logits[:, routing.experts :])

    def new_delta_state(self, layers: int, slots: int, heads: DeltaHeads) -> Array:
        return jnp.zeros((layers, slots, heads.values, heads.key_size, heads.value_size))

    def recur(self, *operands: Any) -> tuple[Array, DeltaMemory]:
        """Takes the later operands of `delta_rule.recur`."""
        return delta_rule.recur(self.set_live, *operands)

    @functools.partial(jax.named_call, name="delta rule")
    def delta_rule(
        self,
        x: Array,
        rows: Rows,
        memory: DeltaMemory,
        advance: Array,
        layer: Array,
        heads: DeltaHeads,
        weights: DeltaWeights,
    ) -> tuple[Array, DeltaMemory]:
        channels, gates, scalars = jnp.split(x, [heads.channels, x.shape[1] - 2 * heads.values], axis=1)
        entries = jnp.concatenate([channels, scalars], axis=1).reshape(len(rows.spans), rows.width, -1)
        read, memory = self.recur(entries, rows, memory, advance, layer, heads, weights)
        normed = normalize(read, Norm(weights.norm, None, weights.epsilon, False))
        return normed.reshape(gates.shape) * jax.nn.silu(gates), memory

    @functools.partial(jax.named_call, name="convolution")
    def short_conv(self, x: Array, rows: Rows, journal: Array, layer: Array, weights: Array) -> tuple[Array, Array]:
        return short_conv.run(self.set_live, x, rows, journal, layer, weights)

    def fwht(self, x: Array) -> Array:
        return hadamard.fwht(x)

    @functools.partial(jax.named_call, name="sample")
    def sample(
        self, logits: Array, rows: Rows, history: Array, settings: Array, allowed: Array | None = None
    ) -> tuple[Array, Array]:
        return sampling.sample(logits, rows, history, settings, allowed)

    def matches(self, history: Array, length: Array, count: int, longest: int) -> tuple[Array, Array]:
        return jax.vmap(lambda tokens, n: matching.matches(tokens, n, count, longest))(history, length)
