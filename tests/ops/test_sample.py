"""Sampling, against the exact filtered distribution."""

import functools

import jax
import numpy as np
import pytest
from scipy.stats import chisquare

from jaxspec.ops.portable import PortableOps
from jaxspec.ops.sampler_settings import sampler_row
from tests.support.op_references import make_rows, normal, token_distribution

pytestmark = pytest.mark.usefixtures("llvms_optimiser")

ROWS, VOCABULARY = 1000, 43
LOGITS = 1.5 * normal(0, VOCABULARY)
SEEN = np.argsort(LOGITS)[[-1, -3, 15]].astype(np.int32)
FILTERS = [
    {},
    {"temperature": 0.6},
    {"top_k": 5},
    {"top_k": 1000, "temperature": 2.0},
    {"top_p": 0.8},
    {"top_p": 0.7, "top_k": 6, "temperature": 1.5},
    {"min_p": 0.15, "temperature": 0.8},
    {"repeat_penalty": 1.8},
    {"repeat_penalty": 1.5, "temperature": 1.3, "top_k": 20, "top_p": 0.9, "min_p": 0.1},
]


def settings(*each_slot):
    neutral = {"temperature": 1.0, "top_p": 1.0, "min_p": 0.0, "repeat_penalty": 1.0, "top_k": 0, "seed": 0}
    return np.stack([sampler_row(**neutral | changes) for changes in each_slot])


@functools.partial(jax.jit, static_argnums=0)
def sample(ops, logits, rows, history, settings):
    return ops.sample(logits, rows, history, settings)


def draw(ops, logits=LOGITS, **changes):
    """One token at each of ROWS positions, all of which have SEEN behind them."""
    rows, history = make_rows(ROWS, [ROWS], [3]), np.resize(SEEN, (1, ROWS + 3))
    return np.asarray(sample(ops, np.tile(logits, (ROWS, 1)), rows, history, settings(changes))[0])


@pytest.mark.parametrize("filters", FILTERS, ids=lambda filters: "+".join(filters))
def test_distribution(ops, filters):
    counts = np.bincount(np.concatenate([draw(ops, seed=seed, **filters) for seed in range(12)]), minlength=VOCABULARY)
    shares = token_distribution(LOGITS, SEEN, **filters)
    assert not counts[shares == 0].any()
    assert chisquare(counts[shares > 0], counts.sum() * shares[shares > 0]).pvalue > 1e-4


def test_the_strictest_filters_leave_the_best_token(ops):
    for filters in ({"temperature": 0.0, "top_p": 0.5}, {"top_k": 1}, {"top_p": 1e-9}, {"top_p": 0.0}, {"min_p": 1.0}):
        assert set(draw(ops, **filters)) == {LOGITS.argmax()}


def test_ties_and_masked_tokens(ops):
    logits = np.full(VOCABULARY, -np.inf, np.float32)
    logits[[5, 20, 42]], logits[7] = 0, -1
    assert set(draw(ops, logits, temperature=0.0)) == {5}
    assert set(draw(ops, logits, top_k=2)) == {5, 20, 42}
    assert set(draw(ops, logits, top_k=10, top_p=0.999)) == {5, 7, 20, 42}


def test_seeds_and_choices_differ_and_repeat(ops):
    keys = ({"seed": 1}, {"seed": 2}, {"seed": 1 + 2**32}, {"seed": 1, "choice": 1})
    first, *others = (draw(ops, np.zeros(VOCABULARY, np.float32), **key) for key in keys)
    assert all(np.mean(first == other) < 0.05 for other in others)
    np.testing.assert_array_equal(first, draw(ops, np.zeros(VOCABULARY, np.float32), seed=1))


def test_each_row_has_its_own_slot_and_history(ops):
    logits = np.tile(np.float32([4, 3.5, 3, 2.5, -1]), (6, 1))
    history = np.int32([[4, 0, 1, 2], [0, 1, 2, 3]])
    penalties = settings({"temperature": 0.0, "repeat_penalty": 4.0}, {"temperature": 0.0})
    tokens, margins = sample(ops, logits, make_rows(3, [2, 3], [1, 0], [1, 0]), history, penalties)
    assert np.asarray(tokens)[[0, 1, 3, 4, 5]].tolist() == [0, 0, 0, 1, 2]
    np.testing.assert_allclose(np.asarray(margins)[[0, 1, 3, 4, 5]], 0.5)


@pytest.mark.parametrize("penalty", [{"repeat_penalty": 4.0}, {"presence_penalty": 2.0}, {"frequency_penalty": 2.0}])
def test_penalties_count_only_their_window(ops, penalty):
    logits, history = np.tile(np.float32([4, 3.5, 3, 2.5, -1]), (6, 1)), np.int32([[2, 1, 0, 1], [0, 1, 2, 0]])
    windows = settings(*({"temperature": 0.0, "repeat_last_n": n} | penalty for n in (1, 2)))
    tokens, _ = sample(ops, logits, make_rows(3, [3, 3], [1, 1], [0, 1]), history, windows)
    assert np.asarray(tokens).tolist() == [0, 1, 0, 2, 0, 1]


def test_a_row_with_one_nan_or_infinity_is_found(ops):
    logits = normal(0, 4, VOCABULARY)
    logits[1, -1], logits[3, 17] = np.nan, np.inf
    assert np.asarray(ops.all_finite(logits, make_rows(4, [4]))).tolist() == [True, False, True, False]


def draw_from_many(ops, logits, **changes):
    return sample(ops, logits, make_rows(8, [8]), np.zeros((1, 8), np.int32), settings(changes))


def test_a_flat_distribution_reaches_its_tail(ops):
    flat = np.zeros((8, 50_000), np.float32)
    tokens = np.concatenate([draw_from_many(ops, flat, seed=seed)[0] for seed in range(40)])
    assert chisquare(np.bincount(tokens // 5000, minlength=10)).pvalue > 1e-4
    assert len(set(tokens)) > 310


@pytest.mark.parametrize("filters", FILTERS, ids=lambda filters: "+".join(filters))
def test_native_and_portable_tokens_are_the_same(native, filters):
    np.testing.assert_array_equal(
        draw(native, seed=2**40 + 5, **filters), draw(PortableOps(), seed=2**40 + 5, **filters)
    )
    logits = 3 * normal(1, 8, 50_000)
    ours, theirs = (draw_from_many(ops, logits, seed=7, **filters)[0] for ops in (native, PortableOps()))
    np.testing.assert_array_equal(ours, theirs)
