"""What each protocol's fields ask of the engine, and what is refused."""

import json
import logging
import re
import typing

import anthropic
import openai
import pytest

from jaxspec.serving import errors
from jaxspec.serving.peer_fields import IGNORED, LACKING
from jaxspec.serving.protocols.chat import ChatBody
from jaxspec.serving.protocols.completions import Completion
from jaxspec.serving.protocols.messages import Messages
from jaxspec.serving.protocols.responses import Responses
from jaxspec.text.messages import checked_messages
from tests.serving.test_streams import BODIES, USER
from tests.support.scripted_server import scripted_server

CHAT, COMPLETIONS, RESPONSES, MESSAGES = BODIES
PARAMETERS = {"type": "object", "properties": {"at": {"type": "string"}}}
TOOL = {"type": "function", "function": {"name": "moor", "parameters": PARAMETERS}}


@pytest.fixture
def log(caplog, monkeypatch):
    monkeypatch.setattr(errors, "_given_notices", set())
    monkeypatch.setattr(logging.getLogger("jaxspec"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("jaxspec"), "propagate", False)
    caplog.set_level(logging.INFO, "jaxspec")
    return caplog


def asked(server, path, **fields):
    """The prompt and the request that reach the engine."""
    status, reply = server.post(path, BODIES[path] | fields)
    assert status == 200, reply
    return server.engine.prepared[-1]


def outline(messages):
    """Each message's role, text, reasoning, and the ids of the calls that it makes or answers."""
    return [
        (
            each["role"],
            each["content"],
            each.get("reasoning_content"),
            each.get("tool_call_id") or [call["id"] for call in each.get("tool_calls", ())],
        )
        for each in checked_messages(messages)
    ]


@pytest.mark.parametrize(
    ("kind", "schema"),
    [
        (ChatBody, openai.types.chat.completion_create_params.CompletionCreateParamsStreaming),
        (Completion, openai.types.completion_create_params.CompletionCreateParamsStreaming),
        (Responses, openai.types.responses.response_create_params.ResponseCreateParamsStreaming),
        (Messages, anthropic.types.message_create_params.MessageCreateParamsStreaming),
    ],
)
@pytest.mark.oracle  # A new release of an SDK can add a field, which is no fault of a commit.
def test_every_field_of_the_sdks_is_known(kind, schema):
    known = {*kind.model_fields, *kind.ignored, *IGNORED, *LACKING}
    assert set(typing.get_type_hints(schema)) - known == set()


def test_a_prediction_is_taken_in_each_of_its_forms(scripted):
    parts = [{"type": "text", "text": text} for text in ("a" * 2000, "b")]
    forms = "a" * 2000 + "b", {"type": "content", "content": "a" * 2000 + "b"}, {"type": "content", "content": parts}
    for path, form in zip((MESSAGES, COMPLETIONS, CHAT), forms, strict=True):
        assert asked(scripted, path, prediction=form)[1].prediction == forms[0]
    status, reply = scripted.post(CHAT, BODIES[CHAT] | {"prediction": {"type": "content"}})
    assert (status, reply["error"]["param"]) == (400, "prediction") and "content is missing" in reply["error"][
        "message"
    ]


def test_the_items_of_a_response_become_a_chat(scripted, log):
    items = [
        {"role": "developer", "content": "Be brief."},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Moor twice."}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Two."}]},
        {"type": "web_search_call", "id": "w"},
        {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "On it."}]},
        {"type": "function_call", "call_id": "a", "namespace": "port", "name": "moor", "arguments": "{}"},
        {"type": "custom_tool_call", "call_id": "b", "name": "write", "input": "a\nb"},
        {"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image", "image_url": "x"}]},
        {"type": "custom_tool_call_output", "call_id": "b", "output": "Written."},
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "x"},
        {"type": "additional_tools", "role": "developer", "tools": [{"type": "custom", "name": "write"}]},
    ]
    tools = [{"type": "function", "strict": False, **TOOL["function"]}, {"type": "web_search"}]
    prompt, request = asked(scripted, RESPONSES, instructions="Sail.", input=items, tools=tools)
    assert outline(prompt) == [
        ("system", "Sail.", None, []),
        ("developer", "Be brief.", None, []),
        ("user", "Moor twice.", None, []),
        ("assistant", "On it.", "Two.", ["a", "b"]),
        ("tool", "[A part of type image was left out: this model cannot read it.]", None, "a"),
        ("tool", "Written.", None, "b"),
    ]
    assert [call["function"] for call in prompt[3]["tool_calls"]] == [
        {"name": "port__moor", "arguments": "{}"},
        {"name": "write", "arguments": {"input": "a\nb"}},
    ]
    assert request.tools[0] == TOOL and [tool["function"]["name"] for tool in request.tools] == ["moor", "write"]
    assert "Skipping a tool of type 'web_search'" in log.text


