"""What is kept between rounds and between requests: prefixes, drafter state and compiled programs."""

import re

import jax
import numpy as np
import pytest

import jaxspec
from jaxspec.engine.programs import program_cache
from jaxspec.engine.programs.compiling import Program
from jaxspec.engine.session import Session
from jaxspec.ops.interface import PAGE_TOKENS
from tests.support.drafters import outcome

SAMPLED = {"temperature": 0.9, "seed": 3, "ignore_eos": True, "max_tokens": 60}
PROMPT = list(range(20, 90))


def cold(engine, prompt, **sampling):
    engine.reset()
    result = engine.generate(prompt, **sampling)
    assert result.stats.cached_tokens == 0
    return result


@pytest.fixture(scope="module")
def modelled(plain, small_model):
    return plain.with_draft(small_model, 4)


@pytest.mark.parametrize(
    ("shared", "reused"), [(1, 0), (40, 32), (70, 70), (71, 71), (100, 100), (129, 129), (130, 129)]
)
def test_second_turn_resumes_from_the_common_prefix(modelled, shared, reused):
    """Within the first prompt it goes by whole pages, and the last token of an answer is never read."""
    text = PROMPT + cold(modelled, PROMPT, **SAMPLED).token_ids
    second = [*text[:shared], 0, 300, 301]
    warm = modelled.generate(second, **SAMPLED)
    assert warm.stats.cached_tokens == reused
    fresh = cold(modelled, second, **SAMPLED)
    assert outcome(warm) == outcome(fresh)
    assert warm.stats.accepted_by_position == fresh.stats.accepted_by_position != ()


def test_chat_turns_share_their_prefix(combined):
    first = [{"role": "user", "content": "Where did the ferry go?"}]
    answer = cold(combined, first, **SAMPLED)
    second = [*first, {"role": "assistant", "content": answer.text}, {"role": "user", "content": "And then?"}]
    assert combined.generate(second, **SAMPLED).stats.cached_tokens >= answer.stats.prompt_tokens


def test_warm_drafts_equal_cold_drafts(modelled):
    text = PROMPT + cold(modelled, PROMPT, **SAMPLED).token_ids
    prefixes = [text, text[:100], text[:101], [*text[:50], 7], text[:1]]
    warm = [modelled.propose(prefix, 4) for prefix in prefixes]
    for prefix, draft in zip(prefixes, warm, strict=True):
        modelled.reset()
        assert modelled.propose(prefix, 4) == draft and len(draft) == 4


def test_drafter_cache_after_rounds_equals_a_fresh_prefill(modelled):
    def first_pages():
        state = modelled.take_session().allocate().drafters[0]
        assert state.position[0] >= 4 * PAGE_TOKENS
        return np.array(state.cache.pages.pool)[:, :, :, np.array(state.cache.pages.table)[0, :4]]

    result = cold(modelled, PROMPT, **SAMPLED | {"max_tokens": 80})
    assert result.stats.accepted < result.stats.drafted
    after_rounds = first_pages()
    modelled.propose([7] * 150, 4)
    assert not np.array_equal(first_pages(), after_rounds)
    modelled.propose(PROMPT + result.token_ids, 4)
    np.testing.assert_array_equal(first_pages(), after_rounds)


def test_other_calls_between_two_turns_leave_no_trace(combined):
    expected = outcome(cold(combined, PROMPT, **SAMPLED))
    for disturb in (
        lambda: combined.logits([*PROMPT[:30], *[9] * 60]),
        lambda: combined.propose([*PROMPT[:30], 9, 9], 4),
        lambda: combined.generate([*PROMPT[:30], 9], max_tokens=1),
        lambda: combined.generate(PROMPT, **SAMPLED | {"seed": 4, "stop": ["e", "a"]}),
    ):
        disturb()
        assert outcome(combined.generate(PROMPT, **SAMPLED)) == expected


