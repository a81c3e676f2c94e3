"""Small runs of one op each, by which a device's kernels are compared with the portable ops on the CPU.

A probe returns the op's results. It raises if a row's bits depend on its place in a tile, or on the rows beside it.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxspec.ops.interface import (
    PAGE_TOKENS,
    CacheFormat,
    DeltaHeads,
    DeltaMemory,
    DeltaWeights,
    ExpertWeights,
    Heads,
    HeadWeights,
    Norm,
    Ops,
    Pages,
    Routing,
    Rows,
)
from jaxspec.ops.matrix import Matrix
from jaxspec.ops.random_weights import random_matrix
from jaxspec.ops.sampler_settings import sampler_row

PROMPT_ROWS = 256
_DEPTH = 34 * PAGE_TOKENS - 3  # Each of attention's 32 splits gets a page, and the round crosses into a new one.
_FEW_EXPERTS = 4


def _normal(seed: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def _rows(start: int, count: int, width: int) -> Rows:
    return Rows(np.array([[0, start, count]], np.int32), width)  # type: ignore[arg-type]


def _last_alone(run: Callable[..., jax.Array], start: int, *operands: np.ndarray) -> np.ndarray:
    """`run` on a full tile. Its last row must come out alike as the first row of a tile, with no other live."""
    tile = len(operands[0])
    together = np.asarray(run(_rows(start, tile, tile), *operands))
    alone = run(_rows(start + tile - 1, 1, tile), *(np.roll(each, 1, axis=0) for each in operands))
    if np.asarray(alone)[0].tobytes() != together[-1].tobytes():
        raise ArithmeticError("a row's result depends on the number of drafts")
    return together


def matmul(type: str, outputs: int, inputs: int, ops: Ops, tile: int) -> list[np.ndarray]:
    weight, x = ops.pack(random_matrix(type, outputs, inputs)), _normal(0, PROMPT_ROWS, inputs)
    norm = Norm(1 + _normal(1, inputs) / 4, None, 1e-5, False)  # type: ignore[arg-type]
    plain = functools.partial(jax.jit(lambda weight, rows, x: ops.linear(x, rows, (weight,))), weight)
    gated = jax.jit(lambda weight, rows, x: ops.linear(x, rows, (weight, weight), norm=norm, activation="swiglu"))
    rounds = [_last_alone(run, 0, x[:tile]) for run in (plain, functools.partial(gated, weight))]
    return [*rounds, plain(_rows(0, PROMPT_ROWS, PROMPT_ROWS), x)]


def experts(types: tuple[str, ...], width: int, inner: int, ops: Ops, tile: int) -> list[np.ndarray]:
    def stack(type: str, rows: int, columns: int) -> Matrix:
        each = (random_matrix(type, rows, columns, seed) for seed in range(_FEW_EXPERTS))
        return Matrix.stack([matrix.padded(ops.row_multiple) for matrix in each])

    shapes = (inner, width), (inner, width), (width, inner)
    weights = ExpertWeights(*(ops.pack(stack(type, *shape)) for type, shape in zip(types, shapes, strict=True)))  # type: ignore[arg-type]
    norm, routing = Norm(np.ones(width, np.float32), None, 1e-5, False), Routing(_FEW_EXPERTS, 2)  # type: ignore[arg-type]
    mix = jax.jit(lambda weights, rows, x, logits: ops.experts(x, rows, norm, logits, weights, routing, "swiglu"))
    return [_last_alone(functools.partial(mix, weights), 0, _normal(0, tile, width), _normal(1, tile, _FEW_EXPERTS))]


def attention(heads: Heads, format: CacheFormat, ops: Ops, tile: int) -> list[np.ndarray]:
    count = (_DEPTH + PROMPT_ROWS) // PAGE_TOKENS + 1
    pages = Pages(ops.new_pool(1, count, heads, format), np.arange(count, dtype=np.int32)[None, ::-1], format)  # type: ignore[arg-type]
    attend = jax.jit(lambda qkv, rows, pages: ops.attention(qkv, rows, pages, jnp.int32(0), heads, None, HeadWeights()))

    def run(rows: Rows, qkv: np.ndarray) -> jax.Array:
        nonlocal pages
        attended, pool = attend(qkv, rows, pages)
        pages = dataclasses.replace(pages, pool=pool)
        return attended

    for start in range(0, _DEPTH, PROMPT_ROWS):
        live = min(PROMPT_ROWS, _DEPTH - start)
        prompt = run(_rows(start, live, PROMPT_ROWS), _normal(start, PROMPT_ROWS, heads.features))[:live]
    return [np.asarray(prompt), _last_alone(run, _DEPTH, _normal(1, tile, heads.features))]


def recurrence(heads: DeltaHeads, ops: Ops, tile: int) -> list[np.ndarray]:
    recorded = heads.channels + 2 * heads.values
    memory = DeltaMemory(ops.new_delta_state(1, 1, heads), jnp.zeros((1, 1, 4 * tile + heads.conv_size, recorded)))
    decay, norm = np.full((2, heads.values), -0.3, np.float32), np.ones(heads.value_size, np.float32)
    weights = DeltaWeights(_normal(0, heads.conv_size, heads.channels) / 2, decay, norm, 1e-6)  # type: ignore[arg-type]
    recur = jax.jit(lambda *operands: ops.delta_rule(*operands, jnp.int32(0), heads, weights))  # type: ignore[call-arg]
    first, second = _normal(1, 2, tile, recorded + heads.values * heads.value_size)
    _, memory = recur(first, _rows(0, tile, tile), memory, np.array([[0, tile]], np.int32))

    def run(rows: Rows, x: np.ndarray) -> jax.Array:
        nonlocal memory
        y, memory = recur(x, rows, memory, np.array([[tile, tile]], np.int32))
        return y

    return [_last_alone(run, tile, second)]


def transform(size: int, ops: Ops, tile: int) -> list[np.ndarray]:
    fwht = jax.jit(ops.fwht)
    return [_last_alone(lambda rows, x: fwht(x), 0, _normal(0, tile, size))]


def sampler(vocabulary: int, ops: Ops, tile: int) -> list[np.ndarray]:
    logits, history = 3 * _normal(0, tile, vocabulary), jnp.arange(2 * tile)[None] % vocabulary
    sample = jax.jit(lambda settings, rows, logits: ops.sample(logits, rows, history, settings)[0])
    filters: list[dict] = [{}, {"top_k": 40, "top_p": 0.9}, {"min_p": 0.05, "repeat_penalty": 1.3}]
    settings = [sampler_row(), *(sampler_row(temperature=1.0, seed=7, **each) for each in filters)]
    return [_last_alone(functools.partial(sample, each[None]), 0, logits) for each in settings]
