"""Attention over the live pages of a cache, read as they are stored.

A program takes some queries that share a key head. In a round, page p of a slot falls to split p % 32 whatever the
rows are, and a page that a query does not see leaves its sums exactly as they were. So rows do not affect each other.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton
from jaxtyping import Array, Float, Int, Shaped

_SPLITS = 32
_WIDEST_SPLIT_SPAN = 16  # Prefill has programs enough without splitting.
_SCALED_FEATURES = 32
_NO_SCORE = -1e30
_HALF_MAX = 65504.0

Cells = Shaped[Array, "layers 2 kv_heads pages page_tokens cells"]


def _piece_size(cells: Cells) -> int:
    """Features in one product: a power of two that divides the head, and lies within one scale's block."""
    count = cells.shape[-1]
    return min(count & -count, _SCALED_FEATURES if cells.dtype.itemsize == 1 else 128)


def why_not_attend(cells: Cells) -> str | None:
    if _piece_size(cells) < 16:
        return "the attention kernel needs a head size that is a multiple of 16"
    if cells.dtype.itemsize == 1 and 2**31 <= cells.size <= 2**32:
        return "Pallas cannot address a quantised cache of between 2 and 4 GiB (change --context)"
    return None


def _read(cells: Any, scales: Any, page: tuple[Any, ...], first: int) -> Float[Array, "page_tokens piece"]:
    """Features from `first` on. In q4_0, the second half of a head lies in the high nibbles."""
    count = cells.shape[-1]
    values = cells[*page, :, pl.ds(first % count, _piece_size(cells))]
    if scales is None:
        return values
    codes, zero = (
        (values >> first // count * 4 & 15, 8) if values.dtype == jnp.uint8 else (values.view(jnp.uint8) ^ 128, 128)
    )
    # These bits are the float16 1024 + code, which spares a slow conversion.
    halves = lax.bitcast_convert_type(codes.astype(jnp.int16) | 0x6400, jnp.float16) - (1024 + zero)
    limit = _HALF_MAX / zero
    return halves * jnp.clip(scales[*page, :, first // _SCALED_FEATURES], -limit, limit)[:, None]


def _dot(a: Array, b: Array, b_axis: int) -> Array:
    precision = "highest" if b.dtype == jnp.float32 else None
    return lax.dot_general(a, b, (((1,), (b_axis,)), ((), ())), precision, jnp.float32)


def paged_attention(*refs: Any, group: int, window: int, splits: int, kv_heads: int) -> None:
    queries, spans, table, layer, cells, scales, outputs, peaks, totals = refs
    (count, size), piece, page_tokens = queries.shape, _piece_size(cells), cells.shape[-2]
    span, head = lax.div(pl.program_id(2), kv_heads), lax.rem(pl.program_id(2), kv_heads)
    split, first_query = pl.program_id(0), pl.program_id(1) * count
    slot, start, live = (spans[span, column] for column in range(3))
    positions = start + lax.div(first_query + jnp.arange(count), group)

    first_row, end_row = lax.div(first_query, group), jnp.minimum(lax.div(first_query + count - 1, group) + 1, live)
    first_page = lax.div(jnp.maximum(start + first_row - window + 1, 0), page_tokens) if window else 0
    end_page = jnp.where(first_row < end_row, lax.div(start + end_row + page_tokens - 1, page_tokens), 0)
    features = range(0, size, piece)
    query_pieces, layer = [queries[:, pl.ds(first, piece)] for first in features], layer[0]

    def add_page(turn: Array, sums: Any) -> Any:
        peak, total, weighted = sums
        number = turn * splits + split
        keys, values = ((layer, kind, head, table[slot, number]) for kind in range(2))
        products = (
            _dot(q, _read(cells, scales, keys, first), 1) for q, first in zip(query_pieces, features, strict=True)
        )
        back = positions[:, None] - (number * page_tokens + jnp.arange(page_tokens))[None]
        seen = (back >= 0) & (back < window) if window else back >= 0
        scores = jnp.where(seen, functools.reduce(jnp.add, products), -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(1))
        weights, fade = jnp.exp(scores - new_peak[:, None]), jnp.exp(peak - new_peak)
        weighted = [
            old * fade[:, None] + _dot(weights.astype(queries.dtype), _read(cells, scales, values, first), 0)
            for old, first in zip(weighted, features, strict=True)
        ]
        return new_peak, total * fade + weights.sum(1), weighted

    first_turn, end_turn = (lax.div(page - split + splits - 1, splits) for page in (first_page, end_page))
    empty = jnp.full(count, _NO_SCORE, jnp.float32), jnp.zeros(count), [jnp.zeros((count, piece)) for _ in features]
    peaks[...], totals[...], weighted = lax.fori_loop(first_turn, end_turn, add_page, empty)
    for first, part in zip(features, weighted, strict=True):
        outputs[:, pl.ds(first, piece)] = part


@functools.partial(jax.jit, static_argnames=("window", "interpret"))
def attend(
    queries: Float[Array, "spans width kv_heads group size"],
    spans: Int[Array, "spans 3"],
    table: Int[Array, "slots pages_per_slot"],
    layer: Int[Array, ""],
    cells: Cells,
    scales: Float[Array, "layers 2 kv_heads pages page_tokens blocks"] | None,
    sinks: Float[Array, " heads"] | None,
    *,
    window: int,
    interpret: bool,
) -> Float[Array, "spans width kv_heads group size"]:
    """Each span is a slot, a first position and a count of live rows. Queries are already scaled."""
    span_count, width, kv_heads, group, size = queries.shape
    splits = _SPLITS if width <= _WIDEST_SPLIT_SPAN else 1
    if cells.dtype == jnp.float32:  # Exact products take no tensor cores, and many registers.
        count = 16
    else:
        count = max(16, min(pl.next_power_of_2(width * group), 64 if size <= 128 else 32))
        queries = jnp.clip(queries, -_HALF_MAX, _HALF_MAX).astype(jnp.float16)
    lines = queries.swapaxes(1, 2).reshape(span_count * kv_heads, width * group, size)
    lines = jnp.pad(lines, ((0, 0), (0, -width * group % count), (0, 0)))

    operands = (spans, table, jnp.reshape(layer, 1), cells, scales)
    per_query = pl.BlockSpec((None, None, count), lambda split, i, head: (split, head, i))
    shapes = [(splits, *lines.shape), (splits, *lines.shape[:2]), (splits, *lines.shape[:2])]
    outputs, peaks, totals = pl.pallas_call(
        functools.partial(paged_attention, group=group, window=window, splits=splits, kv_heads=kv_heads),
        [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        grid=(splits, lines.shape[1] // count, len(lines)),
        in_specs=[
            pl.BlockSpec((None, count, size), lambda split, i, head: (head, i, 0)),
            *(None if operand is None else pl.BlockSpec() for operand in operands),
        ],
        out_specs=[
            pl.BlockSpec((None, None, count, size), lambda split, i, head: (split, head, i, 0)),
            per_query,
            per_query,
        ],
        compiler_params=pltriton.CompilerParams(
            num_warps=4 if cells.dtype == jnp.float32 else count // 16, num_stages=2
        ),
        interpret=interpret,
    )(lines, *operands)

    def by_row(x: Array) -> Array:
        return x[:, :, : width * group].reshape(splits, span_count, kv_heads, width, group, -1).swapaxes(2, 3)

    return _merge(
        by_row(outputs), by_row(peaks), by_row(totals), None if sinks is None else sinks.reshape(kv_heads, group, 1)
    )


def _merge(outputs: Array, peaks: Array, totals: Array, sinks: Array | None) -> Array:
    peak = peaks.max(0) if sinks is None else jnp.maximum(peaks.max(0), sinks)
    fades = jnp.exp(peaks - peak)
    total = (totals * fades).sum(0) + (0 if sinks is None else jnp.exp(sinks - peak))
    return (outputs * fades).sum(0) / jnp.maximum(
        total, 1.0
    )  # The peak's own weight is 1, so only dead rows have less.
