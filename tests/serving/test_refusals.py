"""Bad requests, overload, hang-ups and shutdown."""

import http.client
import json
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from jaxspec import InputError
from jaxspec.serving.listening import bind
from tests.support.servers import server_process, serving

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3}
LONG = CHAT | {"max_tokens": None, "ignore_eos": True, "logprobs": True}


def post(server, body, path="/v1/chat/completions", **headers):
    status, headers, text = server.fetch(
        path, body if isinstance(body, bytes) else json.dumps(body).encode(), **headers
    )
    return status, json.loads(text).get("error"), headers


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[("messages", value) for value in (None, [], "Hi", [{"role": "pirate", "content": "Hi"}])],
        ("messages", [{"role": "user", "content": "\ud800"}]),
        ("messages", [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "cat.png"}}]}]),
        *[("temperature", value) for value in (-1, "hot", float("nan"), True)],
        *[("max_tokens", 0), ("n", 17), ("top_p", 2), ("seed", 1.5), ("stop", [""]), ("top_logprobs", 2)],
        *[("logit_bias", value) for value in ({"a": 1}, {"5": 101}, {"384": 1})],
        *[("tools", [{"type": "custom"}]), ("tool_choice", "required"), ("tool_choice", {"function": 1})],
        *[("response_format", {"type": "json_schema"}), ("reasoning_effort", "most")],
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"type": "colour"}}}),
        *[("mirostat", 2), ("grammar", "root ::= 'a'"), ("chat_template", "{{ 1 }}")],
    ],
)
def test_a_bad_field_is_named(server, field, value):
    status, error, _ = post(server, CHAT | {field: value})
    assert (status, error["param"], error["type"]) == (400, field, "invalid_request_error")
    assert "--" not in error["message"], "A client cannot use a flag of the command line."


def test_harmless_fields_and_a_bom_pass(server):
    body = CHAT | {"user": "a", "mirostat": 0, "stop": None, "seed": -1, "top_k": -1, "temperature": 1, "tools": []}
    assert post(server, b"\xef\xbb\xbf" + json.dumps(body).encode())[0] == 200


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\xfe\xfd", b"[" * 100_000], ids=len)
def test_a_body_that_is_no_request(server, body):
    assert post(server, body)[0] == 400


def test_a_body_that_is_nested_too_deeply(scripted):
    def nested(levels):
        return b'{"prompt": "Hi", "max_tokens": 1, "user": %s}' % (b"[" * (levels - 1) + b"]" * (levels - 1))

    assert [post(scripted, nested(levels), "/v1/completions")[0] for levels in (64, 65)] == [200, 400]


def test_a_prompt_beyond_the_context(server):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 1024 tokens") as caught:
        server.client.completions.create(model="any", prompt=[5] * 1024, stream=True)
    assert caught.value.code == "context_length_exceeded"


def test_more_messages_than_the_context_has_tokens_are_not_read(server):
    with pytest.raises(openai.BadRequestError, match="at least 5000 tokens") as caught:
        server.client.chat.completions.create(model="any", messages=[{"role": "unread"}] * 5000)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "messages")


def test_a_body_beyond_the_limit(server):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
    headers = {"Authorization": "Bearer secret", "Content-Length": str(64 * 2**20 + 1)}
    connection.request("POST", "/v1/completions", headers=headers)
    assert connection.getresponse().status == 413
    assert server.fetch("/v1/completions", iter([b" " * (4 * 2**20 + 1)]))[0] == 413


def test_the_key_unknown_routes_and_no_cors(server):
    with pytest.raises(openai.AuthenticationError):
        server.client_with("secre").models.list()
    assert server.fetch("/metrics", Authorization="Bearer sécret")[0] == 401
    status, error, headers = post(server, CHAT, "/v1/embeddings", Origin="http://127.0.0.1:1")
    assert status == 404 and "/v1/embeddings" in error["message"]
    assert not any(name.lower().startswith("access-control") for name in headers)


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_and_a_hang_up(server, stream):
    finished = server.metric("jaxspec_generated_tokens_total")
    connection = server.opened("/v1/chat/completions", LONG | {"n": 16, "stream": stream})
    server.wait_for("jaxspec_slots_busy", 9)
    status, error, headers = post(server, CHAT)
    assert (status, error["code"], headers["Retry-After"]) == (429, "busy", "1")
    connection.close()
    server.wait_for("jaxspec_slots_busy", 0)
    assert server.metric("jaxspec_queued") == 0 and server.metric("jaxspec_generated_tokens_total") == finished
    assert post(server, CHAT)[0] == 200


def test_sigterm_lets_an_answer_finish(tiny_model):
    with serving(tiny_model, "--draft", "none", "--parallel", 1) as server, ThreadPoolExecutor(1) as pool:
        answer = pool.submit(server.fetch, "/v1/chat/completions", json.dumps(LONG | {"n": 2}).encode())
        server.wait_for("jaxspec_slots_busy", 1)
        server.process.send_signal(signal.SIGTERM)
        assert [choice["finish_reason"] for choice in json.loads(answer.result()[2])["choices"]] == ["length"] * 2
        assert server.process.wait(60) == 0 and "Warning" not in server.log


def test_a_second_sigterm_does_not_wait_for_an_answer():
    code = "from tests.support.scripted_server import serve_endless_answers; serve_endless_answers()"
    with server_process([sys.executable, "-c", code]) as server:
        connection = server.opened("/v1/chat/completions", CHAT | {"stream": True})
        assert connection.getresponse().status == 200
        server.process.send_signal(signal.SIGTERM)
        deadline = time.monotonic() + 30
        while "Stopping when" not in server.log:
            assert time.monotonic() < deadline, server.log
            time.sleep(0.02)
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 128 + signal.SIGTERM
        connection.close()


def test_a_port_is_taken_while_its_server_loads():
    with bind("127.0.0.1", 0) as loading, pytest.raises(InputError, match="Cannot listen"):
        bind("127.0.0.1", loading.getsockname()[1])


def test_a_taken_port_is_refused_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [sys.executable, "-m", "jaxspec.serve", "-m", "absent.gguf", "--port", str(taken.getsockname()[1])]
        outcome = subprocess.run(command, capture_output=True, text=True)
    assert outcome.returncode == 2 and "Cannot listen" in outcome.stderr
