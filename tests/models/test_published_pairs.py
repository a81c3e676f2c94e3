"""Published models with their drafters. JAXSPEC_TEST_PAIRS names another table. `pytest -s` shows the figures."""

import os
import tomllib
from pathlib import Path

import pytest

import jaxspec
from jaxspec.errors import InputError
from tests.support.checkpoints import CORPUS, hub_folder, relative_error
from tests.support.families import transformers_logits

pytestmark = pytest.mark.oracle

TABLE = Path(os.environ.get("JAXSPEC_TEST_PAIRS") or Path(__file__).with_name("published_pairs.toml"))
PAIRS = tomllib.loads(TABLE.read_text())
PROMPTS = ["Write a Python function that merges two sorted lists.", "Why is the sky blue?"]


def downloaded(repo):
    try:
        return hub_folder(repo)
    except InputError as error:
        pytest.skip(f"Not run: {error}")


@pytest.mark.parametrize("repo", PAIRS)
def test_logits_are_those_of_transformers(repo):
    folder = downloaded(repo)
    engine = jaxspec.load(folder, "none", context=128, kv_type="f32")
    ids = engine.tokenizer.encode(CORPUS)[:96]
    logits = engine.logits(ids)
    del engine
    error = relative_error(logits, transformers_logits(folder, ids))
    print(f"\n{repo}: the worst row is {error:.4%} from transformers")
    assert error < 0.01


@pytest.mark.parametrize("repo", PAIRS)
def test_drafts_are_accepted_and_change_nothing(repo):
    folder, draft = downloaded(repo), PAIRS[repo]["draft"]
    drafted = jaxspec.load(folder, downloaded(draft) if "/" in draft else draft, draft_tokens=3, context=512)
    plain, results = drafted.with_draft("none"), []
    for temperature, prompt in zip((0, 0.7), PROMPTS, strict=True):
        sampling = {"max_tokens": 100, "temperature": temperature, "seed": 1, "reasoning": "off"}
        results.append(drafted.generate(prompt, **sampling))
        assert results[-1].token_ids == plain.generate(prompt, **sampling).token_ids
    tokens_a_round = sum(len(each.token_ids) for each in results) / sum(each.stats.rounds for each in results)
    print(f"\n{repo}: {tokens_a_round:.2f} tokens a round")
    assert tokens_a_round >= PAIRS[repo]["least"]
