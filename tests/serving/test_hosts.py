"""One server on two hosts, which are two processes on loopback."""

import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.commands import free_address, succeeding
from tests.support.servers import serving

pytestmark = pytest.mark.usefixtures("every_core")
TOOL = {"type": "function", "function": {"name": "ring", "parameters": {"type": "object", "properties": {}}}}
ENDLESS = {"prompt": "Hello", "ignore_eos": True, "max_tokens": 4000, "stream": True, "logprobs": 1}


@contextlib.contextmanager
def two_hosts(model, *flags):
    flags = *flags, "-t", 1, "--coordinator", free_address(), "--processes", 2, "--process-id"
    command = [sys.executable, "-m", "jaxspec.serve", "-m", model, *flags, 1]
    follower = subprocess.Popen(list(map(str, command)))
    try:
        with serving(model, *flags, 0) as server:
            yield server, follower
    finally:
        follower.kill()
        follower.wait()


def test_four_clients_get_the_texts_of_generate_and_a_lost_host_ends_the_server(tiny_model, tmp_path):
    rows = [{"messages": [{"role": "user", "content": "Hello " * n}], "seed": n, "max_tokens": 30} for n in range(1, 5)]
    rows[0] |= {"tools": [TOOL], "tool_choice": "required", "max_tokens": 200}
    rows[1] |= {"logit_bias": {"70": 5}}
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = "-m", "jaxspec.generate", "--prompts", tmp_path / "rows.jsonl", "-m", tiny_model, "--json", "-t", 1
    expected = list(map(json.loads, succeeding(*command, "--devices", 2, "--draft", "none", devices=2).splitlines()))

    with two_hosts(tiny_model) as (server, follower):

        def ask(row):
            with contextlib.closing(server.opened("/v1/completions", ENDLESS)) as leaving:
                leaving.getresponse().readline()
            return [event["choices"][0]["delta"] for event in server.events("/v1/chat/completions", row)]

        with ThreadPoolExecutor(4) as pool:
            streams = list(pool.map(ask, rows))
        assert ["".join(delta.get("content", "") for delta in each) for each in streams] == [
            x["text"] for x in expected
        ]
        assert "ring" in json.dumps(streams[0]) and expected[0]["tool_calls"][0]["name"] == "ring"
        server.wait_for("jaxspec_slots_busy", 0)

        response = server.opened("/v1/completions", ENDLESS).getresponse()
        response.readline()
        follower.kill()
        assert b'"error"' in response.read()
        assert server.process.wait(60) == 2 and "Another host has stopped" in server.log


@pytest.mark.oracle
@pytest.mark.parametrize("lost", [None, "leader", "follower"])
def test_idle_hosts_end_together(tiny_model, lost):
    with two_hosts(tiny_model) as (server, follower):
        assert server.post("/v1/completions", {"prompt": "Hello", "max_tokens": 3})[0] == 200
        {None: server.process.terminate, "leader": server.process.kill, "follower": follower.terminate}[lost]()
        assert [each.wait(60) == 0 for each in (server.process, follower)] == [not lost] * 2
