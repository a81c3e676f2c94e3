import pytest

from jaxspec.measuring.comparison import alternating_order, summarise


@pytest.mark.parametrize("prompt_count", [1, 2, 3, 4])
def test_every_prompt_is_run_in_both_orders(prompt_count):
    schedule = list(alternating_order("abc", prompt_count, 2 * prompt_count))
    for prompt in range(prompt_count):
        assert sorted("".join(order) for index, _, order in schedule if index == prompt) == ["abc", "cba"]


def test_speedup_is_the_median_of_ratios_within_pairs(trial):
    rates = [(10, 20), (100, 110), (50, 200)]  # the ratio of the medians is 2.2
    trials = [trial({"decode_tok_s": plain}, {"decode_tok_s": drafted}) for plain, drafted in rates]
    assert summarise(trials, "ngram")["decode_speedup"] == {"median": 2, "low": 1.1, "high": 4}


def test_a_shorter_wall_clock_time_is_a_speedup(trial):
    assert summarise([trial({"wall_ms": 900}, {"wall_ms": 300})], "ngram")["wall_speedup"]["median"] == 3


def test_one_different_answer_is_reported(trial):
    assert summarise([trial()], "ngram")["identical_text"]
    assert not summarise([trial(), trial(drafted={"token_ids": [1, 2, 4]})], "ngram")["identical_text"]


def test_counts_are_pooled_over_requests(trial):
    short = {"drafted_by_position": (4, 0, 0), "accepted_by_position": (4, 0, 0), "drafted": 4, "accepted": 4}
    long = {"drafted_by_position": (12, 8), "accepted_by_position": (4, 2), "drafted": 20, "accepted": 6}
    trials = [
        trial(drafted=short | {"rounds": 4, "tokens_per_round": 2.0, "joules": 5.0}),
        trial(drafted=long | {"rounds": 12, "tokens_per_round": 1.5, "joules": 25.0}),
    ]
    summary = summarise(trials, "ngram")
    assert summary["acceptance_by_position"] == [0.5, 0.25]
    assert summary["acceptance"] == 10 / 24
    assert summary["tokens_per_round"] == 26 / 16
    assert summary["joules_per_token"] == 1.5


def test_spread_compares_repeats_of_one_prompt(trial):
    times = [(0, 95), (1, 9500), (0, 105), (1, 10500)]
    trials = [trial(drafted={"wall_ms": wall_ms}, prompt=prompt) for prompt, wall_ms in times]
    assert summarise(trials, "ngram")["repeat_spread"] == pytest.approx(0.1)
    assert summarise(trials[:2], "ngram")["repeat_spread"] is None


def test_an_answer_of_one_token_has_no_decode_figures(trial):
    at_once = {"decode_tok_s": 0.0, "rounds": 0}
    summary = summarise([trial(at_once, at_once)], "ngram")
    assert summary["decode_speedup"] is summary["tokens_per_round"] is summary["joules_per_token"] is None
