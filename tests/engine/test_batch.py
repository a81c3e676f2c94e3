"""Several answers in one state: each is what it would be alone."""

import dataclasses
import functools

import numpy as np
import pytest

import jaxspec
from jaxspec.engine import memory
from jaxspec.engine.controller import Controller
from jaxspec.engine.costs import Costs
from jaxspec.engine.messages import Plan, Proposal, Report
from jaxspec.engine.model import outline_model
from jaxspec.engine.options import ModelOptions, Request
from jaxspec.engine.runner import Runner
from tests.support.checkpoints import VOCABULARY_SIZE, reference_logits
from tests.support.families import family_folder
from tests.support.heads import write_eagle3

TEXT = np.random.default_rng(1).integers(3, VOCABULARY_SIZE, size=1000).tolist()


def start(runner, prompt, **options):
    [answer] = runner.new_answers(prompt, Request(**options))
    answer.chunks = []
    answer.deliver = answer.chunks.append
    runner.prepare(answer.is_guided).waiting.append(answer)
    return answer


def finish(runner):
    batch = runner.prepare()
    while not batch.is_idle:
        batch.step()


def result(answer):
    assert not isinstance(answer.chunks[-1], Exception), repr(answer.chunks[-1])
    return answer.chunks[-1].result


def new_runner(model, draft, slots=4):
    return Runner(outline_model(model, ModelOptions(threads=1)), draft, 4, slots)


@pytest.fixture(scope="module")
def runner(tiny_model, small_model):
    return new_runner(tiny_model, ["ngram", small_model])


@pytest.mark.parametrize(
    ("family", "draft"), [("gpt_oss", "head"), ("qwen3_5_moe_text", "head"), ("qwen3", "itself"), ("gpt_oss", "itself")]
)
def test_arrivals_hang_ups_and_shared_prefixes_never_change_a_text(family, draft, tmp_path):
    folder = family_folder(family)
    if draft == "head":
        write_eagle3(tmp_path, folder, [0, 1, 2], outputs=384)
    runner = new_runner(folder, ["ngram", tmp_path if draft == "head" else folder])
    alone, random, answers = jaxspec.load(folder, "none", threads=1), np.random.default_rng(0), []
    runner.session.runs_ahead = family == "gpt_oss"
    for seed in range(24):
        prompt = (
            TEXT[: random.choice([1, 33, 64, 450, 451])] + random.integers(8, size=random.choice([0, 2, 90])).tolist()
        )
        options = {
            "seed": seed,
            "temperature": 0.9,
            "max_tokens": int(random.integers(1, 120)),
            "presence_penalty": 0.5,
        }
        answers.append((start(runner, prompt, **options, max_draft_tokens=[None, 0, 2][seed % 3]), options))
        for _ in range(random.integers(6)):
            runner.prepare().step()
        if seed % 5 == 4:
            answers[random.integers(len(answers))][0].is_over = True
    finish(runner)
    for answer, options in answers:
        alone.reset()
        expected = alone.generate(answer.prompt, **options).token_ids
        assert answer.tokens == (expected if answer.chunks and result(answer) else expected[: len(answer.tokens)])
    finished = [(answer, result(answer).stats) for answer, _ in answers if answer.chunks and result(answer)]
    assert len(finished) >= 20 and sum(stats.cached_tokens > 400 for _, stats in finished) >= 4
    assert all(len(stats.drafted_by_position) <= answer.most_drafts for answer, stats in finished)


def test_a_recurrent_model_learns_where_clients_part():
    runner, cached = new_runner(family_folder("qwen3_5_text"), "none"), []
    for client in range(3):
        answer = start(runner, TEXT[:300] + [client] * 200, max_tokens=2)
        finish(runner)
        cached.append(result(answer).stats.cached_tokens)
    assert cached == [0, 0, 300]


