"""A field of another server or protocol is honoured or refused, on every route."""

import pytest

from jaxspec.serving.rows import row_generation
from jaxspec.text.prompt_files import PromptRecord
from tests.serving.test_fields import CHAT, COMPLETIONS, MESSAGES, PARAMETERS, RESPONSES, TOOL, asked, outline
from tests.serving.test_streams import BODIES, USER

HONOURED = [
    *[({name: 7}, "max_tokens", 7) for name in ("max_tokens", "max_completion_tokens", "max_output_tokens")],
    *[({name: 7}, "max_tokens", 7) for name in ("max_new_tokens", "n_predict", "num_predict")],
    ({"max_tokens": 8, "max_new_tokens": 7}, "max_tokens", 7),
    ({"max_tokens": 8, "n_predict": -1}, "max_tokens", 8),
    ({"stop_sequences": ["a"]}, "stop", ["a"]),
    ({"stop": "ab", "stop_sequences": ["c"]}, "stop", ["ab", "c"]),
    *[({"repeat_last_n": count}, "repeat_last_n", count) for count in (-1, 0, 64)],
    ({"repeat_penalty": 1.5, "repetition_penalty": 1.5}, "repeat_penalty", 1.5),
    ({"cache_salt": "mine"}, "cache_salt", "mine"),
    ({"cache_prompt": False}, "cache_prompt", False),
    ({"format": "json"}, "json_schema", {"type": "object"}),
    ({"format": ""}, "json_schema", None),
    *[({name: PARAMETERS}, "json_schema", PARAMETERS) for name in ("format", "json_schema", "guided_json")],
    ({"response_format": {"type": "json_schema", "json_schema": {"schema": PARAMETERS}}}, "json_schema", PARAMETERS),
    ({"options": {"temperature": 0.25, "num_ctx": 4096}}, "temperature", 0.25),
    ({"parameters": {"do_sample": False, "top_k": None}}, "temperature", 0),
    ({"sampling_params": {"sampling_seed": 3}}, "seed", 3),
]
HONOURED_IN_CHATS = [
    ({"reasoning_effort": "low"}, "reasoning", "low"),
    ({"reasoning": {"effort": "high"}}, "reasoning", "high"),
    ({"reasoning": {"enabled": False}}, "reasoning", "off"),
    ({"thinking": {"type": "disabled"}}, "reasoning", "off"),
    ({"enable_thinking": False}, "reasoning", "off"),
    *[({"think": value}, "reasoning", level) for value, level in [(False, "off"), (True, "medium"), ("low", "low")]],
    *[({name: 9}, "reasoning_budget", 9) for name in ("reasoning_budget_tokens", "thinking_token_budget")],
    ({"thinking": {"type": "enabled", "budget_tokens": 9}}, "reasoning_budget", 9),
    ({"reasoning": {"max_tokens": 9}}, "reasoning_budget", 9),
    ({"continue_final_message": False}, "continue_final_message", False),
]
REFUSED = {
    **{"format": "yaml", "min_keep": 5},
    **{
        "stop_regex": "a",
        "truncate_prompt_tokens": 9,
        "truncate": 9,
        "lora_path": "a",
        "reasoning_budget_message": "Stop",
    },
    **{"images": ["AAAA"], "template": "{{ .Prompt }}", "documents": [{"text": "a"}], "repeat_last_n": -2},
}
IDLE = {"mirostat": 0, "mirostat_tau": 5, "regex": "", "n": 1, "images": [], "min_keep": 0, "adaptive_target": -1.0}


@pytest.mark.parametrize("path", BODIES)
def test_an_alias_is_honoured(scripted, path):
    for fields, option, value in HONOURED + ([] if path == COMPLETIONS else HONOURED_IN_CHATS):
        assert getattr(asked(scripted, path, **fields)[1], option) == value, fields


def test_a_system_prompt_is_honoured_under_either_name(scripted):
    for name in "system", "instructions":
        assert asked(scripted, CHAT, **{name: "Sail."})[1].system == "Sail."
        for path in RESPONSES, MESSAGES:
            assert outline(asked(scripted, path, **{name: "Sail."})[0])[0] == ("system", "Sail.", None, [])


@pytest.mark.parametrize(
    ("path", "own"),
    [
        (CHAT, {"text": {"format": {"type": "json_object"}}, "raw": True, "add_special_tokens": True}),
        (COMPLETIONS, {"system": "Sail.", "tools": [TOOL], "raw": False, "add_special_tokens": False}),
        (RESPONSES, {"n": 2, "messages": USER, "functions": [TOOL["function"]]}),
        (MESSAGES, {"n": 2, "logprobs": True, "parallel_tool_calls": False}),
    ],
)
def test_what_cannot_be_honoured_is_refused_unless_it_does_nothing(scripted, path, own):
    for name, value in (REFUSED | own).items():
        status, reply = scripted.post(path, BODIES[path] | {name: value})
        assert status == 400 and reply["error"]["message"].startswith(name), name
    assert scripted.post(path, BODIES[path] | {"options": {"mirostat": 2}})[0] == 400
    assert asked(scripted, path, **IDLE)[1] == asked(scripted, path)[1]


@pytest.mark.parametrize(
    "fields",
    [
        {"repeat_penalty": 1.1, "repetition_penalty": 1.2},
        {"temperature": 1, "options": {"temperature": 0}},
        {"json_schema": PARAMETERS, "format": "json"},
        {"reasoning_effort": "low", "think": "high"},
    ],
)
def test_two_names_for_one_setting_must_agree(scripted, fields):
    status, reply = scripted.post(CHAT, BODIES[CHAT] | fields)
    assert status == 400 and " and ".join(fields) in reply["error"]["message"]


def test_a_data_set_s_columns_are_not_taken_for_fields():
    columns = {"text": "A passage.", "task": "sums", "reasoning": "Two and two.", "format": "essay", "options": ["4"]}
    assert row_generation(PromptRecord(USER, None, None, 1, fields=columns)).options == {}
    settings = row_generation(PromptRecord(USER, None, None, 1, fields={"format": "json", "think": "low"})).options
    assert settings == {"json_schema": {"type": "object"}, "reasoning": "low"}
