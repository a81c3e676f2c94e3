"""Several models from one server, each in its own process."""

import json
import shutil
import time

import psutil
import pytest

import jaxspec
from tests.support.checkpoints import write_first_layer
from tests.support.servers import serving

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "seed": 1}


@pytest.fixture(scope="module")
def folder(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    shutil.copytree(tiny_model, folder / "whole")
    (folder / "part").mkdir()
    write_first_layer(tiny_model, folder / "part")
    (folder / "broken.gguf").write_bytes(b"GGUF")
    return folder


def loaded(server):
    return {
        each["id"] for each in json.loads(server.fetch("/v1/models")[2])["data"] if each["status"]["value"] == "loaded"
    }


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def text_of(server, model):
    return server.client.chat.completions.create(model=model, **CHAT).choices[0].message.content


def test_a_day(folder):
    texts = {
        name: jaxspec.load(folder / name, "none").generate("Hello", max_tokens=8, seed=1).text
        for name in ("whole", "part")
    }
    with serving(folder / "whole", "--models-dir", folder, "--api-key", "secret", "--draft", "none") as server:
        assert loaded(server) == set() and server.fetch("/metrics")[0] == 200 and loaded(server) == set()
        assert text_of(server, "whole") == texts["whole"] != texts["part"]
        [first] = psutil.Process(server.process.pid).children()
        message = server.anthropic.messages.create(
            model="part", messages=CHAT["messages"], max_tokens=8, extra_body={"seed": 1}
        )
        assert (message.model, message.content[0].text) == ("part", texts["part"])
        assert (
            server.client.responses.create(
                model="part", input="Hello", max_output_tokens=8, extra_body={"seed": 1}
            ).output_text
            == texts["part"]
        )

        status, reply = server.post("/v1/chat/completions", CHAT | {"model": "gpt-5"})
        assert status == 404 and "'whole', 'broken.gguf', 'part'" in reply["error"]["message"]
        status, reply = server.post("/v1/chat/completions", CHAT | {"model": "broken"})
        assert status == 503 and "broken.gguf is" in reply["error"]["message"]
        assert server.post("/v1/messages", {"model": "part"})[1]["type"] == "error"

        endless = CHAT | {"max_tokens": None, "ignore_eos": True, "stream": True, "n": 16}
        left = server.opened("/v1/chat/completions", endless)
        left.getresponse().readline()
        left.close()
        server.wait_for("jaxspec_slots_busy", 0)
        stream = server.opened("/v1/chat/completions", endless).getresponse()
        stream.readline()
        first.kill()
        assert b"model_stopped" in stream.read()
        wait_until(lambda: loaded(server) == {"part"})
        assert text_of(server, "whole") == texts["whole"]
        workers = psutil.Process(server.process.pid).children()
        assert "Traceback" not in server.log
    wait_until(lambda: not any(each.is_running() and each.status() != "zombie" for each in workers))


def test_the_idle_give_way_and_sleep(folder):
    with serving(
        folder / "whole", "-m", folder / "part", "--draft", "none", "--memory", "1GB", "--sleep-idle-seconds", 2
    ) as server:
        text_of(server, "whole"), text_of(server, "part")
        assert loaded(server) == {"part"} and "Unloading whole" in server.log
        front = psutil.Process(server.process.pid)
        wait_until(lambda: not front.children())
        assert loaded(server) == set() and not any("jaxlib" in each.path for each in front.memory_maps())
        server.process.terminate()
        assert server.process.wait(20) == 0
