"""The command, the terminal chat and each protocol give the answer that Python does."""

import json
import subprocess
import sys

import pytest

import jaxspec
from tests.support.servers import serving
from tests.support.vision import picture, url_of

IMAGE = picture(50, 40)
URL = url_of(IMAGE)
FLAGS = ["--temp", "0", "-n", "8", "--draft", "none"]


@pytest.fixture(scope="module")
def expected(folder_of):
    engine = jaxspec.load(folder_of("smolvlm"), "none")
    with_it, without = (engine.generate("What?", images=each, temperature=0, max_tokens=8) for each in ([IMAGE], []))
    assert with_it.text != without.text
    return with_it


@pytest.mark.oracle
def test_commands(folder_of, expected, tmp_path):
    def run(command, *words, typed=""):
        words = [sys.executable, "-m", "jaxspec", command, "-m", folder_of("smolvlm"), *FLAGS, "--json", *words]
        lines = subprocess.run(words, input=typed, capture_output=True, text=True, check=True).stdout.splitlines()
        return [json.loads(line)["text"] for line in lines if line.startswith("{")]

    IMAGE.save(path := tmp_path / "a picture.png")
    assert run("generate", "What?", "--image", path) == [expected.text]
    saved = tmp_path / "chat.json"
    assert (
        run("chat", typed=f"/image {path}\nWhat?\n/save {saved}\n/clear\n/load {saved}\n/regen\n")
        == [expected.text] * 2
    )


def test_protocols(folder_of, expected, tmp_path):
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": URL.partition(",")[2]}}
    part, text = {"type": "image_url", "image_url": {"url": URL}}, {"type": "text", "text": "What?"}
    with serving(folder_of("smolvlm"), *FLAGS, "--parallel", 2) as server:

        def chat(*parts, **more):
            return server.post("/v1/chat/completions", {"messages": [{"role": "user", "content": [*parts], **more}]})

        assert chat(part, text)[1]["choices"][0]["message"]["content"] == expected.text
        asked = {"model": "m", "messages": [{"role": "user", "content": [block, text]}]}
        assert server.anthropic.messages.create(max_tokens=8, **asked).content[0].text == expected.text
        assert server.anthropic.messages.count_tokens(**asked).input_tokens == expected.stats.prompt_tokens
        parts = [{"type": "input_image", "image_url": URL}, {"type": "input_text", "text": "What?"}]
        assert (
            server.client.responses.create(model="m", input=[{"role": "user", "content": parts}]).output_text
            == expected.text
        )

        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": [block]}]}
        loop = [{"role": "user", "content": "Look."}, call, result]
        assert (
            server.anthropic.messages.count_tokens(model="m", messages=loop).input_tokens > expected.stats.prompt_tokens
        )

        IMAGE.save(path := tmp_path / "private.png")
        for named in ({"type": "image_url", "image_url": {"url": str(path)}}, {"type": "image", "image": str(path)}):
            status, reply = chat(named, text)
            assert status == 400 and "No image is fetched" in reply["error"]["message"]
        large = url_of(picture(1500, 1200), "BMP")
        assert len(large) > 2**22 and chat({"type": "image_url", "image_url": large}, text)[0] == 200


def test_a_model_with_no_encoder_says_so(tiny_model):
    with pytest.raises(jaxspec.InputError, match="no image encoder"):
        jaxspec.load(tiny_model, "none").generate("What?", images=[IMAGE])
    block = {"type": "image", "source": {"type": "base64", "data": URL.partition(",")[2]}}
    with serving(tiny_model, *FLAGS) as server:
        for path, field, part in [
            ("chat/completions", "messages", {"type": "image_url", "image_url": {"url": URL}}),
            ("responses", "input", {"type": "input_image", "image_url": URL}),
            ("messages", "messages", block),
        ]:
            status, reply = server.post(f"/v1/{path}", {field: [{"role": "user", "content": [part]}], "max_tokens": 8})
            assert status == 400 and "no image encoder" in reply["error"]["message"]
