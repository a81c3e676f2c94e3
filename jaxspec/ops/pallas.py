"""The ops on the Pallas kernels. What has no kernel, such as the norms and RoPE, is left to XLA, which fuses it."""

import abc
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jaxspec.errors import notices
from jaxspec.ops.interface import Activation, DeltaMemory, Heads, Norm, Packed, Pages, Pool, Rows
from jaxspec.ops.matrix import FLOAT_TYPES
from jaxspec.ops.planes import PlaneOps, padded_outputs
from jaxspec.ops.portable import delta_rule, pool, sampling
from jaxspec.ops.portable.backend import GATES, activate
from jaxspec.ops.portable.experts import Blocks
from jaxspec.pallas_kernels.layout import ROUND_ROWS, Layout
from jaxspec.pallas_kernels.routes import Card

_SUMMED_SQUARES = 128  # XLA gives a longer sum a launch of its own.


@functools.cache
def _note_portable_attention(obstacle: str) -> None:
    notices.warning("Using the slower portable attention: %s.", obstacle)


def _float_matmul(x: Array, weight: Array, on_cpu: bool) -> Array:
    """XLA's own product, with the activations narrowed instead of the weights widened."""
    if weight.dtype == jnp.float32:
        return jnp.einsum("ri,oi->ro", x, weight, precision="highest")
    peak = jnp.abs(x).max(1, keepdims=True) + 1e-30 if weight.dtype == jnp.float16 else 1.0  # Its range is small.
    x = (x / peak).astype(weight.dtype)
    if on_cpu:  # XLA cannot multiply bfloat16 at every shape there.
        x, weight = x.astype(jnp.float32), weight.astype(jnp.float32)
    return peak * jnp.einsum("ri,oi->ro", x, weight, preferred_element_type=jnp.float32)


@dataclasses.dataclass(frozen=True)
class PallasOps(PlaneOps):
    """What every route has. Each has its own compiler, and only the one in use is imported."""

    name = "pallas"
    tile = ROUND_ROWS

    interpret: bool = False

    def matmul(self, x: Array, weight: Packed) -> Array:
        if weight.type in FLOAT_TYPES:
            return _float_matmul(x, weight.arrays[0][: weight.outputs], self.interpret)
        return self.packed_matmul(x, weight) if self.trusts(f"{weight.type} matmul") else self.widened_matmul(x, weight)

    @abc.abstractmethod
    def packed_matmul(self, x: Array, weight: Packed) -> Array: ...


@dataclasses.dataclass(frozen=True)
class TpuOps(PallasOps):
    def layout(self, type: str, inputs: int) -> Layout:
        return Layout(type, inputs, "tpu")

    def packed_matmul(self, x: Array, weight: Packed) -> Array:
        from jaxspec.pallas_kernels import tpu

        layout, outputs = self.layout(weight.type, weight.inputs), padded_outputs(weight)
        return tpu.matmul(layout, weight.arrays, x, outputs=outputs, interpret=self.interpret)[:, : weight.outputs]

    def fwht(self, x: Array) -> Array:
        from jaxspec.pallas_kernels import tpu

        return tpu.fwht(x, interpret=self.interpret) if self.trusts("transform") else super().fwht(x)


@dataclasses.dataclass(frozen=True)
class MosaicOps(PallasOps):
    """Only the matmul and the transform have kernels."""

    def layout(self, type: str, inputs: int) -> Layout:
        return Layout(type, inputs, "mosaic")

    def packed_matmul(self, x: Array, weight: Packed) -> Array:
        from jaxspec.pallas_kernels import mosaic

        layout, outputs = self.layout(weight.type, weight.inputs), padded_outputs(weight)
        if layout.format.indexing:
            return self.widened_matmul(x, weight)
        return mosaic.matmul(layout, weight.arrays, x, outputs=outputs, interpret=self.interpret)[:, : weight.outputs]

    def fwht(self, x: Array) -> Array:
        from jaxspec.pallas_kernels import mosaic

        has_kernel = x.shape[-1] in mosaic.FWHT_SIZES and self.trusts("transform")
        return mosaic.fwht(x, interpret=self.interpret) if has_kernel else super().fwht(x)


