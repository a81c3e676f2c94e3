"""Each family's images against transformers, from safetensors and from a GGUF, and with drafts and caches."""

import subprocess

import numpy as np
import pytest

import jaxspec
from jaxspec.converting.conversion import convert
from jaxspec.engine.loading.vision import Vision
from tests.support.checkpoints import hub_folder, relative_error
from tests.support.vision import KINDS, answer_with_logits, picture, transformers_image_logits

IMAGES = [picture(90, 50), picture(21, 33, seed=1)]
GREEDY = {"temperature": 0, "max_tokens": 12, "ignore_eos": True}
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def chat_with(*images):
    first, *others = ({"type": "image", "image": image} for image in images)
    return [
        {"role": "user", "content": [first, {"type": "text", "text": "What is this?"}]},
        {"role": "assistant", "content": "A bill."},
        {"role": "user", "content": [{"type": "text", "text": "And"}, *others, {"type": "text", "text": "this one?"}]},
    ]


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.oracle)


@pytest.mark.parametrize(
    ("kind", "backend"),
    [(kind, "native") if kind in ("qwen", "gemma4") else slow(kind, "native") for kind in KINDS]
    + [slow(kind, "xla") for kind in ("qwen", "gemma4")],
)
def test_logits_are_those_of_transformers(folder_of, kind, backend, monkeypatch):
    engine = jaxspec.load(folder_of(kind), "none", kv_type="f32", backend=backend)
    ids, result, logits = answer_with_logits(engine, monkeypatch, chat_with(*IMAGES), max_tokens=6, ignore_eos=True)
    expected = transformers_image_logits(folder_of(kind), kind, ids + result.token_ids[:-1], IMAGES)[-6:]
    assert relative_error(logits, expected) < 1e-3
    other = answer_with_logits(engine, monkeypatch, chat_with(picture(90, 50, seed=2), IMAGES[1]), max_tokens=1)[2]
    assert not np.array_equal(other[0], logits[0])


@pytest.mark.parametrize("kind", ["smolvlm", *map(slow, list(KINDS)[1:])])
def test_a_gguf_finds_its_mmproj(folder_of, kind, tmp_path, monkeypatch):
    path = convert(folder_of(kind), tmp_path / "model-F32.gguf", "F32")
    ours, original = (
        answer_with_logits(jaxspec.load(each, "none", kv_type="f32"), monkeypatch, chat_with(*IMAGES), max_tokens=2)
        for each in (path, folder_of(kind))
    )
    assert ours[0] == original[0] and relative_error(ours[2], original[2]) < 1e-3
    (tmp_path / "mmproj-model-F32.gguf").rename(tmp_path / "mmproj-another-F32.gguf")
    with pytest.raises(jaxspec.InputError, match=r"no image encoder.*mmproj"):
        jaxspec.load(path, "none").generate(chat_with(*IMAGES))
    jaxspec.load(path, "none", mmproj=tmp_path / "mmproj-another-F32.gguf")
    with pytest.raises(jaxspec.InputError, match="is no image encoder"):
        jaxspec.load(path, "none", mmproj=path)


@pytest.mark.parametrize("kind", ["smolvlm", slow("qwen"), slow("gemma4")])
def test_drafts_and_caches_change_nothing_and_an_image_is_read_once(folder_of, kind, monkeypatch):
    encoded, encode = [], Vision._encode
    monkeypatch.setattr(Vision, "_encode", lambda *given: encoded.append(1) or encode(*given))
    monkeypatch.setattr("jaxspec.engine.loading.vision._KEPT_BYTES", 2**20)
    plain, chat = jaxspec.load(folder_of(kind), "none"), chat_with(*IMAGES)
    first, cold = plain.generate(chat[:1], **GREEDY), plain.generate(chat, cache_prompt=False, **GREEDY)
    warm = plain.generate(chat, **GREEDY)
    assert warm.token_ids == cold.token_ids and warm.stats.cached_tokens > first.stats.prompt_tokens - 32
    count = len(encoded)
    plain.generate(chat, system="Another start.", **GREEDY)
    assert len(encoded) == count
    plain.generate(chat, cache_salt="another client", **GREEDY)
    assert len(encoded) > count
    alike = chat_with(picture(90, 50, seed=2), IMAGES[1])
    assert plain.generate(alike, **GREEDY).stats.cached_tokens < 32
    drafted = plain.with_draft(["ngram", folder_of(kind) / "head"], 3).generate(chat, **GREEDY)
    assert drafted.token_ids == cold.token_ids and drafted.stats.drafted


@pytest.mark.oracle
@pytest.mark.parametrize("size", [(1024, 200), (150, 500), (640, 300)])
def test_smolvlm(size, monkeypatch):
    import torch
    import transformers

    folder, image = hub_folder(SMOLVLM), picture(*size)
    chat = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": "Describe it."}]}]
    ids, result, logits = answer_with_logits(jaxspec.load(folder), monkeypatch, chat, max_tokens=16)
    processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")
    inputs = processor(
        text=processor.apply_chat_template(chat, add_generation_prompt=True), images=[image], return_tensors="pt"
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    output = model.generate(
        **inputs, do_sample=False, max_new_tokens=16, output_logits=True, return_dict_in_generate=True
    )
    assert output.sequences[0].tolist() == ids + result.token_ids
    error = relative_error(logits, torch.cat(output.logits).numpy())
    print(f"\n{size}: the worst row is {error:.4%} from transformers: {result.text}")
    assert error < 0.01


@pytest.mark.oracle
def test_llama_cpp_reads_our_mmproj(tmp_path):
    path = convert(SMOLVLM, tmp_path / "model.gguf", "Q8_0")
    picture(2048, 512).save(image := tmp_path / "image.png")
    question = "What is written on the first line?"
    flags = ["-m", path, "--mmproj", tmp_path / "mmproj-model.gguf", "--image", image, "-p", question, "--temp", "0"]
    theirs = subprocess.run(["llama-mtmd-cli", *flags, "-n", "12"], capture_output=True, text=True, check=True).stdout
    ours = jaxspec.load(path).generate(question, images=[image], temperature=0, max_tokens=12).text
    assert "invoice" in ours.lower() and theirs.strip() == ours.strip()
