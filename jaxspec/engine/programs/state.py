"""What every program works on: the modules, the state on the device, and that state's size."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int, UInt16

from jaxspec.drafters.interface import Drafter, DrafterState, Texts
from jaxspec.models.cache import Cache
from jaxspec.models.layers.base import Stream
from jaxspec.models.modules import ModuleList
from jaxspec.models.target import Target
from jaxspec.ops.interface import PAGE_TOKENS, CacheFormat, Rows
from jaxspec.ops.sampler_settings import SAMPLER_WORDS

WIDEST_DRAFT = 16  # Where dead rows are skipped, one round of this length serves every shorter one.
# The bits of bfloat16, since XLA's CPU backend would widen a whole array of that type to update a part of it.
Recorded = UInt16[Array, "*rounds rows boundaries+1 width"]


class Speculator(nnx.Module):
    """A target and its drafters, in the order in which they are asked. Its passes return the `recorded` boundaries."""

    def __init__(self, target: Target, drafters: Sequence[Drafter], recorded: tuple[int, ...] = ()) -> None:
        self.target, self.drafters, self.recorded = target, ModuleList(drafters), recorded

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(sorted({boundary for drafter in self.drafters for boundary in drafter.taps}))

    @property
    def streams(self) -> tuple[int, ...]:
        """The boundaries at which a pass keeps the residual stream, for the drafters and for a recording."""
        return tuple(sorted({*self.taps, *self.recorded, len(self.target.blocks)})) if self.recorded else self.taps


class EngineState(NamedTuple):
    """All that an engine keeps on the device between calls."""

    texts: Texts
    cache: Cache
    drafters: tuple[DrafterState, ...]
    allowance: Int[Array, " slots"]  # The most drafts a round.
    # While recording, a call leaves the states of its kept rows here, and the host takes them out before the next.
    recorded: Recorded | None = None
    # Room for a batch's widest round. As a temporary of over 32 MB, malloc would map it anew for each call.
    logits: Float[Array, "rows vocabulary"] | None = None
    shifts: Int[Array, " slots"] | None = None  # What images have moved each text's later positions by.


@dataclasses.dataclass(frozen=True)
class Capacity:
    """The size of a state."""

    context: int
    format: CacheFormat = CacheFormat()  # noqa: RUF009  (immutable)
    stop_count: int = 1
    slots: int = 1
    pool_tokens: int = 0  # Of all slots together; at least one context.
    prefixes: int = 2  # Entries of the prefix cache.

    @property
    def pages(self) -> int:
        return -(-max(self.pool_tokens, self.context) // PAGE_TOKENS)


def new_state(speculator: Speculator, capacity: Capacity) -> EngineState:
    slots, context = capacity.slots, capacity.context
    format, zeros = dataclasses.replace(capacity.format, pool_pages=capacity.pages), jnp.zeros(slots, jnp.int32)
    tokens, stop_ids = (jnp.zeros((slots, size), jnp.int32) for size in (context, capacity.stop_count))
    texts = Texts(tokens, zeros, zeros, stop_ids, jnp.zeros((slots, SAMPLER_WORDS), jnp.uint32))
    drafters = tuple(drafter.new_state(slots, context, format) for drafter in speculator.drafters)
    target, logits = speculator.target, None
    if slots > 1 and drafters and target.ops.skips_dead_rows:
        logits = target.ops.reserve(
            jax.ShapeDtypeStruct((slots * (WIDEST_DRAFT + 1), target.vocabulary_size), "float32")
        )
    shifts = zeros if target.has_grid_positions else None
    return EngineState(texts, target.new_cache(slots, context, format), drafters, zeros, logits=logits, shifts=shifts)


def empty_recording(speculator: Speculator, rounds: int, rows: int) -> Recorded | None:
    shape = rounds, rows, len(speculator.recorded) + 1, speculator.target.width
    return jnp.zeros(shape, jnp.uint16) if speculator.recorded else None


def recorded_states(speculator: Speculator, streams: dict[int, Stream], kept: Rows) -> Recorded | None:
    if not speculator.recorded:
        return None
    target = speculator.target
    # With the logits' scale in it, this times the output layer is the target's logits, before any cap.
    final = target.logit_scale * target.ops.norm(streams[len(target.blocks)], kept, target.final_norm())
    states = jnp.stack([*(streams[boundary] for boundary in speculator.recorded), final], axis=1)
    return jax.lax.bitcast_convert_type(states.astype(jnp.bfloat16), jnp.uint16)
