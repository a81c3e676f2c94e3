"""Lookup's drafts from a prediction and from earlier answers, and what a chunk says of a round's draft."""

import numpy as np
import pytest

from jaxspec.drafters.ngram import REFERENCE_TOKENS
from jaxspec.engine.earlier_answers import MOST_ANSWERS, EarlierAnswers
from jaxspec.engine.options import Request
from jaxspec.errors import InputError
from jaxspec.serving.backend import Backend
from jaxspec.serving.config import ServerOptions
from jaxspec.serving.events import Generation
from jaxspec.serving.server import has_strangers
from tests.support.checkpoints import VOCABULARY_SIZE

PROMPT = list(range(20, 40))
SAMPLING = {"max_tokens": 61, "ignore_eos": True, "temperature": 50, "seed": 3}  # So hot that nothing repeats.


@pytest.fixture(scope="module")
def lasting_lookup(plain):
    return plain.with_draft("ngram", 16)


@pytest.fixture
def lookup(lasting_lookup):
    lasting_lookup.reset()
    return lasting_lookup


@pytest.fixture(scope="module")
def written(plain):
    return plain.generate(PROMPT, **SAMPLING).token_ids


def predicted(engine, *predictions):
    """The results with these token ids as predictions. Random tokens would not survive being spelt as text."""
    answers = [engine.prepare(PROMPT, Request(**SAMPLING, cache_prompt=False))[0] for _ in predictions]
    for answer, prediction in zip(answers, predictions, strict=True):
        answer.prediction = prediction
    return [chunk.result for chunk in engine.run(answers) if chunk.result]


def test_a_right_prediction_fills_every_round(lookup, written):
    [result] = predicted(lookup, written)
    assert result.token_ids == written and result.stats.rounds == 4
    assert result.stats.prompt_tokens == len(PROMPT)


@pytest.mark.parametrize(("missing", "extra", "rounds"), [(1, 1, 4), (0, 1, 5), (1, 0, 5), (0, 30, 6), (3, 3, 7)])
def test_the_place_is_found_again_after_a_difference(lookup, written, missing, extra, rounds):
    """A token that was only replaced costs no round. Each further one does, and one more shows where to go on."""
    others = [token for token in range(VOCABULARY_SIZE) if token not in written]
    [result] = predicted(lookup, [*written[:30], *others[:extra], *written[30 + missing :]])
    assert result.token_ids == written and result.stats.rounds <= rounds


def test_each_answer_of_a_batch_follows_its_own_prediction(lookup, written):
    results = predicted(lookup, written[::-1], written, [], written[:35])
    assert all(result.token_ids == written for result in results)
    wrong, right, none, half = (result.stats.accepted for result in results)
    assert right == 56 and 32 <= half < 40 and max(wrong, none) < 8


def test_a_prediction_is_text(lookup):
    options = {"max_tokens": 40, "logit_bias": dict.fromkeys(lookup.tokenizer.encode("qzxj"), 100), "seed": 1}
    options |= {"temperature": 5, "cache_prompt": False}
    alone = lookup.generate("Hello", **options)
    helped = lookup.generate("Hello", prediction=alone.text, **options)
    assert helped.token_ids == alone.token_ids and helped.stats.rounds < alone.stats.rounds / 2


@pytest.mark.parametrize("prediction", ["", "Something else.", "\ud800", "long " * 10**6], ids=len)
def test_a_useless_prediction_changes_nothing(lookup, written, prediction):
    [answer] = lookup.prepare(PROMPT, Request(**SAMPLING, prediction=prediction))
    assert len(answer.prediction) < 1000 and list(lookup.run([answer]))[-1].result.token_ids == written


def test_a_prediction_that_is_no_text_is_refused(lookup):
    with pytest.raises(InputError, match=r"prediction is \[1, 2\]. Give a string"):
        lookup.generate(PROMPT, prediction=[1, 2])


def is_recalled(engine, **options):
    return engine.generate(PROMPT, **SAMPLING, **options).stats.rounds < 10


def test_answers_are_shared_within_a_salt_until_a_reset(lookup, written):
    salts = "a", "b", "a", None, None, "b"
    assert [is_recalled(lookup, cache_salt=salt) for salt in salts] == [False, False, True, False, True, True]
    assert lookup.generate(PROMPT, **SAMPLING).token_ids == written
    lookup.reset()
    assert not is_recalled(lookup)


def test_an_answer_that_is_not_cached_neither_recalls_nor_is_kept(lookup):
    assert [is_recalled(lookup, cache_prompt=each) for each in (False, True, False, True)] == [False] * 3 + [True]


def test_strangers_share_only_within_a_salt(lookup):
    backend = Backend(lookup, SAMPLING, None, has_strangers=True)

    def is_recalled_for(salt):
        job = backend.prepare(Generation([PROMPT], {"cache_salt": salt, "raw": True}, {}, 1, False, False))
        return list(lookup.run(job.answers))[-1].result.stats.rounds < 10

    assert list(map(is_recalled_for, (None, None, "", "a", "a"))) == [False] * 4 + [True]
    assert has_strangers("0.0.0.0", ServerOptions()) and has_strangers("::1", ServerOptions(allow_host=["proxy"]))
    assert not has_strangers("127.0.0.1", ServerOptions())


def test_the_memory_has_a_fixed_size_and_the_prediction_comes_first(lookup):
    earlier, [answer] = EarlierAnswers(), lookup.prepare(PROMPT, Request())
    answer.result = "any"

    def read_after(answers, length):
        for number in range(answers):
            answer.tokens = [number] * length
            earlier.add(answer)
        return earlier.own_prompts(answer, lookup.speculator.drafters)[0]

    assert read_after(MOST_ANSWERS + 5, 1)[0] == 5
    answer.prediction = [7, 8, 9]
    read = read_after(3, REFERENCE_TOKENS)
    assert len(read) == REFERENCE_TOKENS and np.unique(read[:-4]).tolist() == [2] and read[-3:].tolist() == [7, 8, 9]


def test_a_chunk_has_the_drafts_that_were_rejected(rehearsal, written):
    rehearsal.script(PROMPT + written, 5, wrong_at=2)
    first, second, *_ = rehearsal.drafted.stream(PROMPT, **SAMPLING)
    assert (first.drafter, first.rejected) == (None, [])
    assert (second.drafter, second.token_ids) == ("ScriptedDrafter", written[1:4])
    assert second.rejected == [(written[3] + 1) % VOCABULARY_SIZE, *written[4:6]]


def test_a_chunk_names_the_drafter_that_was_checked(combined, small_model):
    combined.reset()
    for name in str(small_model), "ngram":  # The second time, lookup has the whole answer.
        chunks = list(combined.stream(PROMPT, **SAMPLING))
        assert [chunk.drafter for chunk in chunks].count(name) > len(chunks) / 2
        assert sum(chunk.accepted + len(chunk.rejected) for chunk in chunks) == chunks[-1].result.stats.drafted
