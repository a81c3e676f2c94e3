"""Programs compiled to machine code for named cards, with no GPU. benchmarks/gpu_compile does the counting."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from jaxspec.models.registry import ARCHITECTURES, FAMILIES
from tests.support.weights import PACKED_TYPES

ROOT = Path(__file__).parents[2]
MODULES = tomllib.loads((ROOT / "benchmarks/gpu_compile/modules.toml").read_text(encoding="utf-8"))
BLOCK_SHARED_BYTES = {"a100": 166912, "4090": 101376, "h100": 232448}
CARDS = tuple(BLOCK_SHARED_BYTES)
DRAFTERS = ("model", "translating", "mtp", *MODULES["heads"])
slow = pytest.mark.oracle


def run(card, *words):
    """In a process of its own, since JAX looks for the CUDA plugin only as it starts."""
    command = [sys.executable, "-m", "benchmarks.gpu_compile", card, "--json", *words]
    outcome = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if "CUDA compiler is not installed" in outcome.stderr:
        pytest.skip("needs JAX's CUDA compiler, which ./run setup installs on Linux")
    assert outcome.returncode == 0, outcome.stderr[-3000:]
    return json.loads(outcome.stdout)


def compiled(card, *cases, flags=()):
    return list(run(card, *flags, *(f"--case={case}" for case in cases)).values())


def in_turn(names):
    """Each on one card."""
    return [(name, CARDS[number % len(CARDS)]) for number, name in enumerate(names)]


def assert_fits(counts, card):
    assert counts["kernels"]
    assert counts["most_shared_bytes"] <= BLOCK_SHARED_BYTES[card]
    assert [kernel for kernel in counts["kernels"] if kernel["spilled_bytes"]] == []
    assert counts["cache_copies"] == 0


def assert_one_graph(counts):
    assert (counts["graphs"], counts["host_waits"], counts["launches_outside_graphs"]) == (1, 0, 0)


def test_a_round_of_15_drafts():
    [counts] = compiled("4090", "round:Q4_0:f16:15:1")
    assert_one_graph(counts)
    assert_fits(counts, "4090")
    assert counts["attentions"] == 1  # So the weights are read once.
    assert counts["fewest_launches"] <= 75  # At about 2 us each, 3% of the 5 ms in which this card reads Llama 8B.


def test_every_family_has_a_case():
    assert {ARCHITECTURES[name] for name in MODULES["families"]} == set(FAMILIES)


@slow
@pytest.mark.parametrize("card", CARDS)
def test_the_table(card):
    table = run(card)
    assert (table["graphs"], table["host_waits"], table["cache_copies"]) == (1, 0, 0)
    assert table["launches_per_layer"] <= 10 and table["weight_reads_15_drafts"] == 1
    assert table["sampler_launches_greedy"] <= 5 and table["sampler_launches_filtered"] <= 8
    assert table["instructions_per_weight_q4_k"] <= 5 and table["instructions_per_weight_q8_0"] <= 4
    assert table["blocks_per_sm_q8_0"] >= 2 and table["attention_instructions_q8_0"] <= 2


@slow
def test_a_t4_writes_no_weight_back():
    table = run("t4")
    assert table["backend"] == "xla" and table["cache_copies"] == 0
    assert table["bytes_per_token_over_file"] <= 1.5


@slow
def test_a_copy_of_the_cache_and_a_wait_for_the_host_would_be_noticed(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_enable_command_buffer=")
    attention, sampler = compiled("4090", "attention:f16", "sampler", flags=["--no-donation"])
    assert attention["cache_copies"] == 1
    # The branch that adjusts logits, and its loops: over the steps, back through DRY's matches, and to a floor.
    assert (sampler["graphs"], sampler["host_waits"]) == (0, 4)


@slow
@pytest.mark.parametrize("card", ["h100", "t4"])
def test_layers_compile_alike_for_every_draft_length(card):
    plain, *drafted = compiled(card, *(f"round:Q4_0:f16:{k}:1" for k in (0, 15, 31)))
    assert len(plain["layer_digests"]) > 5
    assert [each["layer_digests"] for each in drafted] == 2 * [plain["layer_digests"]]


@slow
@pytest.mark.parametrize(("type", "card"), in_turn(PACKED_TYPES))
def test_weight_type(type, card):
    round, prefill = compiled(card, f"matmul:{type}", f"matmul:{type}:256")
    assert_fits(round, card)
    assert prefill["most_shared_bytes"] <= BLOCK_SHARED_BYTES[card]


@slow
@pytest.mark.parametrize(("cache", "card"), in_turn(["q8_0", "q4_0", "f32"]))
def test_cache_type(cache, card):
    round, prefill = compiled(card, f"round:Q4_0:{cache}:15:1", f"prefill:Q4_0:{cache}:256:1")
    for counts in (round, prefill):
        assert_one_graph(counts)
    assert_fits(round, card)
    assert prefill["cache_copies"] == 0 and prefill["most_shared_bytes"] <= BLOCK_SHARED_BYTES[card]


@slow
@pytest.mark.parametrize(("name", "card"), in_turn(MODULES["families"]))
def test_family(name, card):
    [counts] = compiled(card, f"family:{name}")
    assert_one_graph(counts)
    assert_fits(counts, card)
    assert counts["attentions"] > 0


@slow
@pytest.mark.parametrize(("name", "card"), in_turn(DRAFTERS))
def test_drafter(name, card):
    [counts] = compiled(card, f"drafter:{name}")
    assert_one_graph(counts)
    assert_fits(counts, card)


@slow
@pytest.mark.parametrize(("kind", "card"), in_turn(["eagle3", "dspark", "eagle3:states", "model"]))
def test_the_trainers_step_fits_a_card(kind, card):
    [counts] = compiled(card, f"training:{kind}")
    assert counts["most_shared_bytes"] <= BLOCK_SHARED_BYTES[card]
    assert 0 < counts["temporary_bytes"] < 14e9  # With the weights and the moments, that fits 24 GB.


@slow
def test_the_transform_on_both_routes_and_mosaics_matmul():
    for counts in compiled("h100", "fwht:128", "fwht:8192:bfloat16"):
        assert_fits(counts, "h100")
    for counts in compiled("h100", "fwht:128", "matmul:Q4_K", "matmul:Q6_K", "matmul:Q8_0", flags=["--mosaic"]):
        assert_fits(counts, "h100")
