"""Apple's plugins check no index of a write, so on their ops none may lie out of bounds."""

import shutil

import jax
import numpy as np
import pytest
from jax._src import checkify as checkify_rules
from jax.experimental import checkify

import jaxspec
from jaxspec.engine.loading import model
from jaxspec.engine.programs.compiling import Program
from jaxspec.models.modules import flatten
from jaxspec.ops.apple import MetalOps
from jaxspec.ops.portable import PortableOps
from jaxspec.ops.scatter import set_by_repeating, set_integers
from tests.support.assistant import write_assistant
from tests.support.block_heads import write_block_head
from tests.support.checkpoints import write_checkpoint
from tests.support.families import IDS, edit_tensors, family_folder
from tests.support.heads import TransformersMtp, write_eagle3


@pytest.fixture(autouse=True)
def checked_programs(monkeypatch):
    """Reads are clamped there, as in XLA, and are left unchecked."""
    compiled = {}

    def call(program, state, argument):
        weights, with_weights = flatten(program.programs.speculator)
        if (key := (program.programs, program.name, program.size)) not in compiled:
            checked = checkify.checkify(
                lambda w, *rest: program.function(with_weights(w), *rest), checkify.index_checks
            )
            compiled[key] = jax.jit(checked)
        error, outcome = compiled[key](weights, state, argument)
        error.throw()
        return outcome

    for read in (jax.lax.gather_p, jax.lax.dynamic_slice_p):
        monkeypatch.delitem(checkify_rules.error_checks, read)
    check = checkify_rules.error_checks[jax.lax.scatter_p]

    def check_unless_empty(error, enabled, *operands, **parameters):
        if operands[1].size and operands[2].size:
            return check(error, enabled, *operands, **parameters)
        return error, jax.lax.scatter_p.bind(*operands, **parameters)

    monkeypatch.setitem(checkify_rules.error_checks, jax.lax.scatter_p, check_unless_empty)
    monkeypatch.setattr(Program, "__call__", call)
    monkeypatch.setattr(Program, "compiled", lambda _: None)
    monkeypatch.setattr("jaxspec.engine.scheduler.Scheduler.compile", lambda self, **_: self.session.allocate())
    monkeypatch.setattr(model, "choose_ops", lambda *_: MetalOps())


def drafter_for(kind, folder, place):
    if kind == "mtp":
        head, folder = TransformersMtp(folder), shutil.copytree(folder, place)
        edit_tensors(folder, lambda tensors: tensors | head.tensors())
    writers = {
        "eagle3": lambda: write_eagle3(place, folder, [0, 1, 2], outputs=384),
        "dspark": lambda: write_block_head(place, folder, [1, 2], markov_rank=32),
        "assistant": lambda: write_assistant(place, folder),
        "translating": lambda: write_checkpoint(place, "gpt2"),
    }
    if kind in writers:
        writers[kind]()
        return folder, place
    return folder, folder if kind == "model" else kind


def run(folder, draft, **options):
    """The texts end with the context, and one slot stays empty."""
    engine = jaxspec.load(folder, draft, draft_tokens=3, context=48, parallel=3, **options)
    sampling = {"temperature": 5, "seed": 1, "ignore_eos": True, "repeat_penalty": 1.1, "logit_bias": {3: 1}}
    results = engine.generate_many([IDS[:6] * 5, IDS[:9] * 4], **sampling)
    assert [len(each.token_ids) for each in results] == [18, 12] and sum(each.stats.drafted for each in results)


SLOW_CASES = [
    ("qwen3_5_moe_text", "mtp", "f16"),
    ("gpt_oss", "eagle3", "f16"),
    ("qwen3", "dspark", "f16"),
    ("lfm2", "model", "f16"),
    ("gemma4_text", "assistant", "f16"),
    ("glm4_moe_lite", "ngram", "f32"),
    ("llama", "translating", "q4_0"),
]


@pytest.mark.parametrize(
    ("family", "kind", "cache"),
    [("llama", "ngram", "q8_0"), *(pytest.param(*case, marks=pytest.mark.oracle) for case in SLOW_CASES)],
)
def test_rounds_write_nothing_out_of_bounds(family, kind, cache, tmp_path):
    folder = write_checkpoint(tmp_path / "llama", head_dim=32) if family == "llama" else family_folder(family)
    run(*drafter_for(kind, folder, tmp_path / "drafter"), kv_type=cache)


@pytest.mark.oracle
def test_the_check_notices_xlas_way(tiny_model, monkeypatch):
    monkeypatch.setattr(model, "choose_ops", lambda *_: PortableOps())
    with pytest.raises(checkify.JaxRuntimeError, match="out-of-bounds"):
        run(tiny_model, "ngram")


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_both_writes_set_the_live_entries_alone(share):
    random = np.random.default_rng(0)
    before, values = random.integers(99, size=(3, 9)), random.integers(99, size=(3, 4))
    lines, places, live = np.arange(3)[:, None], random.permutation(9)[None, :4], random.random((3, 4)) < share
    expected = before.copy()
    expected[lines, places] = np.where(live, values, before[lines, places])
    for write in (set_by_repeating, set_integers):
        np.testing.assert_array_equal(
            jax.jit(write)(before, (lines, np.where(live, places, 50)), values, live), expected
        )
