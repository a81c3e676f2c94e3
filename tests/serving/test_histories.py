"""What clients keep in a conversation must neither block it nor defeat the cache."""

import pytest

from tests.serving.test_fields import CHAT, MESSAGES, PDF, RESPONSES, TOOL, asked, outline
from tests.serving.test_streams import BODIES, USER

FIELDS = {CHAT: "messages", RESPONSES: "input", MESSAGES: "messages"}
BILLING = "x-anthropic-billing-header: cc_version=9.9; cch=cc333;"

IMAGE = PDF | {"type": "image"}


def texts(server, path, messages, **fields):
    return [text for _, text, *_ in outline(asked(server, path, **{FIELDS[path]: messages}, **fields)[0])]


def note(kind):
    return f"[A part of type {kind} was left out: this model cannot read it.]"


@pytest.mark.parametrize(
    ("path", "part"),
    [
        (CHAT, {"type": "image_url", "image_url": {"url": "cat.png"}}),
        (CHAT, {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}),
        (RESPONSES, {"type": "input_file", "file_id": "a"}),
        (MESSAGES, IMAGE),
        (MESSAGES, PDF),
    ],
)
def test_media_in_an_old_turn_becomes_a_note(scripted, path, part):
    old = {"role": "user", "content": [part, {"type": "text", "text": "What is this?"}]}
    expected = f"{note(part['type'].removesuffix('_url'))}\nWhat is this?"
    assert texts(scripted, path, [old, {"role": "assistant", "content": "No."}, *USER]) == [expected, "No.", "Hi"]
    assert texts(scripted, path, [old, *USER]) == [expected, "Hi"]  # The turn was refused, and the client kept it.


def test_media_that_no_user_sent_becomes_a_note(scripted):
    result = {"role": "tool", "tool_call_id": "a", "content": [{"type": "image_url"}]}
    assert texts(scripted, CHAT, [USER[0] | {"images": ["AAAA"]}, result]) == [
        f"{note('image')}\nHi",
        note("image"),
    ]
    searched = {"role": "assistant", "content": [{"type": "server_tool_use", "id": "s"}]}
    read = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "Read."}, IMAGE]}
    assert texts(scripted, MESSAGES, [*USER, searched, read]) == ["Hi", note("server_tool_use"), "Read.", note("image")]


@pytest.mark.parametrize(
    ("kind", "call", "result", "text"),
    [
        ("local_shell", {"action": {"command": ["ls"]}}, {"id": "c", "output": "a.py"}, "a.py"),
        ("shell", {"action": {"commands": ["ls"]}}, {"call_id": "c", "output": [{"stdout": "é"}]}, '[{"stdout": "é"}]'),
        ("apply_patch", {"operation": {"path": "a.py"}}, {"call_id": "c", "status": "failed"}, "failed"),
        ("computer", {"action": {"type": "wait"}}, {"call_id": "c", "output": {"type": "shot"}}, note("shot")),
    ],
)
def test_a_call_of_a_tool_that_openai_defines(scripted, kind, call, result, text):
    items = [{"type": f"{kind}_call", "call_id": "c", **call}, {"type": f"{kind}_call_output", **result}]
    prompt, _ = asked(scripted, RESPONSES, input=USER + items)
    assert outline(prompt)[1:] == [("assistant", "", None, ["c"]), ("tool", text, None, "c")]
    assert prompt[1]["tool_calls"][0]["function"] == {"name": kind, "arguments": next(iter(call.values()))}


def test_the_tools_that_a_search_found_are_offered(scripted):
    items = [
        {"type": "tool_search_call", "call_id": "s", "execution": "client", "arguments": {"query": "moor"}},
        {"type": "tool_search_output", "call_id": "s", "tools": [{"type": "function", **TOOL["function"]}]},
    ]
    prompt, request = asked(scripted, RESPONSES, input=USER + items, tools=[{"type": "tool_search"}])
    assert outline(prompt)[1:] == [("assistant", "", None, ["s"]), ("tool", "Tools found: moor.", None, "s")]
    assert request.tools == [TOOL]


@pytest.mark.parametrize("path", FIELDS)
def test_the_billing_line_is_left_out_wherever_the_system_prompt_has_it(scripted, path):
    for system, rest in [
        *[(f"{BILLING}{gap}Sail.", ["Sail."]) for gap in ("\n", "\r\n\r\n", " ", "")],
        (f"Moor.\n{BILLING}\nSail.", ["Moor.\nSail."]),
        ([{"type": "text", "text": text} for text in ("Moor.", BILLING, "Sail.")], ["Moor.\nSail."]),
        ("x-anthropic-billing-header: 1a2b3", []),
        (f"Explain {BILLING}", [f"Explain {BILLING}"]),
    ]:
        messages = [{"role": "system", "content": system}, {"role": "user", "content": BILLING}]
        assert texts(scripted, path, messages) == [*rest, BILLING]
        if path == MESSAGES:
            assert texts(scripted, path, USER, system=system) == [*rest, "Hi"]


def test_a_system_message_after_a_result_stays_one(scripted):
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": "90"}]}
    prompt, _ = asked(scripted, MESSAGES, messages=[*USER, result, {"role": "system", "content": "Budget: 900"}])
    assert [message["role"] for message in prompt] == ["user", "tool", "system"]


def test_a_long_namespace_is_refused_before_it_is_copied_into_each_name(scripted):
    namespace = {"type": "namespace", "name": "n" * 129, "tools": [{"type": "function", "name": "moor"}]}
    status, reply = scripted.post(RESPONSES, BODIES[RESPONSES] | {"tools": [namespace]})
    assert status == 400 and "128 characters" in reply["error"]["message"]
