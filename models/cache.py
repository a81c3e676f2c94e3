"""What a target remembers between passes: pages for full attention, a ring for windows, and recurrent state.

A pass may start at position 0, or anywhere from `Cache.floor` to the end of what was written. Starting before that
end is how rejected drafts are dropped, so no kind needs a copy to roll back.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxspec.errors import InputError, named
from jaxspec.ops.interface import (
    CACHE_BLOCK,
    PAGE_TOKENS,
    CacheFormat,
    ConvShape,
    DeltaHeads,
    DeltaMemory,
    Heads,
    Ops,
    Pages,
    Rows,
    static,
)
from jaxspec.ops.scatter import set_integers

WIDEST_PASS = 256  # Rows a span, on a model with a ring.
WIDEST_IMAGE = WIDEST_PASS + PAGE_TOKENS  # Rows of an image that must be read at once. A ring has a page to spare.
REWIND_TOKENS = 64  # How far a recurrent state may lag behind the last pass: the longest draft.

CacheKind = Literal["pages", "ring", "recurrent"]
_NO_HEADS = Heads(1, 1, CACHE_BLOCK, 1.0)  # Of the empty pool of a model with no layer of full attention.


def _new_pages(ops: Ops, layers: int, heads: Heads, slots: int, context: int, held: int, format: CacheFormat) -> Pages:
    """Each slot has pages for `held` positions, which later positions use again."""
    if format.quantized and heads.size % CACHE_BLOCK:
        raise InputError(
            f"{named('kv_type', format.type)} rotates and packs heads in blocks of {CACHE_BLOCK}, and this model's "
            f"head size is {heads.size}. Use {named('kv_type', 'f16')}."
        )
    logical, physical = -(-context // PAGE_TOKENS), -(-min(held, context) // PAGE_TOKENS)
    if format.pool_pages:  # The host fills the table.
        pool = ops.new_pool(layers, format.pool_pages, heads, format)
        return Pages(pool, jnp.zeros((slots, logical), jnp.int32), format)
    table = jnp.arange(slots * physical, dtype=jnp.int32).reshape(slots, physical)
    table = table if physical == logical else table[:, jnp.arange(logical) % physical]
    return Pages(ops.new_pool(layers, slots * physical, heads, format), table, format)


def _set_live(by_slot: Int[Array, " slots"], rows: Rows, values: Int[Array, " spans"]) -> Int[Array, " slots"]:
    return set_integers(by_slot, (rows.slot,), values, rows.count > 0)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Ring:
    """The pages of the windowed layers. They hold a window and the widest pass, whatever the context."""

    pages: Pages
    floor: Int[Array, " slots"]  # A pass that started below this would look at overwritten positions.
    held: int = static()  # Positions, at least.

    @classmethod
    def empty(cls, ops: Ops, layers: int, heads: Heads, slots: int, context: int, format: CacheFormat) -> "Ring":
        held, format = heads.window + WIDEST_PASS + PAGE_TOKENS, dataclasses.replace(format, pool_pages=0)
        return cls(_new_pages(ops, layers, heads, slots, context, held, format), jnp.zeros(slots, jnp.int32), held)

    def after(self, rows: Rows) -> "Ring":
        if rows.width > WIDEST_IMAGE:
            raise ValueError(
                f"A pass over a sliding window takes at most {WIDEST_IMAGE} rows a span, not {rows.width}."
            )
        floor, end = jnp.where(rows.start > 0, self.floor[rows.slot], 0), rows.start + rows.count
        floor = jnp.maximum(floor, jnp.where(end > self.held, end - WIDEST_PASS, 0))
        return dataclasses.replace(self, floor=_set_live(self.floor, rows, floor))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Recurrent:
    """DeltaNet's state. It lags behind the text, and a journal holds the inputs of the positions since.

    A pass replays the journal up to its own start. On the way it stores the state at the last committed position, so
    the state never sees a row that may yet be rejected, and is read and written once a pass.

    A layer that is only a convolution has a journal and no state.
    """

    memory: DeltaMemory
    floor: Int[Array, " slots"]  # The stored state covers the positions below this.
    committed: Int[Array, " slots"]

    @classmethod
    def empty(cls, ops: Ops, layers: int, heads: DeltaHeads | ConvShape, slots: int) -> "Recurrent":
        state: Any = None
        recorded = heads.channels
        if isinstance(heads, DeltaHeads):
            state, recorded = ops.new_delta_state(layers, slots, heads), recorded + 2 * heads.values
        memory = DeltaMemory(state, jnp.zeros((layers, slots, REWIND_TOKENS + heads.conv_size - 1, recorded)))
        return cls(memory, jnp.zeros(slots, jnp.int32), jnp.zeros(slots, jnp.int32))

    def advance(self, rows: Rows) -> Int[Array, "spans 2"]:
        """Where each span's state stands before this pass, and where it is to stand after."""
        before = jnp.clip(self.floor[rows.slot], rows.start - REWIND_TOKENS, rows.start)
        certain = jnp.maximum(jnp.minimum(self.committed[rows.slot], rows.start), before)
        return jnp.stack([before, jnp.maximum(certain, rows.start + rows.count - REWIND_TOKENS)], axis=1)

    def after(self, rows: Rows) -> "Recurrent":
        reached = self.advance(rows)[:, 1]
        return Recurrent(self.memory, _set_live(self.floor, rows, reached), _set_live(self.committed, rows, reached))

    def commit(self, kept: Rows) -> "Recurrent":
        return Recurrent(self.memory, self.floor, _set_live(self.committed, kept, kept.start + kept.count))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class View:
    """How images change attention in one pass."""

    shifts: Int[Array, " slots"] | None = None  # What RoPE adds to each slot's positions.
    places: Int[Array, "rows 3"] | None = None  # Or else each row's time, line and column, in a pass of one span
    start: Int[Array, ""] | None = None  # from this position.
    sees_ahead: tuple[CacheKind, ...] = dataclasses.field(default=(), metadata={"static": True})