def test_a_drafter_drafts_from_a_shared_prefix_as_from_its_own(runner):
    options = {"seed": 1, "temperature": 0.9, "max_tokens": 80, "ignore_eos": True}
    start(runner, [*TEXT[:210], 5], **options)
    shared = start(runner, TEXT[:250], **options)
    finish(runner)
    runner.take_over().forget()
    own = start(runner, TEXT[:250], **options)
    finish(runner)
    assert (result(shared).stats.cached_tokens, result(own).stats.cached_tokens) == (210, 0)
    assert result(shared).stats.accepted_by_position == result(own).stats.accepted_by_position != ()


def test_a_long_prompt_is_read_between_the_rounds_of_others(runner):
    runner.take_over().forget()
    early = start(runner, TEXT[:5], max_tokens=900, ignore_eos=True)
    late, progress = start(runner, TEXT[5:900], max_tokens=1), set()
    while not late.tokens:
        runner.prepare().step()
        progress.add(len(early.tokens))
    assert len(progress) >= 5
    runner.take_over()


def test_answers_give_way_when_the_pool_runs_out(tiny_model, plain, monkeypatch):
    fitting = memory.fitting_capacity
    smaller = functools.partial(dataclasses.replace, pool_tokens=1900)
    monkeypatch.setattr(memory, "fitting_capacity", lambda *given, **named: smaller(fitting(*given, **named)))
    runner, options = (
        new_runner(tiny_model, "ngram"),
        {"temperature": 0.9, "ignore_eos": True, "frequency_penalty": 0.1},
    )
    answers = [start(runner, TEXT[:10], seed=seed, **options) for seed in range(3)]
    batch, gave_way = runner.prepare(), False
    while not batch.is_idle:
        batch.step()
        gave_way |= any(answer.tokens for answer in batch.waiting)
    assert gave_way
    for seed, answer in enumerate(answers):
        assert result(answer).token_ids == plain.generate(TEXT[:10], seed=seed, **options).token_ids


def test_one_failing_answer_leaves_the_others_alone(runner, plain):
    options = {"seed": 1, "temperature": 0.9, "max_tokens": 50, "ignore_eos": True}
    sound, failing = (start(runner, TEXT[:20], **options) for _ in range(2))
    failing.stream.push = lambda token: 1 / 0
    finish(runner)
    assert isinstance(failing.chunks[-1], ZeroDivisionError)
    assert result(sound).token_ids == plain.generate(TEXT[:20], **options).token_ids


def test_logprobs_follow_transformers_and_change_no_token(runner, plain, tiny_model):
    options = {"seed": 2, "temperature": 0.9, "max_tokens": 40, "ignore_eos": True}
    scored, other = start(runner, TEXT[:20], logprobs=3, **options), start(runner, TEXT[:20], **options)
    finish(runner)
    assert scored.tokens == other.tokens == plain.generate(TEXT[:20], **options).token_ids
    logits = reference_logits(tiny_model, TEXT[:20] + scored.tokens[:-1])[19:]
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    entries = np.array([entry for chunk in scored.chunks for entry in chunk.logprobs])
    np.testing.assert_allclose(entries[:, 0, 1], expected[np.arange(40), scored.tokens], atol=0.02)
    np.testing.assert_allclose(entries[:, 1:, 1], -np.sort(-expected)[:, :3], atol=0.02)


def test_drafts_cost_more_as_the_batch_grows():
    def price_of_a_draft(texts):
        controller = Controller(1, [16], Costs([10.0 + rows for rows in range(17)], [0.0], [0.0], [0.0]), None)
        controller.share_among(texts)
        for _ in range(100):
            controller.update(Report([1], 0, [Proposal([1], [0])]), texts - 1)
        return float(Plan.unpack(controller.plans(16)[0], 16).prices[0])

    assert [price_of_a_draft(texts) for texts in (1, 8, 32)] == pytest.approx([1 / 10, 8 / 17, 32 / 41], rel=0.02)
