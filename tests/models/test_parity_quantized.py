"""Files that llama-quantize made lose no more in jaxspec than in llama.cpp. `pytest -s` shows the figures."""

from importlib import resources

import gguf
import numpy as np
import pytest

import jaxspec
from tests.support.checkpoints import hub_folder, reference_model
from tests.support.gguf_writer import write_gguf
from tests.support.llama_cpp_oracle import llama_cpp_logits, llama_cpp_perplexity, llama_cpp_quantize

pytestmark = pytest.mark.oracle

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT, CHUNKS = 512, 4
# Prose, JSON and code that no model has been trained on.
TEXT = resources.files("jaxspec.measuring") / "workloads.toml"


@pytest.fixture(scope="module")
def float_file(tmp_path_factory):
    return write_gguf(hub_folder(MODEL), tmp_path_factory.mktemp("quantized") / "F16.gguf")


@pytest.fixture(scope="module", params=["Q8_0", "Q4_0", "Q4_K_M"])
def path(request, float_file):
    return llama_cpp_quantize(float_file, float_file.with_stem(request.param), request.param)


@pytest.fixture(scope="module")
def engine(path):
    return jaxspec.load(path, "none", context=CONTEXT)


@pytest.fixture(scope="module")
def chunks(engine):
    ids = engine.tokenizer.encode(TEXT.read_text(encoding="utf-8"))
    return np.reshape(ids[: CHUNKS * CONTEXT], (CHUNKS, CONTEXT)).tolist()


def perplexity(engine, chunks):
    """As llama-perplexity defines it: over the second half of each chunk."""
    losses = []
    for ids in chunks:
        logits = engine.logits(ids)[CONTEXT // 2 : -1].astype(np.float64)
        chosen = logits[np.arange(len(logits)), ids[CONTEXT // 2 + 1 :]]
        losses.append(np.log(np.exp(logits).sum(axis=1)) - chosen)
    return float(np.exp(np.mean(losses)))


def dequantized_logits(path, token_ids):
    """transformers in float32, on the weights as the gguf package decodes them."""
    import torch

    model = reference_model(hub_folder(MODEL))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            tensor = stored[names.get_name(name, try_suffixes=(".weight",))]
            values = gguf.dequantize(tensor.data, tensor.tensor_type)
            if name.endswith(("q_proj.weight", "k_proj.weight")):
                values = values.reshape(-1, model.config.head_dim // 2, 2, values.shape[1]).swapaxes(1, 2)
            parameter.copy_(torch.tensor(values).reshape(parameter.shape))
        return model(torch.tensor([token_ids])).logits[0].numpy()


def test_perplexity_is_at_most_one_percent_above_llama_cpp(path, engine, chunks):
    ours, theirs = perplexity(engine, chunks), llama_cpp_perplexity(path, TEXT, CONTEXT, CHUNKS)
    print(f"\n{path.stem} perplexity: jaxspec {ours:.4f}, llama.cpp {theirs:.4f}, ratio {ours / theirs:.4f}")
    assert 0.97 < ours / theirs <= 1.01  # Far below would mean that the two did not score the same tokens.


def test_logits_stay_as_near_the_dequantized_weights_as_llama_cpp(path, engine, chunks):
    exact = dequantized_logits(path, chunks[0])
    ours, theirs = (
        np.linalg.norm(logits - exact) / np.linalg.norm(exact)
        for logits in (engine.logits(chunks[0]), llama_cpp_logits(path, chunks[0]))
    )
    print(f"\n{path.stem} logit error: jaxspec {ours:.5f}, llama.cpp {theirs:.5f}, ratio {ours / theirs:.3f}")
    assert ours <= 1.5 * theirs
