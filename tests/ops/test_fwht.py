"""The Walsh-Hadamard transform, against SciPy's matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.op_references import assert_close, normal, rotate


def expected(x):
    """Sylvester's matrices are Kronecker products, which spares building the largest."""
    low = min(x.shape[-1], 512)
    y = rotate(np.asarray(x, np.float64), low).reshape(-1, x.shape[-1] // low, low)
    return rotate(y.swapaxes(1, 2), y.shape[1]).swapaxes(1, 2).reshape(x.shape)


@pytest.mark.parametrize("size", [2**power for power in range(14)])
def test_every_size(ops, size):
    x = normal(size, 3, 23 if size <= 512 else 1, size)
    assert_close(jax.jit(ops.fwht)(x), expected(x), 1e-5)


@pytest.mark.parametrize(("dtype", "size"), [(jnp.float16, 64), (jnp.bfloat16, 512)])
def test_narrow_types_round_once(ops, dtype, size):
    x = normal(0, 5, size).astype(dtype)
    y = jax.jit(ops.fwht)(x)
    assert y.dtype == dtype
    np.testing.assert_allclose(
        np.asarray(y, np.float64), expected(x), rtol=0.51 * float(jnp.finfo(dtype).eps), atol=1e-5
    )
