"""The Walsh-Hadamard transform: a matrix product within each 128 lanes, then butterflies between whole registers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float

_LANES = 128
_BLOCK_VALUES = 1 << 17


def _lane_matrix(size: int) -> Float[np.ndarray, "128 128"]:
    """Rows shorter than a register lie side by side in it, so their matrix repeats down the diagonal."""
    matrix: np.ndarray = np.ones((1, 1))
    while len(matrix) < min(size, _LANES):
        matrix = np.kron([[1, 1], [1, -1]], matrix)
    return np.kron(np.eye(_LANES // len(matrix)), matrix).astype(np.float32)


@functools.partial(jax.jit, static_argnames="interpret")
def fwht(x: Float[Array, "*batch size"], *, interpret: bool) -> Float[Array, "*batch size"]:
    size = x.shape[-1]
    width = max(size, _LANES)
    lines = jnp.pad(x.reshape(-1), (0, -x.size % (16 * width))).reshape(-1, width)
    if lines.dtype == jnp.float16:  # TPU kernels cannot load it.
        lines = lines.astype(jnp.float32)

    def hadamard(x: Any, matrix: Any, out: Any) -> None:
        columns = [slice(at, at + _LANES) for at in range(0, width, _LANES)]
        parts = [jnp.dot(x[:, lanes].astype(jnp.float32), matrix[...], precision="highest") for lanes in columns]
        for stage in range(len(parts).bit_length() - 1):
            stride = 1 << stage
            parts = [
                parts[i ^ stride] - part if i & stride else parts[i ^ stride] + part for i, part in enumerate(parts)
            ]
        for lanes, part in zip(columns, parts, strict=True):
            out[:, lanes] = (part * size**-0.5).astype(out.dtype)

    height = min(len(lines), _BLOCK_VALUES // width)
    block = pl.BlockSpec((height, width), lambda i: (i, 0))
    result = pl.pallas_call(
        hadamard,
        jax.ShapeDtypeStruct(lines.shape, lines.dtype),
        grid=(pl.cdiv(len(lines), height),),
        in_specs=[block, pl.BlockSpec((_LANES, _LANES), lambda i: (0, 0))],
        out_specs=block,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",)),
        interpret=interpret,
    )(lines, _lane_matrix(size))
    return result.reshape(-1)[: x.size].reshape(x.shape).astype(x.dtype)