@dataclasses.dataclass(frozen=True)
class TritonOps(PallasOps):
    card: Card = Card()  # noqa: RUF009  (immutable)

    @property
    def _kernels(self) -> Any:
        from jaxspec.pallas_kernels import gpu

        return gpu

    def _run(self, kernel: Any, weights: Sequence[Packed], x: Array, **options: Any) -> Any:
        layouts = tuple(self.layout(each.type, each.inputs) for each in weights)
        matrices = [each.arrays for each in weights]
        return kernel(layouts, matrices, x, card=self.card, interpret=self.interpret, **options)

    def _products(self, x: Array, weights: Sequence[Packed]) -> Array:
        products = self._run(self._kernels.matmul, weights, x, outputs=tuple(map(padded_outputs, weights)))
        return jnp.concatenate([y[:, : each.outputs] for y, each in zip(products, weights, strict=True)], axis=1)

    def packed_matmul(self, x: Array, weight: Packed) -> Array:
        return self._products(x, [weight])

    def _gated(self, x: Array, rows: Rows, segments: Sequence[Packed], norm: Norm | None, gate: Any) -> Array:
        """The kernel finishes an RMS norm itself. What is left of it then shares a launch with the sum before."""
        squares, width = None, x.shape[1]
        if norm and not norm.centered and norm.bias is None and norm.scale.size == width:
            piece = math.gcd(width, _SUMMED_SQUARES)
            x, squares, epsilon = x * norm.scale, (x * x).reshape(len(x), -1, piece).sum(2), norm.epsilon
        else:
            x, epsilon = self.norm(x, rows, norm) if norm else x, 0.0
        options = {"squares": squares, "epsilon": epsilon, "combine": gate, "outputs": padded_outputs(segments[0])}
        y = self._run(self._kernels.gated_matmul, segments, x, **options)
        return y[:, : segments[0].outputs].astype(jnp.float32)

    def project(
        self,
        x: Array,
        rows: Rows,
        segments: tuple[Packed, ...],
        norm: Norm | None,
        bias: Array | None,
        activation: Activation,
    ) -> Array:
        if any(each.type in FLOAT_TYPES or not self.trusts(f"{each.type} matmul") for each in segments):
            return super().project(x, rows, segments, norm, bias, activation)
        if activation in GATES and bias is None and self._kernels.fills_a_card_unsplit(padded_outputs(segments[0])):
            return self._gated(x, rows, segments, norm, GATES[activation])
        y = self._products(self.norm(x, rows, norm) if norm else x, segments)
        return activate(y if bias is None else y + bias, activation)

    def expert_matmul(self, x: Array, stack: Packed, blocks: Blocks, stride: int) -> Array:
        if stack.type in FLOAT_TYPES or not self.trusts("experts"):
            return super().expert_matmul(x, stack, blocks, stride)
        operands = (self.layout(stack.type, stack.inputs), stack.arrays, x, blocks.expert, blocks.filled)
        return self._kernels.grouped_matmul(*operands, outputs=stride, card=self.card, interpret=self.interpret)

    def attend(
        self, q: Array, new: Array | None, rows: Rows, pages: Pages, layer: Array, heads: Heads, sinks: Array | None
    ) -> tuple[Array, Pool]:
        kernels = self._kernels
        if obstacle := kernels.why_not_attend(pages.pool.cells):
            _note_portable_attention(obstacle)
        if obstacle or not self.trusts("attention"):
            return super().attend(q, new, rows, pages, layer, heads, sinks)
        if new is not None and kernels.can_write(pages.pool.cells, rows.width):
            q, new = jnp.concatenate([q, new.reshape(len(q), -1, heads.size)], axis=1), None
        pages = pool.with_written(self.set_live, pages, layer, rows, new)
        output, cells = kernels.attend(
            *(q, rows.spans, pages.table, layer, *pages.pool, sinks),
            query_heads=heads.queries,
            sight=kernels.Sight(heads.window, heads.sees_span, heads.window_from_start),
            # The next matmul would round to that anyway, in a launch of its own.
            dtype=jnp.bfloat16 if pages.format.type == "f16" else jnp.float32,
            interpret=self.interpret,
        )
        return output.astype(jnp.float32), pages.pool._replace(cells=cells)

    def recur(self, *operands: Any) -> tuple[Array, DeltaMemory]:
        if not self.trusts("recurrence"):
            return super().recur(*operands)
        kernel = functools.partial(self._kernels.recur, interpret=self.interpret)
        return delta_rule.recur_with(kernel, self.set_live, *operands)

    def fwht(self, x: Array) -> Array:
        return self._kernels.fwht(x, interpret=self.interpret) if self.trusts("transform") else super().fwht(x)

    @functools.partial(jax.named_call, name="sample")
    def sample(
        self, logits: Array, rows: Rows, history: Array, settings: Array, allowed: Array | None = None
    ) -> tuple[Array, Array]:
        if not self.trusts("sampler"):
            return super().sample(logits, rows, history, settings, allowed)
        masked = logits if allowed is None else sampling.masked(logits, allowed)

        def adjusted() -> Array:
            return sampling.stepped(sampling.adjusted(masked, rows, history, settings), rows, history, settings)

        logits = jax.lax.cond(sampling.adjusts(settings), adjusted, lambda: masked)
        return self._kernels.draw(logits, rows.spans, settings, noise=sampling.gumbel_noise, interpret=self.interpret)