class Snapshot(NamedTuple):
    """The parts of a cache that later passes overwrite."""

    ring: Ring | None
    recurrent: Recurrent | None

    @property
    def floor(self) -> Int[Array, " slots"] | None:
        floors = [part.floor for part in self if part is not None]
        return jnp.stack(floors).max(0) if floors else None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Cache:
    """A model's KV cache and recurrent state, for all slots."""

    pages: Pages
    ring: Ring | None = None
    recurrent: Recurrent | None = None
    view: View | None = None  # Only within a pass.

    def seen_with(self, view: View | None) -> "Cache":
        return dataclasses.replace(self, view=view)

    @classmethod
    def empty(cls, ops: Ops, layers: int, heads: Heads, slots: int, context: int, format: CacheFormat) -> "Cache":
        """For layers of full attention alone."""
        return cls(_new_pages(ops, layers, heads, slots, context, context, format))

    @classmethod
    def for_layers(
        cls, ops: Ops, layers: Mapping[CacheKind, Sequence[Any]], slots: int, context: int, format: CacheFormat
    ) -> "Cache":
        """`layers` has the heads of each layer, by its kind of cache. Layers of one kind have the same heads."""
        full, windowed, recurrent = (layers.get(kind, ()) for kind in get_args(CacheKind))
        return cls(
            _new_pages(ops, len(full), full[0] if full else _NO_HEADS, slots, context, context, format),
            Ring.empty(ops, len(windowed), windowed[0], slots, context, format) if windowed else None,
            Recurrent.empty(ops, len(recurrent), recurrent[0], slots) if recurrent else None,
        )

    @property
    def floor(self) -> Int[Array, " slots"] | None:
        """The earliest position, other than 0, at which a pass may start. None where any will do."""
        return self.snapshot().floor

    def pages_for(self, heads: Heads) -> Pages:
        return self.ring.pages if self.ring and heads.window else self.pages

    def with_pages(self, heads: Heads, pages: Pages) -> "Cache":
        if self.ring and heads.window:
            return dataclasses.replace(self, ring=dataclasses.replace(self.ring, pages=pages))
        return dataclasses.replace(self, pages=pages)

    def recurrent_for(self, rows: Rows) -> tuple[Any, Any]:
        """The `memory` and `advance` of `Ops.delta_rule`. A pass over whole sequences has neither."""
        return (self.recurrent.memory, self.recurrent.advance(rows)) if self.recurrent else (None, None)

    def with_recurrent(self, memory: DeltaMemory) -> "Cache":
        return dataclasses.replace(
            self, recurrent=self.recurrent and dataclasses.replace(self.recurrent, memory=memory)
        )

    def after(self, rows: Rows) -> "Cache":
        """Notes that every layer has run these rows."""
        ring, recurrent = self.ring and self.ring.after(rows), self.recurrent and self.recurrent.after(rows)
        return Cache(self.pages, ring, recurrent, self.view)

    def commit(self, kept: Rows) -> "Cache":
        """Promises that the text will keep everything up to the end of these rows.

        Pages and rings need no work: no row sees a later position, and the next pass overwrites what was rejected.
        """
        return dataclasses.replace(self, recurrent=self.recurrent.commit(kept)) if self.recurrent else self

    def snapshot(self) -> Snapshot:
        """Shares the cache's arrays. Pages stay valid by themselves."""
        return Snapshot(self.ring, self.recurrent)


NO_CACHE = Cache(Pages(None, None, CacheFormat("f32")))  # type: ignore[arg-type]  # For passes over whole sequences.
