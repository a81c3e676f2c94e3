"""Rewrites of a chat for a template that would refuse it, or drop a part of it. None of them loses any text."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

from jaxspec.text.calls.json_calls import GENERIC, PHI_4_MINI
from jaxspec.text.calls.json_text import to_json
from jaxspec.text.calls.syntax import CallSyntax
from jaxspec.text.messages import Message
from jaxspec.text.reply import ToolCall

_SYSTEM_ROLES = ("system", "developer")
_OFFER = """You can call these functions:
{functions}

To call one, reply with nothing but {form}
Once you have its result, or if you need no function, reply in plain text."""
_SHORT_OFFER = "You can call these functions."
_BARE_FORM = 'a JSON object: {"name": "<function>", "arguments": {...}}'


@dataclasses.dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    syntax: CallSyntax

    def with_messages(self, messages: list[Message]) -> "Chat":
        return dataclasses.replace(self, messages=messages)


Repair = Callable[[Chat], Chat]


def complete_tools(chat: Chat) -> Chat:
    """Gives each tool every key of OpenAI's form."""
    tools = []
    for tool in chat.tools or ():
        if isinstance(function := tool.get("function", tool), dict):
            stated = function.get("parameters")
            parameters = {"type": "object", "properties": {}} | (stated if isinstance(stated, dict) else {})
            function = function | {"description": function.get("description") or "", "parameters": parameters}
        tools.append({"type": "function", "function": function})
    return dataclasses.replace(chat, tools=tools or None)


def join_opening_system_messages(chat: Chat) -> Chat:
    opening = list(itertools.takewhile(lambda message: message["role"] in _SYSTEM_ROLES, chat.messages))
    if not opening:
        return chat
    return chat.with_messages([_joined(opening) | {"role": "system"}, *chat.messages[len(opening) :]])


def system_messages_into_results(chat: Chat) -> Chat:
    """In a tool loop that has reasoning. A user's turn would end the loop, and templates then drop its reasoning."""
    messages: list[Message] = []
    has_reasoning = False
    for is_system, run in itertools.groupby(chat.messages, lambda message: message["role"] in _SYSTEM_ROLES):
        if is_system and has_reasoning and messages[-1]["role"] == "tool":
            messages[-1] = _joined([messages[-1], *run])
            continue
        for message in run:
            has_reasoning &= message["role"] != "user"
            if message["role"] == "assistant":
                has_reasoning |= "reasoning_content" in message or "</think>" in message["content"]
            messages.append(message)
    return chat.with_messages(messages)


def late_system_messages_as_user(chat: Chat) -> Chat:
    """They keep their place, so that the prompt before them does not change."""
    return chat.with_messages(chat.messages[:1] + _as_user(chat.messages[1:]))


def drop_empty_answers(chat: Chat) -> Chat:
    def is_empty(message: Message) -> bool:
        return message["role"] == "assistant" and not message["content"].strip() and "tool_calls" not in message

    return chat.with_messages([message for message in chat.messages if not is_empty(message)])


def join_neighbours(chat: Chat) -> Chat:
    """Joins a user's or an assistant's messages in a row."""
    messages: list[Message] = []
    for role, run in _runs(chat.messages):
        messages += [_joined(run)] if role in ("user", "assistant") else run
    return chat.with_messages(messages)


def unasked_results_as_user(chat: Chat) -> Chat:
    """Such as those whose calls a client has trimmed from the history."""
    messages, follows_call = [], False
    for message in chat.messages:
        if message["role"] != "tool":
            follows_call = "tool_calls" in message
        messages.append(_result_as_user([message]) if message["role"] == "tool" and not follows_call else message)
    return chat.with_messages(messages)


def one_call_per_message(chat: Chat) -> Chat:
    """Each is followed by its result."""
    messages, waiting = [], chat.messages[::-1]
    while waiting:
        message = waiting.pop()
        calls, results = message.get("tool_calls", ()), []
        if len(calls) < 2:
            messages.append(message)
            continue
        while waiting and waiting[-1]["role"] == "tool":
            results.append(waiting.pop())
        for call, result in itertools.zip_longest(calls, results):
            if call:
                messages.append(message | {"tool_calls": [call]})
                message = {"role": "assistant", "content": ""}
            if result:
                messages.append(result)
    return chat.with_messages(messages)


