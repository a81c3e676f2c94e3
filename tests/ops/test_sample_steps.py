"""DRY, typical sampling, XTC and other orders, against transformers' warpers, llama.cpp's samplers and worked cases."""

import ctypes

import numpy as np
import pytest
from scipy.special import softmax
from scipy.stats import chisquare

from jaxspec.engine.options import Request
from jaxspec.errors import InputError
from jaxspec.ops.sampler_settings import sampler_row
from tests.ops.test_sample import LOGITS, VOCABULARY, draw, sample, settings
from tests.support.op_references import make_rows

pytestmark = pytest.mark.usefixtures("llvms_optimiser")


@pytest.fixture(autouse=True)
def not_interpreted(request):
    if "pallas" in request.node.name and "order" not in request.node.name:
        pytest.skip("Its steps are the portable ones.")


def require_shares(ops, shares, **options):
    counts = np.bincount(np.concatenate([draw(ops, seed=seed, **options) for seed in range(3)]), minlength=VOCABULARY)
    assert not counts[shares == 0].any()
    assert (
        chisquare(counts[shares > 0], counts.sum() * np.float64(shares[shares > 0]) / shares.sum(dtype=float)).pvalue
        > 1e-4
    )


def warped(order, values):
    import torch
    import transformers

    names = {"typ_p": "Typical", "top_k": "TopK", "top_p": "TopP", "min_p": "MinP", "temperature": "Temperature"}
    logits = torch.tensor(LOGITS)[None]
    for name in order:
        logits = getattr(transformers, f"{names[name]}LogitsWarper")(values[name.replace("typ_", "typical_")])(
            None, logits
        )
    return softmax(np.float64(logits[0]))


@pytest.mark.parametrize(
    "order", ["top_k typ_p top_p min_p temperature", "min_p temperature typ_p top_k", "top_p top_k"]
)
def test_filters_in_any_order(ops, order):
    values = {"top_k": 12, "typical_p": 0.8, "top_p": 0.9, "min_p": 0.03, "temperature": 1.7}
    require_shares(ops, warped(order.split(), values), samplers=order.split(), **values)


def test_xtc_keeps_the_last_of_the_top_choices_when_its_coin_falls(ops):
    shares = softmax(np.float64(LOGITS))
    above = np.sort(shares[shares >= 0.05])
    without = np.where(shares > above[0], 0, shares)
    assert len(above) > 2
    require_shares(ops, 0.3 * without / without.sum() + 0.7 * shares, xtc_probability=0.3, xtc_threshold=0.05)


def dry_penalty(ops, history, token, **options):
    """From the margin by which another token wins."""
    logits = np.full((1, 12), -1e3, np.float32)
    logits[0, [token, 11]] = 0, 1
    rows, words = make_rows(1, [1], [len(history) - 1]), settings({"temperature": 0, "dry_multiplier": 0.5} | options)
    return float(sample(ops, logits, rows, np.resize(np.int32(history), (1, 32)), words)[1][0]) - 1


@pytest.mark.parametrize(
    ("history", "options", "length"),
    [
        ([1, 2, 3, 4, 9, 1, 2, 3], {}, 3),
        ([3, 4, 1, 2, 3, 4, 2, 3, 4, 1, 2, 3], {}, 5),
        ([1, 2, 3, 4, 9, 3], {}, None),
        ([1, 2, 3, 4, 9, 1, 2, 3], {"dry_breakers": [1]}, 2),
        ([1, 2, 3, 4, 9, 1, 2, 3], {"dry_breakers": [4]}, None),
        ([1, 2, 3, 4, 9, 1, 2, 3], {"dry_penalty_last_n": 7}, 2),
        ([4, 4, 4, 4, 4], {}, 4),
    ],
)
def test_dry_grows_with_the_longest_repetition(ops, history, options, length):
    expected = 0.5 * 1.75 ** (length - 2) if length else 0
    assert dry_penalty(ops, history, 4, **options) == pytest.approx(expected, abs=1e-4)


@pytest.mark.oracle
def test_llama_cpps_own_chain(ops):
    import llama_cpp as c

    data = (c.llama_token_data * VOCABULARY)(*(c.llama_token_data(id, logit, 0) for id, logit in enumerate(LOGITS)))
    candidates = c.llama_token_data_array(data, VOCABULARY, -1, False)
    chain = (
        c.llama_sampler_init_typical(0.9, 0),
        c.llama_sampler_init_xtc(1, 0.08, 0, 1),
        c.llama_sampler_init_temp(0.6),
    )
    for each in chain:
        c.llama_sampler_apply(each, ctypes.byref(candidates))
    logits = np.full(VOCABULARY, -np.inf)
    for kept in candidates.data[: candidates.size]:
        logits[kept.id] = kept.logit
    require_shares(ops, softmax(logits), typical_p=0.9, xtc_probability=1, xtc_threshold=0.08, temperature=0.6)


def test_names_of_samplers():
    def row(samplers, **options):
        return sampler_row(**Request(samplers=samplers, top_k=3, top_p=0.5, **options).sampler({}, 9, 9)).tolist()

    assert (
        row("kpt") == row("top-k;nucleus;temp") == row(["top_n_sigma", "top_k", "top_p", "temperature"]) != row("tkp")
    )
    assert row("tkp") == row(None) and row(["top_k", "top_p", "infill"]) == row("kpt", temperature=0)
    with pytest.raises(InputError, match="at most once"):
        row("mirostat")
    with pytest.raises(InputError, match="Put them first"):
        row("ke", repeat_penalty=2)
