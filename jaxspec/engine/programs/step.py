"""The fused step, as pure functions of the state: a round, and the reading of a prompt."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxspec.drafters.interface import Draft, Pass, Texts
from jaxspec.engine.programs.proposing import propose, require_same_shapes
from jaxspec.engine.programs.state import EngineState, Speculator, empty_recording, recorded_states
from jaxspec.engine.programs.transfers import NO_TOKEN, Plan, Report
from jaxspec.models.cache import CacheKind, View
from jaxspec.models.layers.base import Stream
from jaxspec.models.passes import run_round
from jaxspec.models.target import Target
from jaxspec.ops.interface import Rows
from jaxspec.ops.sampler_settings import Allowed

Plans = Float[Array, "drafters slots terms"]
Reports = Int[Array, "slots fields"]
Logits = Float[Array, "rows vocabulary"]
Spans = Int[Array, "spans 3"]  # Each has a slot, a start and a count.


class Verified(NamedTuple):
    sampled: Int[Array, "slots k+1"]  # The target's own token after each row.
    kept: Rows  # The last token and the accepted drafts.
    logits: Logits
    taps: tuple[Stream, ...]


def run(speculator: Speculator, state: EngineState, plans: Plans, k: int) -> tuple[tuple[Reports, Logits], EngineState]:
    """One round. With k = 0 it is plain decoding."""
    draft, proposals, state = propose(speculator, state, plans, k)
    verified, state = verify(speculator, state, draft)
    state = commit(speculator, state, verified)
    return (Report.with_proposals(_report(speculator.target, draft, verified), proposals), verified.logits), state


def verify(
    speculator: Speculator, state: EngineState, draft: Draft, allowed: Allowed | None = None
) -> tuple[Verified, EngineState]:
    """One pass of the target over the last token and the drafts."""
    target, k = speculator.target, draft.tokens.shape[1]
    slots, length = state.texts.slots, state.texts.length
    texts = state.texts.write(Rows.of(slots, length, draft.count, k), draft.tokens) if k else state.texts
    rows = Rows.of(slots, length - 1, jnp.where(length < texts.end, draft.count + 1, 0), k + 1)
    cache = state.cache.seen_with(None if state.shifts is None else View(state.shifts))
    logits, taps, cache = run_round(target, texts.read(rows), rows, cache, speculator.streams)
    sampled = target.ops.sample(logits, rows, texts.tokens, texts.sampler, allowed)[0].reshape(-1, k + 1)

    # A row counts only if each row before it sampled the very token that was drafted, and no end token.
    accepted = jnp.pad(sampled[:, :k] == draft.tokens, ((0, 0), (0, 1))) & ~_ends(texts, slots, sampled)
    kept = Rows.of(slots, length - 1, jnp.minimum(jnp.argmin(accepted, axis=1) + 1, rows.count), k + 1)
    return Verified(sampled, kept, logits, taps), state._replace(texts=texts, cache=cache.seen_with(None))


def commit(speculator: Speculator, state: EngineState, verified: Verified) -> EngineState:
    """The text, the drafters and the cache take the accepted drafts, and the target's token after them."""
    kept = verified.kept
    texts = _extend(state.texts, Rows.of(kept.slot, kept.start + 1, kept.count, kept.width), verified.sampled)
    seen = Pass(kept, verified.taps, is_prompt=False, logits=verified.logits[kept.last])
    state = _observe(speculator, state._replace(texts=texts), seen)
    return state._replace(cache=state.cache.commit(kept))


def run_burst(
    speculator: Speculator, state: EngineState, plans: Plans, k: int, most: int
) -> tuple[Int[Array, "most slots fields"], EngineState]:
    """Up to `most` rounds in one call. A round that is not run reports zeros."""
    if most == 1:
        (report, logits), state = run(speculator, state, plans, k)
        has_room = state.logits is not None and state.logits.shape == logits.shape
        return report[None], state._replace(logits=logits) if has_room else state
    limit, slots = jnp.where(Plan.unpack(plans, k).once.any(), 1, most), len(state.texts.length)

    def wanted(carry: tuple[Array, Array, EngineState]) -> Array:
        done, _, state = carry
        return (done < limit) & jnp.any(state.texts.length < state.texts.end)

    def one_round(carry: tuple[Array, Array, EngineState]) -> tuple[Array, Array, EngineState]:
        done, reports, before = carry
        (report, _), state = run(speculator, before, plans, k)
        recorded = jax.tree.map(lambda rounds, one: rounds.at[done].set(one), before.recorded, state.recorded)
        return done + 1, reports.at[done].set(report), state._replace(recorded=recorded)

    reports = jnp.zeros((most, slots, Report.size(k, len(plans))), jnp.int32)
    state = state._replace(recorded=empty_recording(speculator, most, slots * (k + 1)))
    return jax.lax.while_loop(wanted, one_round, (jnp.int32(0), reports, state))[1:]


def offer(speculator: Speculator, state: EngineState, plans: Plans, k: int) -> tuple[Reports, EngineState]:
    """The first half of a round under a grammar. Its report has the draft as its tokens."""
    draft, proposals, state = propose(speculator, state, plans, k)
    report = Report.pack(jnp.pad(draft.tokens, ((0, 0), (0, 1))), draft.count, draft.count)
    return Report.with_proposals(report, proposals), state


