"""What one request can learn of another's prompt from the prefix cache."""

import numpy as np
import pytest

from jaxspec.engine.prefix_cache import Prefix, PrefixCache
from jaxspec.engine.prompt import Prompt
from jaxspec.ops.interface import PAGE_TOKENS

SECRET = list(range(20, 95))


def cached(engine, prompt, **options):
    return engine.generate(prompt, max_tokens=1, **options).stats.cached_tokens


def test_right_and_wrong_guesses_reuse_the_same(plain):
    reused = set()
    for right in range(2 * PAGE_TOKENS, len(SECRET)):
        plain.reset()
        cached(plain, SECRET)
        reused.add(cached(plain, [*SECRET[:right], 7, 7]))
    assert reused == {2 * PAGE_TOKENS}
    assert cached(plain, [*SECRET, 7]) == len(SECRET)


@pytest.mark.parametrize("looks_ahead", [False, True])
@pytest.mark.parametrize("floor", [0, 70])
def test_neither_a_floor_nor_a_fork_counts_single_tokens(looks_ahead, floor):
    cache, text = PrefixCache(8, 4, looks_ahead), Prompt.of(range(135))
    cache.add(Prefix(text, 134, floor, np.arange(5), prompt_length=134))
    seen = {cache.longest(text.first(right).extended([999, 999]), right + 1)[1:] for right in range(134)}
    assert {count for pair in seen for count in pair} == {0, 32, 64, 96, 128, floor}


def test_requests_share_only_within_a_salt(plain):
    plain.reset()
    salts = "a", "b", "a", None, None, "b"
    assert [cached(plain, SECRET, cache_salt=salt) > 0 for salt in salts] == [False, False, True, False, True, False]


def test_a_prompt_that_is_not_cached_is_neither_reused_nor_kept(plain):
    plain.reset()
    choices = False, True, False, True
    assert [cached(plain, SECRET, cache_prompt=choice) for choice in choices] == [0, 0, 0, len(SECRET) - 1]


@pytest.mark.parametrize("rewritten", [0, 3])
def test_ten_turns_lose_less_than_a_page_each(plain, rewritten):
    """A template may rewrite the end of the last prompt, as those do that open the reasoning there."""
    plain.reset()
    prompt, common = SECRET[:40], 0
    for turn in range(10):
        result = plain.generate(prompt, max_tokens=20, ignore_eos=True, seed=turn)
        assert 0 <= common - result.stats.cached_tokens < (PAGE_TOKENS if rewritten else 1)
        kept = prompt[:-rewritten] if rewritten else prompt + result.token_ids[:-1]
        prompt, common = [*kept, 1, *SECRET[turn : turn + 37]], len(kept)


@pytest.mark.parametrize("looks_ahead", [False, True])
def test_evicting_covered_prefixes_changes_no_count(looks_ahead):
    """Otherwise reuse would be lost, and the loss would tell a client that another's prompt starts with its own."""
    text = Prompt.of(range(151))
    evicting, keeping = (PrefixCache(8, 9, looks_ahead) for _ in range(2))
    # A chunk of another prompt, three turns, and a fourth of which a part is read.
    for prompt_length, cached in (20, 10), (40, 40), (40, 50), (70, 85), (100, 110), (170, 150):
        new, same = (Prefix(text.first(cached + 1), cached, 0, np.arange(5), prompt_length) for _ in range(2))
        evicting.make_room_for(new)
        evicting.add(new)
        keeping.add(same)
    assert len(evicting) == 1
    for right in range(1, 151):
        for guess in text.first(right), text.first(right).extended([999, 999]):
            assert evicting.longest(guess, len(guess) - 1)[1:] == keeping.longest(guess, len(guess) - 1)[1:]