def test_dispatching_a_round_ahead_changes_nothing(combined, monkeypatch):
    """As on an accelerator, where one round is always under way that the text may turn out not to need."""
    requests = [SAMPLED | {"stop": "e"}, SAMPLED | {"max_tokens": 7}, SAMPLED, SAMPLED | {"seed": 5}]
    expected = [outcome(cold(combined, PROMPT, **request)) for request in requests]
    monkeypatch.setattr(combined.take_session(), "runs_ahead", True)
    assert [outcome(combined.generate(PROMPT, **request)) for request in requests] == expected


@pytest.mark.parametrize("method", ["run", "collect"])
@pytest.mark.parametrize("finished", [False, True])
def test_interrupt_at_any_step_leaves_a_usable_engine(combined, monkeypatch, method, finished):
    prompt, real = PROMPT * 4, getattr(Session, method)
    expected = outcome(cold(combined, prompt, **SAMPLED))
    for steps in range(4):
        countdown = iter(range(steps))

        def interrupted(*arguments, countdown=countdown):
            if next(countdown, None) is not None:
                return real(*arguments)
            if finished:
                real(*arguments)
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Session, method, interrupted)
            combined.generate([*prompt[:10], 9, *prompt], **SAMPLED)
        assert outcome(combined.generate(prompt, **SAMPLED)) == expected


def test_interrupt_that_loses_the_donated_state(combined, monkeypatch):
    expected = outcome(cold(combined, PROMPT, **SAMPLED))
    real = Program.__call__

    def lose(program, *arguments):
        result = real(program, *arguments)
        if program.name == "round":
            raise KeyboardInterrupt
        return result

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Program, "__call__", lose)
        combined.generate(PROMPT, **SAMPLED)
    assert outcome(combined.generate(PROMPT, **SAMPLED)) == expected


def test_an_interrupt_while_jax_compares_trees_stays_an_interrupt(plain, monkeypatch):
    @jax.tree_util.register_static
    class Interrupted:
        def __eq__(self, other):
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            Program, "__call__", lambda *_: jax.tree.structure(Interrupted()) == jax.tree.structure(Interrupted())
        )
        plain.generate(PROMPT, **SAMPLED)


def test_nothing_compiles_after_warm_up(plain, small_model):
    engine, events = plain.with_draft(["ngram", small_model]), []

    def listen(event, seconds, **details):
        if "/compile/" in event:
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        with program_cache.isolated():
            engine.warm_up()
        assert events
        events.clear()
        for length, sampling in [
            (1, {"temperature": 0}),
            (255, {"top_k": 5, "stop": "zz"}),
            (257, {"top_p": 0.5, "min_p": 0.1, "ignore_eos": True}),
            (1000, {"repeat_penalty": 1.2, "seed": 2**63}),
        ]:
            engine.generate([length % 300] * length, max_tokens=20, **sampling)
        assert events == []
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_a_long_answer_with_logprobs_and_no_drafts_needs_no_further_program(plain):
    engine = plain.with_draft("ngram")
    engine.warm_up(guided=True)
    programs = engine.take_session().programs
    warmed = set(programs.compiling)
    engine.generate(PROMPT, max_tokens=100, ignore_eos=True, logprobs=1, max_draft_tokens=0)
    assert set(programs.compiling) == warmed


@pytest.mark.parametrize("backend", ["native", "xla"])
def test_compiled_steps_update_the_caches_in_place(tiny_model, small_model, backend):
    engine = jaxspec.load(tiny_model, ["ngram", small_model], draft_tokens=4, backend=backend)
    session = engine.take_session()
    state = session.programs.state_shapes
    pools = jax.tree.leaves([state.cache.pages.pool, state.drafters[1].cache.pages.pool])
    shapes = "|".join(",".join(map(str, pool.shape)) for pool in pools)
    for each in (session.programs.prefill(session.chunk), session.programs.round(16 if backend == "native" else 7)):
        program = each.compiled()
        text = program.as_text()
        assert re.search(rf"\[({shapes})\]\S* parameter\(", text)
        assert not re.findall(rf"\S+ = \w+\[(?:{shapes})\]\S* copy\(.*", text)
        assert program.memory_analysis().alias_size_in_bytes >= sum(pool.size * pool.dtype.itemsize for pool in pools)