def verify_offer(
    speculator: Speculator,
    state: EngineState,
    offered: tuple[Int[Array, "slots k"], Int[Array, " slots"], Allowed],
    k: int,
) -> tuple[tuple[Reports, Logits], EngineState]:
    """The second half, on the drafts and masks that the host has settled."""
    tokens, count, allowed = offered
    verified, state = verify(speculator, state, draft := Draft(tokens, count, jnp.ones(tokens.shape)), allowed)
    return (_report(speculator.target, draft, verified), verified.logits), commit(speculator, state, verified)


def prefill_images(
    speculator: Speculator, state: EngineState, given: tuple[Array, ...], width: int, sees_ahead: tuple[CacheKind, ...]
) -> tuple[Int[Array, " spans"], EngineState]:
    """`prefill` of one span in a prompt with images. After the span, it is given `ImageRows.inputs`."""
    spans, embeddings, is_image, places = given
    view = View(None, None if state.shifts is None else places, spans[0, 1], sees_ahead)
    return prefill(speculator, state._replace(cache=state.cache.seen_with(view)), spans, width, (embeddings, is_image))


def prefill(
    speculator: Speculator, state: EngineState, spans: Spans, width: int, images: tuple[Stream, Array] | None = None
) -> tuple[Int[Array, " spans"], EngineState]:
    """Reads a chunk of prompt. A chunk that reaches the end of its text samples the next token.

    The cache is not committed, since the next turn's chat template may spell the prompt's end differently.
    """
    target, texts, rows = speculator.target, state.texts, Rows(spans, width)
    stop = rows.start + rows.count
    last = Rows.of(rows.slot, stop - 1, (rows.count > 0) & (stop == texts.length[rows.slot]), 1)
    x, taps, cache = target.forward(texts.read(rows).reshape(-1), rows, state.cache, speculator.streams, last, images)
    logits = target.logits(x, last)
    sampled = target.ops.sample(logits, last, texts.tokens, texts.sampler)[0]
    texts = _extend(texts, Rows.of(rows.slot, stop, last.count, 1), sampled[:, None])
    seen = Pass(rows, taps, is_prompt=True, logits=jnp.where(last.live, logits, jnp.nan))
    state = _observe(speculator, state._replace(texts=texts, cache=cache.seen_with(None)), seen)
    return _unless_nan(target, sampled, logits, last), state


def prefill_with_logits(
    speculator: Speculator, state: EngineState, spans: Spans, width: int
) -> tuple[Logits, EngineState]:
    """Reads a chunk of prompt, and gives every row's logits. It samples nothing."""
    rows = Rows(spans, width)
    logits, taps, cache = run_round(speculator.target, state.texts.read(rows), rows, state.cache, speculator.streams)
    return logits, _observe(speculator, state._replace(cache=cache), Pass(rows, taps, is_prompt=True))


def score(speculator: Speculator, state: EngineState, spans: Spans, width: int) -> tuple[Logits, EngineState]:
    """A round's pass over given text, with its logits."""
    rows = Rows(spans, width)
    logits, _, cache = run_round(speculator.target, state.texts.read(rows), rows, state.cache)
    return logits, state._replace(cache=cache.commit(rows))


def _report(target: Target, draft: Draft, verified: Verified) -> Reports:
    sampled, kept, logits, _ = verified
    tokens = jnp.where(kept.live, _unless_nan(target, sampled, logits, kept), jnp.pad(draft.tokens, ((0, 0), (1, 0))))
    return Report.pack(tokens, kept.count, draft.count)


def _unless_nan(target: Target, sampled: Int[Array, "*rows"], logits: Logits, rows: Rows) -> Int[Array, "*rows"]:
    return jnp.where(target.ops.all_finite(logits, rows).reshape(sampled.shape), sampled, NO_TOKEN)


def _ends(texts: Texts, slots: Array, tokens: Int[Array, "spans width"]) -> Array:
    return jnp.any(tokens[:, :, None] == texts.stop_ids[slots, None], axis=2)


def _extend(texts: Texts, rows: Rows, tokens: Int[Array, "spans width"]) -> Texts:
    length = texts.length.at[rows.slot].add(rows.count)
    ended = jnp.any(_ends(texts, rows.slot, tokens) & rows.live, axis=1)
    end = texts.end.at[rows.slot].min(jnp.where(ended, rows.start + rows.count, texts.end[rows.slot]))
    return texts.write(rows, tokens)._replace(length=length, end=end)


def _observe(speculator: Speculator, state: EngineState, whole: Pass) -> EngineState:
    """`whole` has all of the speculator's streams as its taps."""
    streams, states = dict(zip(speculator.streams, whole.taps, strict=True)), []
    for drafter, before in zip(speculator.drafters, state.drafters, strict=True):
        seen = whole._replace(taps=tuple(streams[boundary] for boundary in drafter.taps))
        with jax.named_scope("draft"):
            states.append(drafter.observe(speculator.target, before, state.texts, seen))
        require_same_shapes(drafter, "the state from observe", states[-1], before)
    return state._replace(drafters=tuple(states), recorded=recorded_states(speculator, streams, whole.rows))
