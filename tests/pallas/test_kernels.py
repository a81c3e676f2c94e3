"""The kernels that the op suite does not reach on a CPU: those for TPUs, and a GPU's for large sizes and rare cases."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxspec.ops import probes
from jaxspec.ops.interface import CacheFormat, Heads, HeadWeights, Norm, Pages
from jaxspec.ops.pallas import TpuOps, TritonOps
from jaxspec.ops.portable import PortableOps
from jaxspec.ops.sampler_settings import sampler_row
from jaxspec.ops.selection import choose_ops
from jaxspec.pallas_kernels import gpu
from jaxspec.pallas_kernels.decoding import compute_half
from jaxspec.pallas_kernels.gpu import attention
from jaxspec.pallas_kernels.layout import FORMATS, Layout
from tests.support.op_references import activate, assert_close, make_rows, normal, normalize, rotate
from tests.support.weights import PACKED_TYPES, exact_values, random_matrix

TPU = TpuOps(interpret=jax.default_backend() != "tpu")
GPU = choose_ops("pallas", jax.default_backend())
slow = pytest.mark.oracle


def every_type(*by_default):
    return [type if type in by_default else pytest.param(type, marks=pytest.mark.oracle) for type in PACKED_TYPES]


def odd_matrix(type, rows):
    return random_matrix(type, rows, 512 if FORMATS[type].scale_bits else 416)


@pytest.mark.parametrize("type", every_type("Q5_1"))
def test_dequantize(type):
    matrix = odd_matrix(type, 70)
    values = gpu.dequantize(
        Layout(type, matrix.columns), TritonOps().pack(matrix).arrays, interpret=jax.default_backend() != "gpu"
    )
    assert_close(values[:70], exact_values(matrix), 2e-6)


@pytest.mark.parametrize("type", every_type("Q5_0", "Q4_K"))
def test_tpu_matmul_past_a_block_in_both_directions(type):
    matrix = odd_matrix(type, 1030)
    x = normal(0, 259, matrix.columns)
    assert_close(jax.jit(TPU.matmul)(x, TPU.pack(matrix)), x @ exact_values(matrix).T, 0.02)


@pytest.mark.parametrize(("rows", "size"), [(3, 1), (33, 64), (5, 128), (270, 512), (2, 2048)])
def test_tpu_fwht(rows, size):
    x = normal(0, rows, size)
    assert_close(TPU.fwht(x), rotate(x, size), 1e-5)


def test_every_finite_half_without_float16():
    bits = np.arange(2**16, dtype=np.uint16)
    bits = bits[np.isfinite(bits.view(np.float16))]
    np.testing.assert_array_equal(jax.jit(compute_half)(jnp.int32(bits)), bits.view(np.float16))


@pytest.mark.parametrize(
    ("activation", "centered", "rows"),
    [("swiglu", False, 5), *(pytest.param(*case, marks=slow) for case in [("geglu", False, 70), ("swiglu", True, 16)])],
)
def test_gate_and_up_in_one_kernel(activation, centered, rows):
    matrices = [random_matrix("Q4_0", 12300, 96, seed) for seed in range(2)]
    x, norm = 30 * normal(0, rows, 96) + 9, Norm(1 + 0.2 * normal(1, 96), None, 50.0, centered)

    def run(x, segments):
        return GPU.linear(x, make_rows(rows, [rows]), segments, norm=norm, activation=activation)

    operands = x, tuple(map(GPU.pack, matrices))
    expected = activate(normalize(x, *norm) @ np.concatenate([exact_values(each) for each in matrices]).T, activation)
    errors = np.linalg.norm(jax.jit(run)(*operands) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    assert errors.max() < 0.008
    assert "gated_matmul" in str(jax.make_jaxpr(run)(*operands))


@slow
@pytest.mark.parametrize("sight", [{}, {"window": 20}, {"window": 20, "window_from_start": True}], ids=str)
def test_attention_of_a_block_that_sees_itself(sight):
    heads, format = Heads(4, 2, 32, 0.3, sees_span=True, **sight), CacheFormat("f32")
    table, rows = jnp.arange(12).reshape(2, 6), make_rows(16, [16, 5], [150, 30])
    pool = GPU.new_pool(1, 12, heads, format)
    pages = Pages(pool._replace(cells=normal(0, *pool.cells.shape)), table, format)
    operands = normal(1, 32, heads.features), rows, pages, jnp.int32(0)
    (ours, our_pool), (expected, pool) = (
        jax.jit(lambda *given, ops=ops: ops.attention(*given, heads, None, HeadWeights()))(*operands)
        for ops in (GPU, PortableOps())
    )
    assert_close(ours[:21], expected[:21], 1e-5)
    np.testing.assert_array_equal(our_pool.cells, pool.cells)


def test_the_sampler_draws_the_portable_ones_tokens_from_a_large_vocabulary():
    """Rows are peaked, flat, and with their best logits all in one lane of the kernel."""
    logits = normal(0, 6, 30_000) * np.float32([4, 4, 0.1, 0.1, 1, 1])[:, None]
    logits[4:, ::4096] += 9
    rows, history = make_rows(6, [6]), np.zeros((1, 8), np.int32)
    ours, theirs = (jax.jit(ops.sample) for ops in (GPU, PortableOps()))
    filters = {}, {"top_k": 6}, {"top_k": 900}, {"top_p": 0.6}, {"top_k": 5000, "top_p": 0.3}, {"min_p": 0.2}
    for seed, changes in enumerate([{"temperature": 0}, *filters, *filters, {"presence_penalty": 2}]):
        operands = logits, rows, history, sampler_row(**{"temperature": 1.3, "seed": seed} | changes)[None]
        (tokens, margins), (expected_tokens, expected_margins) = ours(*operands), theirs(*operands)
        np.testing.assert_array_equal(tokens, expected_tokens)
        np.testing.assert_allclose(margins, expected_margins, atol=1e-4)


@slow
@pytest.mark.parametrize("cache", ["f16", "q8_0"])
def test_attention_with_the_splits_that_a_gpu_gets(cache, monkeypatch):
    monkeypatch.setattr(attention, "_INTERPRETED_SPLITS", attention._SPLITS)
    jax.clear_caches()
    run = functools.partial(probes.attention, Heads(4, 2, 64, 0.125), CacheFormat(cache))
    for ours, expected in zip(run(GPU, GPU.tile), run(PortableOps(), GPU.tile), strict=True):
        assert_close(ours, expected, 0.03)
    jax.clear_caches()
