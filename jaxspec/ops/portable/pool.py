"""The page pool of the backends that leave its layout to XLA."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from jaxspec.ops.interface import CACHE_BLOCK, PAGE_TOKENS, CacheFormat, Heads, Pages, Rows, SetLive

_HALF_MAX = 65504.0


class PagePool(NamedTuple):
    """Keys, then values. For q4_0, cell j holds the codes of features j and j + size / 2, each plus 8."""

    cells: Shaped[Array, "layers 2 kv_heads pages page_tokens cells"]
    scales: Float[Array, "layers 2 kv_heads pages page_tokens blocks"] | None


def new_pool(layers: int, pages: int, heads: Heads, format: CacheFormat) -> PagePool:
    token = _encode(jnp.zeros(heads.size), format)
    shape = (layers, 2, heads.kv, pages, PAGE_TOKENS)
    cells = jnp.zeros(shape + token.cells.shape, token.cells.dtype)
    return PagePool(cells, None if token.scales is None else jnp.zeros(shape + token.scales.shape, jnp.float16))


def _to_half(x: Array) -> Array:
    return jnp.clip(x, -_HALF_MAX, _HALF_MAX).astype(jnp.float16)


def _encode(x: Array, format: CacheFormat) -> PagePool:
    if not format.quantized:
        return PagePool(_to_half(x) if format.type == "f16" else x, None)
    blocks = x.reshape(*x.shape[:-1], -1, CACHE_BLOCK)
    high, low = blocks.max(-1), -blocks.min(-1)
    # As in Q4_0, the largest magnitude gets the code -8.
    scales = _to_half(jnp.maximum(high, low) / 127 if format.type == "q8_0" else jnp.where(high >= low, -high, low) / 8)
    divisor = jnp.where(scales == 0, jnp.inf, scales.astype(jnp.float32))
    codes = jnp.round(blocks / divisor[..., None]).reshape(x.shape)
    if format.type == "q8_0":
        return PagePool(jnp.clip(codes, -127, 127).astype(jnp.int8), scales)
    first, second = jnp.split((jnp.clip(codes, -8, 7) + 8).astype(jnp.uint8), 2, axis=-1)
    return PagePool(first | second << 4, scales)


def with_written(
    set_live: SetLive,
    pages: Pages,
    layer: Array,
    rows: Rows,
    keys_and_values: Float[Array, "rows 2 kv_heads size"] | None,
) -> Pages:
    if keys_and_values is None:
        return pages
    pool: PagePool = pages.pool
    page = pages.table[rows.slot[:, None], rows.positions // PAGE_TOKENS]
    where = layer, slice(None), slice(None), page, rows.positions % PAGE_TOKENS
    new = _encode(keys_and_values.reshape(-1, rows.width, *keys_and_values.shape[1:]), pages.format)
    scales = None if pool.scales is None or new.scales is None else set_live(pool.scales, where, new.scales, rows.live)
    return dataclasses.replace(pages, pool=PagePool(set_live(pool.cells, where, new.cells, rows.live), scales))


def read(
    pool: PagePool, layer: Array, ids: Int[Array, "spans n"]
) -> Float[Array, "spans n 2 kv_heads page_tokens size"]:
    cells = pool.cells[layer, :, :, ids]
    if pool.scales is None:
        return cells.astype(jnp.float32)
    if cells.dtype == jnp.uint8:
        cells = jnp.concatenate([cells & 15, cells >> 4], axis=-1).astype(jnp.int8) - 8
    return cells * jnp.repeat(pool.scales[layer, :, :, ids].astype(jnp.float32), CACHE_BLOCK, axis=-1)
