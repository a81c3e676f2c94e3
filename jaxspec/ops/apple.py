"""The portable ops within what Apple's two JAX plugins take."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxspec.ops.interface import Packed, Rows
from jaxspec.ops.matrix import Matrix, Stored
from jaxspec.ops.portable import PortableOps
from jaxspec.ops.scatter import set_by_repeating

_GROUP = 32
_AFFINE_BITS = {"Q8_0": 8, "Q4_0": 4, "Q4_1": 4, "Q4_K": 4}  # Types that are exactly code * scale + bias, by groups.


@dataclasses.dataclass(frozen=True)
class MetalOps(PortableOps):
    donates = False
    float_dtypes: ClassVar = PortableOps.float_dtypes | {"BF16": jnp.uint16}

    def barrier(self, values: Any) -> Any:
        """jax-metal has none. The device's trial checks that its rounds come out alike without."""
        return values

    def set_live(self, array: Array, where: tuple[Any, ...], values: Array, live: Array) -> Array:
        return set_by_repeating(array, where, values, live)

    def widen(self, type: str, stored: Array) -> Array:
        if type == "BF16":
            return jax.lax.bitcast_convert_type(stored.astype(jnp.uint32) << 16, jnp.float32)
        return super().widen(type, stored)

    def top_k(self, scores: Array, count: int) -> Array:
        """JAX's own becomes a custom call."""
        best = []
        for _ in range(count):
            best.append(jnp.argmax(scores, axis=1))
            scores = jnp.where(jnp.arange(scores.shape[1]) == best[-1][:, None], -jnp.inf, scores)
        return jnp.stack(best, axis=1)


def _affine(type: str, stored: Stored) -> list[np.ndarray]:
    """MLX's layout: codes in words, lowest bits first; and a scale and a bias for each group."""
    blocks = stored.reshape(len(stored), -1, {"Q8_0": 34, "Q4_0": 18, "Q4_1": 20, "Q4_K": 144}[type])
    scales, second = (blocks[..., at : at + 2].copy().view(np.float16) for at in (0, 2))
    scales = scales.astype(np.float32)
    if type == "Q8_0":
        codes, biases = blocks[..., 2:] ^ 128, -128 * scales
    else:
        run, body = (32, blocks[..., 16:]) if type == "Q4_K" else (16, blocks[..., -16:])
        nibbles = body.reshape(len(stored), -1, 1, run) >> np.array([[0], [4]], np.uint8) & 15
        codes, biases = nibbles[..., ::2] | nibbles[..., 1::2] << 4, -8 * scales if type == "Q4_0" else second
    if type == "Q4_K":
        low, middle, high = (blocks[..., at : at + 4] for at in (4, 8, 12))
        biases = -second.astype(np.float32) * np.concatenate([middle & 63, high >> 4 | middle >> 6 << 4], axis=-1)
        scales = scales * np.concatenate([low & 63, high & 15 | low >> 6 << 4], axis=-1)
    flat = [np.ascontiguousarray(each).reshape(len(stored), -1) for each in (codes, scales, biases.astype(np.float32))]
    return [flat[0].view(np.uint32), *flat[1:]]


@dataclasses.dataclass(frozen=True)
class MpsOps(MetalOps):
    """With jax-mps's quantised matmul."""

    barrier = PortableOps.barrier

    def _affine_bits(self, type: str) -> int | None:
        return _AFFINE_BITS.get(type) if self.trusts(f"{type} matmul") else None

    def pack(self, matrix: Matrix) -> Packed:
        if not self._affine_bits(matrix.type):
            return super().pack(matrix)
        groups = jax.ShapeDtypeStruct((matrix.rows, matrix.columns // _GROUP), jnp.float32)
        words = jax.ShapeDtypeStruct((matrix.rows, matrix.columns * _AFFINE_BITS[matrix.type] // 32), jnp.uint32)
        arrays: Any = (words, groups, groups)
        if matrix.reader:
            pieces = (_affine(matrix.type, piece) for _, piece in matrix.pieces())
            arrays = jax.device_put(tuple(map(np.concatenate, zip(*pieces, strict=True))))
        return Packed(arrays, matrix.type, matrix.rows, matrix.columns)

    def embed(self, ids: Array, rows: Rows, table: Packed) -> Array:
        if not (bits := self._affine_bits(table.type)):
            return super().embed(ids, rows, table)
        words, scales, biases = (jnp.take(each, ids, axis=0, mode="clip")[..., None] for each in table.arrays)
        codes = (words >> np.arange(0, 32, bits, dtype=np.uint32) & 2**bits - 1).reshape(len(ids), -1, _GROUP)
        return (codes.astype(jnp.float32) * scales + biases).reshape(len(ids), -1)

    def matmul(self, x: Array, weight: Packed) -> Array:
        if not self._affine_bits(weight.type):
            return super().matmul(x, weight)
        from jax_plugins.mps.ops import quantized_matmul

        arrays = (each[: weight.outputs] for each in weight.arrays)
        return quantized_matmul(x, *arrays, transpose=True, group_size=_GROUP, bits=_AFFINE_BITS[weight.type])