def text_before_calls(chat: Chat) -> Chat:
    """Moves the text beside calls to a message of its own."""
    messages = []
    for message in chat.messages:
        if "tool_calls" in message and message["content"].strip():
            messages += [{"role": "assistant", "content": message["content"]}, message | {"content": ""}]
        else:
            messages.append(message)
    return chat.with_messages(messages)


def calls_as_text(chat: Chat) -> Chat:
    """As the model itself writes them."""
    messages = []
    for message in map(dict, chat.messages):
        if calls := message.pop("tool_calls", None):
            written = chat.syntax.write([ToolCall(**call["function"]) for call in calls])
            message["content"] = "\n".join(filter(None, [message["content"], written]))
        messages.append(message)
    return chat.with_messages(messages)


def results_as_user(chat: Chat) -> Chat:
    messages: list[Message] = []
    for role, run in _runs(chat.messages):
        messages += [_result_as_user(run)] if role == "tool" else run
    return chat.with_messages(messages)


def tools_as_key_of_system_message(chat: Chat) -> Chat:
    """Phi-4-mini's template looks for them only there, as JSON text."""
    if not chat.tools or chat.syntax is not PHI_4_MINI:
        return chat
    system = [message for message in chat.messages[:1] if message["role"] == "system"]
    first = system[0] if system else {"role": "system", "content": _SHORT_OFFER}
    functions = to_json([tool.get("function", tool) for tool in chat.tools])
    return Chat([first | {"tools": functions}, *chat.messages[len(system) :]], None, chat.syntax)


def tools_in_system_message(chat: Chat) -> Chat:
    if not chat.tools:
        return chat
    example = chat.syntax.write([ToolCall("FUNCTION", {"PARAMETER": "VALUE"})])
    offer = _OFFER.format(
        functions="\n".join(to_json(tool.get("function", tool)) for tool in chat.tools),
        form=_BARE_FORM if chat.syntax is GENERIC else f"a call in this form:\n{example}",
    )
    system = [message for message in chat.messages[:1] if message["role"] in _SYSTEM_ROLES]
    first = _joined([*system, {"content": offer}]) | {"role": "system"}
    return Chat([first, *chat.messages[len(system) :]], None, chat.syntax)


def system_message_as_user(chat: Chat) -> Chat:
    return chat.with_messages(_as_user(chat.messages))


def user_first(chat: Chat) -> Chat:
    """Puts an empty turn of the user's where the chat begins without one."""
    start = 1 if chat.messages and chat.messages[0]["role"] in _SYSTEM_ROLES else 0
    if any(message["role"] == "user" for message in chat.messages[start : start + 1]):
        return chat
    return chat.with_messages([*chat.messages[:start], {"role": "user", "content": ""}, *chat.messages[start:]])


# In the order in which they apply, which is also from the mildest on.
REPAIRS: tuple[Repair, ...] = (
    complete_tools,
    join_opening_system_messages,
    system_messages_into_results,
    late_system_messages_as_user,
    drop_empty_answers,
    unasked_results_as_user,
    join_neighbours,
    user_first,
    one_call_per_message,
    text_before_calls,
    calls_as_text,
    results_as_user,
    tools_as_key_of_system_message,
    tools_in_system_message,
    system_message_as_user,
    join_neighbours,
)
WITHOUT_TOOLS: tuple[Repair, ...] = (calls_as_text, results_as_user, tools_in_system_message)


def _runs(messages: list[Message]) -> list[tuple[str, list[Message]]]:
    return [(role, list(run)) for role, run in itertools.groupby(messages, lambda message: message["role"])]


def _joined(messages: list[Message]) -> Message:
    joined = dict(messages[0])
    for key in ("content", "reasoning_content", "thinking"):
        if texts := [message[key] for message in messages if isinstance(message.get(key), str) and message[key]]:
            joined[key] = "\n\n".join(texts)
    if calls := [call for message in messages for call in message.get("tool_calls", ())]:
        joined["tool_calls"] = calls
    return joined


def _as_user(messages: list[Message]) -> list[Message]:
    return [message | {"role": "user"} if message["role"] in _SYSTEM_ROLES else message for message in messages]


def _result_as_user(results: list[Message]) -> Message:
    return {"role": "user", "content": "\n".join(f"Result of the function: {each['content']}" for each in results)}
