"""The gated convolution of `Ops.short_conv`."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.ops.interface import Rows, SetLive

Journal = Float[Array, "layers slots positions channels"]


def convolve(
    x: Float[Array, "spans width 3*channels"],
    earlier: Float[Array, "spans conv_size-1 channels"],
    weights: Float[Array, "conv_size channels"],
) -> Float[Array, "rows channels"]:
    """`earlier` has the gated inputs of the positions just before each span."""
    padded, output_gate = jnp.concatenate([earlier, _gated_inputs(x)], axis=1), jnp.split(x, 3, axis=2)[1]
    mixed = sum(weight * padded[:, tap : tap + x.shape[1]] for tap, weight in enumerate(weights))
    return (output_gate * mixed).reshape(-1, weights.shape[1])


def _gated_inputs(x: Float[Array, "spans width 3*channels"]) -> Float[Array, "spans width channels"]:
    input_gate, _, inputs = jnp.split(x, 3, axis=2)
    return input_gate * inputs


def run(
    set_live: SetLive,
    x: Float[Array, "rows 3*channels"],
    rows: Rows,
    journal: Journal,
    layer: Int[Array, ""],
    weights: Float[Array, "conv_size channels"],
) -> tuple[Float[Array, "rows channels"], Journal]:
    length, slots, by_span = journal.shape[2], rows.slot[:, None], x.reshape(*rows.live.shape, -1)
    is_kept = rows.live & (rows.positions >= (rows.start + rows.count - length)[:, None])
    written = set_live(journal, (layer, slots, rows.positions % length), _gated_inputs(by_span), is_kept)
    # XLA copies a journal that is read as it was. Only a wide pass overwrites what it needs.
    source = written if rows.width + len(weights) - 1 <= length else journal
    before = rows.start[:, None] + jnp.arange(1 - len(weights), 0)
    earlier = jnp.where(before[..., None] >= 0, source[layer, slots, before % length], 0)
    return convolve(by_span, earlier, weights), written
