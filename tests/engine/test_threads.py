"""The search for the fastest number of threads, and the text on any number."""

import numpy as np
import pytest

import jaxspec
from jaxspec.cpu_kernels.cores import Cores
from jaxspec.engine.control.threads import ThreadSearch
from tests.support.families import family_folder


def run(search, seconds_on, calls):
    """The time that so many noisy calls take, over what they would at the best count."""
    noise, total = np.random.default_rng(0).lognormal(0, 0.02, calls), 0.0
    for factor in noise:
        total += (seconds := seconds_on(search.count) * factor)
        search.observe(seconds, 1.0)
    return total / noise.sum() / min(map(seconds_on, range(1, search._most + 1)))


def scaling(threads):
    return 0.1 / threads


@pytest.mark.parametrize("cores", [1, 2, 8, 32])
def test_searching_costs_little_where_more_is_better(cores):
    assert run(ThreadSearch(Cores(cores, cores), 9), scaling, 30000) < 1.01


@pytest.mark.parametrize(
    ("cores", "seconds_on"),
    [(Cores(6, 14), scaling), (Cores(32, 32), lambda threads: 0.1 / min(threads, 10) + 0.0004 * threads)],
    ids=["efficiency cores help", "memory is saturated"],
)
def test_it_moves_to_a_better_count(cores, seconds_on):
    search = ThreadSearch(cores, 9)
    run(search, seconds_on, 5000)
    assert run(search, seconds_on, 5000) < 1.05


@pytest.mark.parametrize("cores", [2, 16])
def test_it_gives_way_to_a_busy_program_at_once_and_comes_back(cores):
    search = ThreadSearch(Cores(cores, cores), 9)
    run(search, scaling, 50)
    assert run(search, lambda threads: scaling(threads) * (3 if threads == cores else 1), 300) < 1.12
    run(search, scaling, 5000)
    assert run(search, scaling, 1000) < 1.02


@pytest.mark.parametrize("family", ["qwen3", "mixtral", "qwen3_5_text"])
def test_same_text_and_logits_on_any_number_of_threads(family):
    ids, seen = np.random.default_rng(0).integers(5, 200, 100).tolist(), []
    for threads in (1, 3, 16, 64):
        engine = jaxspec.load(family_folder(family), "ngram", threads=threads, disk_cache="off")
        answer = engine.generate(ids, max_tokens=12, temperature=1.0, seed=1, ignore_eos=True)
        seen.append((answer.token_ids, engine.logits(ids[:40]).tobytes()))
    assert seen == seen[:1] * 4