def test_the_blocks_of_messages_become_a_chat(scripted, log):
    def text(text):
        return {"type": "text", "text": text, "cache_control": {"type": "ephemeral"}}

    document = {"type": "document", "title": "Tides", "source": {"type": "text", "data": "High at six."}}
    calls = [{"type": "tool_use", "id": id, "name": "moor", "input": {}} for id in "ab"]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [text("Moored.")]},
        {"type": "tool_result", "tool_use_id": "b", "is_error": True},
    ]
    messages = [
        {"role": "user", "content": [document]},
        {"role": "system", "content": "A reminder."},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Two.", "signature": "x"}, *calls]},
        {"role": "user", "content": [*results, text("Go on.")]},
    ]
    system = [text("x-anthropic-billing-header: cc_version=2; cch=1a2b3;"), text("Sail.")]
    tools = [{"name": "moor", "input_schema": PARAMETERS}, {"type": "web_search_20250305", "name": "web_search"}]
    prompt, request = asked(scripted, MESSAGES, system=system, messages=messages, tools=tools)
    assert outline(prompt) == [
        ("system", "Sail.", None, []),
        ("user", "Tides\nHigh at six.", None, []),
        ("system", "A reminder.", None, []),
        ("assistant", "", "Two.", ["a", "b"]),
        ("tool", "Moored.", None, "a"),
        ("tool", "The call failed.", None, "b"),
        ("user", "Go on.", None, []),
    ]
    assert request.tools == [TOOL] and "web_search_20250305" in log.text and "billing-header" in log.text


def test_the_older_form_of_calls_becomes_a_chat(scripted):
    call = {"name": "moor", "arguments": "{}"}
    history = [{"role": "assistant", "function_call": call}, {"role": "function", "name": "moor", "content": "Done."}]
    prompt, request = asked(
        scripted, CHAT, messages=USER + history, functions=[TOOL["function"]], function_call={"name": "moor"}
    )
    assert (prompt[1]["tool_calls"][0]["function"], prompt[2]["role"]) == (call, "tool")
    assert request.tools == [TOOL] and request.constraint.must_call


ALLOWED = {"mode": "required", "tools": [{"type": "function", "function": {"name": "moor"}}]}
FINISHED = {"type": "message", "role": "assistant", "content": "Yes.", "status": "completed"}


@pytest.mark.parametrize(
    ("path", "fields", "option", "value"),
    [
        (CHAT, {"n_predict": 7}, "max_tokens", 7),
        (CHAT, {"max_tokens": -1}, "max_tokens", None),
        (CHAT, {"json_schema": PARAMETERS}, "json_schema", PARAMETERS),
        (CHAT, {"reasoning_effort": "none"}, "reasoning", "off"),
        (CHAT, {"continue_final_message": True}, "continue_final_message", True),
        (CHAT, {"add_generation_prompt": False}, "template_variables", {"add_generation_prompt": False}),
        (RESPONSES, {"reasoning": {"effort": "xhigh", "summary": "auto"}}, "reasoning", "xhigh"),
        (RESPONSES, {"text": {"format": {"type": "json_object"}}}, "json_schema", {"type": "object"}),
        (RESPONSES, {"include": ["message.output_text.logprobs"]}, "logprobs", 0),
        (RESPONSES, {"input": [*USER, FINISHED]}, "continue_final_message", False),
        (RESPONSES, {"input": [*USER, FINISHED | {"status": "incomplete"}]}, "continue_final_message", None),
        (
            RESPONSES,
            {
                "tool_choice": {
                    "type": "allowed_tools",
                    "mode": "required",
                    "tools": [{"type": "function", "name": "moor"}],
                }
            },
            "tool_choice",
            {"type": "allowed_tools", "allowed_tools": ALLOWED},
        ),
        (MESSAGES, {"tool_choice": {"type": "any"}}, "tool_choice", "required"),
        (MESSAGES, {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}}, "parallel_tool_calls", False),
        (MESSAGES, {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}, "reasoning", "off"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 1024}}, "reasoning", "low"),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 31999}}, "reasoning", "high"),
        (MESSAGES, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}, "reasoning", "max"),
    ],
)
def test_a_field_becomes_an_option(scripted, path, fields, option, value):
    assert getattr(asked(scripted, path, **fields)[1], option) == value


