"""Turns the items and tools of OpenAI's Responses API into the messages and tools of a chat."""

import json
from typing import Any, NamedTuple

from jaxspec.serving.errors import invalid, notice_once, unsupported
from jaxspec.serving.fields import Json
from jaxspec.serving.protocols.base import function_tool, skip_hosted_tool, text_part, tool_call
from jaxspec.serving.protocols.history import newest_input, placeholder_part, url_part, without_billing_line

STATELESS = "This server stores no responses. Send the whole conversation in input, with store set to false."

_HOSTED_ITEMS = (
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_call", "mcp_list_tools", "mcp_approval_request", "mcp_approval_response"),
    *("program", "program_output", "reasoning_deadline"),
)
_BOOKKEEPING = ("type", "id", "call_id", "status", "execution")
_LONGEST_NAMESPACE = 128  # It is repeated in the name of each of its tools.
# A custom tool takes free text. Models know only functions, so it becomes one with this parameter.
_CUSTOM_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Tool(NamedTuple):
    """A tool as the client knows it, and as a function of a chat."""

    name: str
    namespace: str | None
    is_custom: bool
    for_chat: Json


def flat_name(name: str, namespace: Any) -> str:
    return f"{namespace}__{name}" if namespace else name


def offered_tools(tools: list[Any], namespace: str | None = None) -> dict[str, Tool]:
    """By the names that the model sees."""
    offered = {}
    for tool in tools:
        match tool:
            case {"type": "function", "name": str(name)} | {"type": "function", "function": {"name": str(name)}}:
                stated = tool if "name" in tool else tool["function"]
                details = map(stated.get, ("description", "parameters", "strict"))
                flat = flat_name(name, namespace)
                offered[flat] = Tool(name, namespace, False, function_tool(flat, *details))
            case {"type": "custom", "name": str(name)}:
                flat = flat_name(name, namespace)
                offered[flat] = Tool(name, namespace, True, function_tool(flat, _described(tool), _CUSTOM_PARAMETERS))
            case {"type": "namespace", "name": str(name), "tools": list(members)} if namespace is None:
                if len(name) > _LONGEST_NAMESPACE:
                    raise invalid("tools", f"A namespace's name is over {_LONGEST_NAMESPACE} characters. Shorten it.")
                offered |= offered_tools(members, name)
            case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                skip_hosted_tool(kind)
            case _:
                raise invalid("tools", 'A tool lacks its type or name. Write it as {"type": "function", "name": ...}.')
    return offered


def _described(custom: Json) -> Any:
    """A custom tool's grammar is shown to the model, and not enforced."""
    match custom:
        case {"format": {"definition": str(grammar)}}:
            return f"{custom.get('description') or ''}\nThe input must match this grammar:\n{grammar}".lstrip()
    return custom.get("description")


def chat_tool_choice(choice: Any) -> Any:
    match choice:
        case None | str():
            return choice
        case {"type": "function" | "custom", "name": str(name)}:
            return {"type": "function", "function": {"name": flat_name(name, choice.get("namespace"))}}
        case {"type": "allowed_tools", "tools": list(tools)}:
            allowed = [{"type": "function", "function": {"name": name}} for name in offered_tools(tools)]
            return {"type": "allowed_tools", "allowed_tools": {"mode": choice.get("mode", "auto"), "tools": allowed}}
    raise invalid("tool_choice", 'tool_choice can demand only a function: {"type": "function", "name": ...}.')


