"""What llama.vim and Continue send, and the other routes of llama.cpp."""

import json
import shutil

import pytest
import tokenizers

import jaxspec
from jaxspec.engine.options import Request
from jaxspec.engine.requests import encode_prompt
from jaxspec.text.replies.lines import LineStream
from tests.support.servers import serving

FILE = "".join(f"x{line} = {line}\n" for line in range(12))
VIM = {
    **{"id_slot": 0, "input_prefix": FILE, "prompt": "  y", "input_suffix": "\n" + FILE, "n_predict": 8, "stop": []},
    **{"input_extra": [{"text": "z = 1", "time": [1, 2], "filename": "z.py"}], "n_indent": 2, "top_k": 40},
    **{
        "samplers": ["top_k", "top_p", "infill"],
        "t_max_prompt_ms": 500,
        "t_max_predict_ms": 25000,
        "cache_prompt": True,
    },
    "response_fields": ["content", "timings/prompt_n", "timings/predicted_per_token_ms", "truncated", "tokens_cached"],
}


@pytest.fixture(scope="module")
def coder(tiny_model, tmp_path_factory):
    """Its last three tokens become the markers."""
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("coder") / "model")
    described = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, names = described["model"]["vocab"], ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
    for old, new in zip(sorted(vocabulary, key=vocabulary.get)[-3:], names, strict=True):
        vocabulary[new] = vocabulary.pop(old)
    described["model"]["merges"] = described["model"]["merges"][:-3]
    backend = tokenizers.Tokenizer.from_str(json.dumps(described))
    backend.add_special_tokens(names)
    backend.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def editor(coder, tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys.txt").write_bytes(b"\xef\xbb\xbf# Ours\r\nother\r\n\r\nsecret\r\n")
    with serving(coder, "--api-key-file", keys, "-sys", "Be brief.", "--offline", "--strict-fields") as running:
        yield running


def test_the_line_being_typed_starts_the_middle(coder):
    tokenizer = jaxspec.load(coder, "none").tokenizer
    ids, _ = encode_prompt(tokenizer, "a\nb = <fim_middle>", Request(suffix="\nc", other_files=[("d.py", "d")]))
    assert tokenizer.decode(ids).endswith("d.py\nd\n<fim_prefix>a<fim_suffix>\nc<fim_middle>\nb = <fim_middle>")
    assert ids.count(tokenizer.added_id("<fim_middle>")) == 1


def test_llama_vim(editor):
    assert editor.post("/infill", VIM | {"n_predict": 0, "samplers": [], "response_fields": [""]}) == (200, {})
    status, _, text = editor.fetch("/infill", json.dumps(VIM | {"prompt": "  y ="}).encode())
    reply = json.loads(text)
    assert status == 200 and '"content":"' in text and list(reply) == VIM["response_fields"]
    assert reply["timings/prompt_n"] < 40 < reply["tokens_cached"]


def test_suffix_in_completions_is_an_infill(editor):
    theirs = editor.client.completions.create(model="m", prompt=FILE, suffix="\nend", temperature=0, max_tokens=6)
    body = {"input_prefix": FILE, "input_suffix": "\nend", "temperature": 0, "n_predict": 6}
    assert theirs.choices[0].text == editor.post("/infill", body)[1]["content"] != ""


def test_continue(editor):
    body = {"prompt": FILE, "n_predict": 9, "temperature": 0, "stop": ["never"]}
    events, whole = editor.events("/completion", body), editor.post("/completion", body)[1]
    assert "".join(each["content"] for each in events) == whole["content"] != ""
    assert [each["stop"] for each in events[-2:]] == [False, True] and whole["stop_type"] == "limit"


def test_props_template_system_and_keys(editor):
    def prompt(*messages):
        return editor.post("/apply-template", {"messages": [*messages, {"role": "user", "content": "Hi"}]})[1]["prompt"]

    assert "Be brief." in prompt() and "Be brief." not in prompt({"role": "system", "content": "Talk."})
    assert json.loads(editor.fetch("/props")[2])["default_generation_settings"]["n_ctx"] > 0
    assert [editor.fetch("/models", Authorization=f"Bearer {key}")[0] for key in ("other", "# Ours", "")] == [
        200,
        401,
        401,
    ]


def test_a_model_without_the_tokens_is_refused(server):
    status, reply = server.post("/infill", VIM)
    assert status == 400 and "fill-in-the-middle" in reply["error"]["message"]


@pytest.mark.parametrize(("limit_ms", "kept"), [(0, "a\n    b\n\n  c\n"), (1e-9, "a\n")])
def test_a_completion_ends_with_a_line(plain, limit_ms, kept):
    stream = LineStream(plain.tokenizer, [5], (), 2, limit_ms)
    for token in plain.tokenizer.encode_as_text("a\n    b\n\n  c\n d\n  e"):
        stream.push(token)
    assert stream.stopped and stream.finish().text == kept
