"""Published models give transformers' logits, from safetensors and from a GGUF that llama.cpp also understands."""

import shutil

import pytest

import jaxspec
from tests.support.checkpoints import CORPUS, hub_folder, reference_logits, relative_error
from tests.support.gguf_writer import write_gguf
from tests.support.llama_cpp_oracle import llama_cpp_logits


@pytest.fixture(scope="module", params=["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def repo(request):
    return request.param


@pytest.fixture(scope="module")
def ids(repo):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(hub_folder(repo)).encode(CORPUS)[:64]


@pytest.fixture(scope="module")
def expected(repo, ids):
    return reference_logits(hub_folder(repo), ids)


@pytest.fixture(scope="module")
def gguf_path(repo, tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    yield write_gguf(hub_folder(repo), folder / "F16.gguf")
    shutil.rmtree(folder)


def test_safetensors(repo, ids, expected):
    assert relative_error(jaxspec.load(repo, "none", context=64).logits(ids), expected) < 0.01


def test_f16_gguf(gguf_path, ids, expected):
    engine = jaxspec.load(gguf_path, "none", context=64)
    assert engine.tokenizer.encode(CORPUS)[:64] == ids
    assert relative_error(engine.logits(ids), expected) < 0.01


@pytest.mark.oracle
def test_llama_cpp_computes_the_same_from_that_gguf(gguf_path, ids, expected):
    assert relative_error(llama_cpp_logits(gguf_path, ids), expected) < 0.01