def chat_messages(instructions: str | None, items: list[Json]) -> list[Json]:
    """The items of one assistant's turn (reasoning, text, calls) become one message, as the model wrote them."""
    chat: list[Json] = [{"role": "system", "content": instructions}] if instructions else []
    newest = newest_input(items)
    for index, item in enumerate(items):
        where, is_old = f"input[{index}]", index < newest
        match {"type": "message"} | {key: value for key, value in item.items() if value is not None}:
            case {"type": "message", "role": "assistant", "content": content}:
                _assistant_turn(chat)["content"] += _parts(content, where, is_old)
            case {"type": "message", "role": "user" | "system" | "developer" as role, "content": content}:
                chat.append({"role": role, "content": _parts(content, where, is_old)})
            case {"type": "reasoning"}:
                if parts := _parts(item.get("content") or item.get("summary") or [], where, is_old):
                    _assistant_turn(chat).setdefault("reasoning_content", []).extend(
                        part.get("text", "") for part in parts
                    )
            case {"type": "function_call", "name": str(name), "arguments": arguments}:
                _add_call(chat, item, name, arguments)
            case {"type": "custom_tool_call", "name": str(name), "input": str(text)}:
                _add_call(chat, item, name, {"input": text})
            case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
                _add_result(chat, item, _parts(output, where, notes_media=True))
            case {"type": "tool_search_output", "tools": list(tools)}:
                _add_result(chat, item, [text_part(f"Tools found: {', '.join(offered_tools(tools)) or 'none'}.")])
            case {"type": "current_time_reminder", "current_time": str(time)}:
                chat.append({"role": "system", "content": f"The time is {time}."})
            case {"type": "additional_tools"}:  # They join the request's other tools.
                pass
            case {"type": str(kind)} if kind in _HOSTED_ITEMS:
                notice_once(f"Skipping an item of type {kind}, which a hosted tool made.")
            # The tools that OpenAI defines and the client runs, such as local_shell and apply_patch.
            case {"type": str(kind)} if kind.endswith("_call") and kind not in ("function_call", "custom_tool_call"):
                _add_call(chat, item, kind.removesuffix("_call"), _defined_arguments(item))
            case {"type": str(kind)} if kind.endswith("_call_output") and not kind.startswith(("function", "custom")):
                _add_result(chat, item, [_defined_output(item)])
            case {"type": "item_reference"}:
                raise unsupported("input", f"{where} refers to a stored item. {STATELESS}")
            case {"type": kind}:
                raise invalid(
                    "input",
                    f"{where}, of type {kind!a:.50}, is unknown or lacks a field. Send messages with role and content, "
                    "reasoning, calls with name and arguments, and their outputs.",
                )
    for message in chat:
        if "reasoning_content" in message:
            message["reasoning_content"] = "\n\n".join(message["reasoning_content"])
    return without_billing_line(chat)


def _assistant_turn(chat: list[Json]) -> Json:
    if not chat or chat[-1]["role"] != "assistant":
        chat.append({"role": "assistant", "content": []})
    return chat[-1]


def _add_call(chat: list[Json], item: Json, name: str, arguments: Any) -> None:
    call = tool_call(_call_id(item), flat_name(name, item.get("namespace")), arguments)
    _assistant_turn(chat).setdefault("tool_calls", []).append(call)


def _add_result(chat: list[Json], item: Json, parts: list[Json]) -> None:
    chat.append({"role": "tool", "tool_call_id": _call_id(item), "content": parts})


def _call_id(item: Json) -> Any:
    """The output of a local shell has its call's id in `id`."""
    return item.get("call_id") or (item.get("id") if item["type"].startswith("local_shell") else None)


def _defined_arguments(call: Json) -> Any:
    match call:
        case {"arguments": dict(arguments)} | {"action": dict(arguments)} | {"operation": dict(arguments)}:
            return arguments
    return {key: value for key, value in call.items() if key not in _BOOKKEEPING}


def _defined_output(result: Json) -> Json:
    match result.get("output"):
        case None:
            return text_part(str(result.get("status") or ""))
        case str(text):
            return text_part(text)
        case {"type": "computer_screenshot", "image_url": url}:
            return url_part(url, is_optional=True)
        case {"type": str(kind)} | [{"type": str(kind)}, *_]:  # Such as a screenshot.
            return placeholder_part(kind)
        case output:
            return text_part(json.dumps(output, ensure_ascii=False))


def _parts(content: Any, where: str, notes_media: bool) -> list[Json]:
    parts = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case str(text) | {"text": str(text)} | {"refusal": str(text)}:
                parts.append(text_part(text))
            case {"type": "input_image"}:
                parts.append(url_part(part.get("image_url"), notes_media))
            case {"type": str(kind)} if notes_media and not kind.endswith("text"):
                parts.append(placeholder_part(kind))
            case _:
                raise invalid(
                    "input",
                    f"{where} has a part that is not text, and only text and images are read. Remove that part.",
                )
    return parts
