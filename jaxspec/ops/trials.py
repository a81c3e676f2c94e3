"""Small programs that a GPU must get right before it is trusted with a model.

A driver may be too old for a route, or a card too new. Only the compiler and the card can tell.
"""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.errors import is_exhaustion, notices
from jaxspec.ops.portable import PortableOps
from jaxspec.ops.random_weights import random_matrix
from jaxspec.pallas_kernels.routes import Card

_GRAPHS = "xla_gpu_enable_command_buffer"
_IN_GRAPHS = "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE"
MOST_ERROR = 0.03


def compiler_options(platform: str) -> dict[str, Any]:
    """For the step's programs on `cuda` or `rocm`. Any of them that XLA_FLAGS sets is left as it is."""
    # Timing kernels to choose among them could give each draft length its own rounding, and so its own text.
    # Float matmuls then go to the vendor's library, which chooses by shape.
    options: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
    if platform == "cuda":  # Outside a CUDA graph, each turn of a drafter's loop would wait for the host.
        options[_GRAPHS] = _IN_GRAPHS
    return {name: value for name, value in options.items() if name not in os.environ.get("XLA_FLAGS", "")}


@functools.cache
def working_options(device: jax.Device) -> dict[str, Any]:
    """Those of the `compiler_options` that this GPU can take."""
    options = compiler_options("cuda" if Card.of(device).capability else "rocm")
    if _GRAPHS in options and (cause := failure_of(functools.partial(_run_loops, options), device)):
        notices.warning("Drafters will wait for the host at each token: loops do not run in a CUDA graph (%s).", cause)
        del options[_GRAPHS]
    return options


@functools.cache
def why_matmul_fails(ops: PortableOps, device: jax.Device) -> str | None:
    return failure_of(functools.partial(_multiply, ops), device)


def failure_of(trial: Callable[[], None], device: jax.Device) -> str | None:
    def run() -> None:
        with jax.default_device(device):
            trial()

    with ThreadPoolExecutor(1) as thread:  # The caller may be inside `jit`, where nothing would run.
        error = thread.submit(run).exception()  # Each stage of each compiler has errors of its own.
    if error is None:
        return None
    if is_exhaustion(error):  # That says nothing of the kernel.
        raise error
    return str(error).strip().partition("\n")[0][:160].rstrip(".") or type(error).__name__


def _multiply(ops: PortableOps) -> None:
    matrix, x = random_matrix("Q4_K", 64, 256), np.random.default_rng(0).standard_normal((16, 256), np.float32)
    expected = x @ matrix.values().T
    error = np.linalg.norm(jax.jit(ops.matmul)(x, ops.pack(matrix)) - expected) / np.linalg.norm(expected)
    if not error < MOST_ERROR:
        raise ArithmeticError(f"a trial product is off by {error:.0%}")


def _run_loops(options: dict[str, Any]) -> None:
    """A branch within a loop, as drafters have. The second call updates the graph that the first has recorded."""

    def turn(_: Any, x: jax.Array) -> jax.Array:
        return jax.lax.cond(x[0] % 2 == 0, lambda: x.at[x[0] % 3].add(1), lambda: jnp.flip(x) + 2)

    def loop(turns: Any, x: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, turns, turn, x)

    in_graph, x = jax.jit(loop, compiler_options=options | {"xla_gpu_graph_min_graph_size": 1}), np.arange(3)
    for turns, expected in ((1, [1, 1, 2]), (3, [4, 4, 3]), (0, [0, 1, 2]), (2, [4, 3, 3])):
        if in_graph(turns, x).tolist() != expected:
            raise ArithmeticError("a trial loop gave a wrong result")
