"""The unroll and its loss. Logits exist for one chunk of positions at a time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxspec.drafters.eagle3 import Eagle3
from jaxspec.models.cache import Cache
from jaxspec.models.ops.interface import Rows
from jaxspec.training.batches import Batch
from jaxspec.training.ops import TrainingOps, unrolled_pages

_CHUNK = 128
_STEP_DECAY = 0.7
_TEACHER_TEMPERATURE = 0.7
_BLEND_SHARPNESS = 3.0


class Vocabulary(NamedTuple):
    """The draft vocabulary, and its rows of both output layers. They are not trained."""

    ids: Int[Array, " rows"]
    teacher: Float[Array, "rows width"]
    student: Float[Array, "rows width"]


def unroll(head: Eagle3, batch: Batch, steps: int) -> Float[Array, "steps sequences length width"]:
    """The input of the head's output layer. Each step is shifted, so that all guess what the target did at that row."""
    count, length = batch.documents.shape
    cache, outputs = Cache(unrolled_pages(jnp.asarray(batch.documents))), []
    for step in range(steps):
        rows = Rows.of(jnp.arange(count), jnp.full(count, step), jnp.full(count, length), length)
        if not step:
            assert head.fusion is not None
            states = head.fusion(jnp.asarray(batch.taps, jnp.float32).reshape(rows.size, -1), rows)
        embedded = jnp.roll(batch.embedded, -step - 1, axis=1).reshape(rows.size, -1).astype(jnp.float32)
        normed, states, cache = head(embedded, states, rows, cache)
        outputs.append(jnp.roll(normed.reshape(count, length, -1), step + 1, axis=1))
    return jnp.stack(outputs)


def _valid(batch: Batch, steps: int) -> Bool[Array, "steps sequences length"]:
    """Where a step's guess started in the same document."""
    documents, positions = batch.documents, jnp.arange(batch.documents.shape[1])
    starts = [(jnp.roll(documents, step + 1, axis=1) == documents) & (positions > step) for step in range(steps)]
    return jnp.stack(starts) & batch.has_next


def _chunks(x: Array, axis: int) -> Array:
    return jnp.moveaxis(x.reshape(*x.shape[:axis], -1, _CHUNK, *x.shape[axis + 1 :]), axis, 0)


def _joined(chunks: Array, axis: int) -> Array:
    x = jnp.moveaxis(chunks, 0, axis)
    return x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :])


def _losses(student: Array, teacher: Array, kind: str) -> Array:
    """`acceptance` moves from the KL divergence to the share of drafts rejected as that falls (arXiv 2602.23881)."""
    log_p, log_q = (
        jax.nn.log_softmax(teacher / _TEACHER_TEMPERATURE),
        jax.nn.log_softmax(student / _TEACHER_TEMPERATURE),
    )
    p = jnp.exp(log_p)
    divergence = jnp.sum(p * (log_p - log_q), axis=-1)
    if kind == "kl":
        return divergence
    accepted = jnp.minimum(p, jnp.exp(log_q)).sum(-1)
    blend = jnp.exp(-_BLEND_SHARPNESS * jax.lax.stop_gradient(accepted))
    return blend * divergence + (1 - blend) * (1 - accepted)


def loss_of(head: Eagle3, vocabulary: Vocabulary, batch: Batch, steps: int, kind: str) -> Float[Array, ""]:
    ops, outputs = head.ops, unroll(head, batch, steps)
    assert isinstance(ops, TrainingOps)
    weights = _valid(batch, steps) * (_STEP_DECAY ** jnp.arange(steps))[:, None, None]
    weights /= jnp.maximum(weights.sum(), 1)

    def chunk_loss(outputs: Array, final: Array, weights: Array) -> Array:
        teacher = ops.product("btw,vw->btv", final, vocabulary.teacher)
        return jnp.sum(weights * _losses(ops.product("sbtw,vw->sbtv", outputs, vocabulary.student), teacher, kind))

    # Each chunk's gradient is taken at once, so that its logits are neither kept nor computed twice.
    fixed = jax.lax.stop_gradient(outputs)
    pieces = _chunks(fixed, 2), _chunks(jnp.asarray(batch.final), 1), _chunks(weights, 2)
    losses, gradients = jax.lax.map(lambda piece: jax.value_and_grad(chunk_loss)(*piece), pieces)
    return losses.sum() + jnp.sum((outputs - fixed) * _joined(gradients, 2))


def count_hits(head: Eagle3, vocabulary: Vocabulary, batch: Batch, steps: int) -> Float[Array, " 1+steps"]:
    """The answer tokens at which a draft could start, then how many greedy drafts survive each position."""
    ops = head.ops
    assert isinstance(ops, TrainingOps)

    def agree(piece: tuple[Array, Array]) -> Array:
        guesses = ops.product("sbtw,vw->sbtv", piece[0], vocabulary.student).argmax(-1)
        return guesses == ops.product("btw,vw->btv", piece[1], vocabulary.teacher).argmax(-1)

    agreed = jax.lax.map(agree, (_chunks(unroll(head, batch, steps), 2), _chunks(jnp.asarray(batch.final), 1)))
    valid = _valid(batch, steps) & batch.is_answer
    hits = _joined(agreed, 2) & valid & jnp.isin(batch.next_tokens, vocabulary.ids, method="binary_search")
    by_start = jnp.stack([jnp.roll(hits[step], -step, axis=1) for step in range(steps)])
    survivors = jnp.cumprod(by_start, axis=0).sum((1, 2))
    return jnp.concatenate([valid[0].sum()[None], survivors]).astype(jnp.float32)