PDF = {"type": "document", "source": {"type": "base64", "data": ""}}


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (CHAT, {"max_tokens": 0}, "max_tokens is invalid: it should be at least 1, or -1 for no limit."),
        (CHAT, {"max_tokens": -2}, "max_tokens is invalid: it should be at least 1, or -1 for no limit."),
        (CHAT, {"messages": None}, "messages is missing."),
        (CHAT, {"stop": 5}, "stop is invalid: it should be a valid string or a valid list."),
        (CHAT, {"stop": ["a", ""]}, "stop[1] is invalid: String should have at least 1 character."),
        (CHAT, {"stop": ["a"] * 65}, "at most 64 items"),
        (CHAT, {"tool_choice": "any"}, "it should be 'auto', 'none' or 'required'"),
        (CHAT, {"logit_bias": {"a": 1}}, "logit_bias.a is invalid: the key should be a token id"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {}}}, "json_schema.schema is missing."),
        (CHAT, {"top_n_sigma": 2}, "top_n_sigma is not supported"),
        (CHAT, {"stop_token_ids": [5]}, "stop_token_ids is not supported"),
        (CHAT, {"modalities": ["text", "audio"]}, "modalities is not supported"),
        (COMPLETIONS, {"max_tokens": 0}, "at least 1"),
        (COMPLETIONS, {"prompt": [1, 2, "a"]}, "prompt[2] is invalid: it should be a valid integer."),
        (COMPLETIONS, {"prompt": [[1], [2, None]]}, "prompt[1][1] is invalid"),
        (COMPLETIONS, {"best_of": 3}, "best_of is not supported"),
        (RESPONSES, {"input": None}, "input is missing"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "Send the whole conversation"),
        (RESPONSES, {"input": [{"type": "item_reference", "id": "a"}]}, "input[0] refers to a stored item"),
        (RESPONSES, {"input": [{"type": "compaction"}]}, "input[0], of type 'compaction', is unknown"),
        (RESPONSES, {"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "not text"),
        (RESPONSES, {"tools": [{"type": "function"}]}, "lacks its type or name"),
        (RESPONSES, {"tool_choice": {"type": "web_search"}}, "only a function"),
        (RESPONSES, {"mirostat": 2}, "mirostat is not supported"),
        (MESSAGES, {"max_tokens": 0}, "max_tokens is invalid: it should be greater than or equal to 1."),
        (MESSAGES, {"messages": [{"role": "user", "content": [PDF]}]}, "messages[0] has a block of type 'document'"),
        (MESSAGES, {"messages": [{"role": "tool", "content": "a"}]}, "messages[0] has no known role"),
        (MESSAGES, {"tool_choice": {"type": "tool"}}, "no name"),
    ],
)
def test_a_refusal_names_the_real_cause(scripted, path, fields, cause):
    status, reply = scripted.post(path, BODIES[path] | fields)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error") and cause in reply["error"]["message"]
    assert reply["type"] == "error" if path == MESSAGES else [reply["error"]["param"]] == list(fields)


def test_unknown_fields_are_logged_once_or_refused(scripted, log):
    idle = {"verbosity": "low", "skip_special_tokens": True, "stop_token_ids": [], "top_n_sigma": -1, "typical_p": 1.0}
    for path in BODIES:
        asked(scripted, path, keep_alive="5m", **idle)
    assert log.text.count("Ignoring") == log.text.count("'keep_alive'") == 1
    with scripted_server(strict_fields=True) as strict:
        asked(strict, CHAT, **idle)
        assert [strict.post(path, body | {"keep_alive": "5m"})[0] for path, body in BODIES.items()] == [400] * 4
        error = strict.post(CHAT, BODIES[CHAT] | {"keep_alive": "5m"})[1]["error"]
        assert (error["param"], error["code"]) == ("keep_alive", "unsupported_parameter")


def test_one_log_line_a_request_and_never_the_prompt(log):
    with scripted_server() as server:
        server.fetch("/health")
        server.events(RESPONSES, {"input": "Secret"})
        server.post(RESPONSES, {"input": [{"type": "Secret"}]})
        server.fetch("/a%0Ab?Secret")
    assert [re.sub(r" [0-9.]+s ", " ", line) for line in log.messages] == [
        "POST /v1/responses 200 cause=end_token prompt=30 cached=20 generated=12 drafted=1 accepted=1 "
        "prefill_tok_s=1.0 decode_tok_s=1.0",
        "POST /v1/responses 400 cause=invalid_value field=input",
        "GET /a%0Ab 404 cause=unknown_route",
    ]


def test_alias_cors_and_the_default_of_reasoning():
    page = "http://127.0.0.1:3000"
    with scripted_server({"reasoning": "off"}, alias="ship/one", cors=[page], api_key="secret") as server:
        assert server.client.models.retrieve("ship/one").id == "ship/one"
        assert [server.post(path, body)[1]["model"] for path, body in BODIES.items()] == ["ship/one"] * 4
        assert [request.reasoning for _, request in server.engine.prepared] == ["off", None, "off", "off"]
        assert asked(server, CHAT, reasoning_effort="high")[1].reasoning == "high"
        with pytest.raises(openai.NotFoundError, match="This server has 'ship/one'"):
            server.client.models.retrieve("owner/scripted")

        def allowed(origin, **headers):
            status, headers, _ = server.fetch(CHAT, json.dumps(BODIES[CHAT]).encode(), Origin=origin, **headers)
            return status, headers["Access-Control-Allow-Origin"]

        assert allowed(page) == (200, page) and allowed(page, Authorization="") == (401, page)
        assert allowed("http://127.0.0.1:3001") == (200, None)
        connection = server.connection()
        asking = {
            "Origin": page,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "x-api-key",
        }
        connection.request("OPTIONS", MESSAGES, headers=asking)
        assert connection.getresponse().headers["Access-Control-Allow-Headers"] == "x-api-key"
        connection.close()
