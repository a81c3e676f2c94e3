"""Turns the messages and tools of Anthropic's API into those of a chat."""

from typing import Any

from jaxspec.serving.errors import ApiError, invalid
from jaxspec.serving.fields import Json
from jaxspec.serving.protocols.base import function_tool, skip_hosted_tool, text_part, tool_call, without_empty
from jaxspec.serving.protocols.history import newest_input, placeholder_part, url_part, without_billing_line

_READ_BLOCKS = ("text", "thinking", "tool_use", "tool_result")


def chat_messages(system: str | list[Json] | None, messages: list[Json]) -> list[Json]:
    parts = [_text_part(block, "system", "system") for block in _blocks(system or [], "system", "system")]
    chat = [{"role": "system", "content": parts}] if parts else []
    newest = newest_input(messages)
    for index, message in enumerate(messages):
        where, role = f"messages[{index}]", message.get("role")
        blocks = _blocks(message.get("content"), "messages", where)
        if role == "assistant":
            chat.append(_assistant(blocks, where))
        elif role in ("user", "system"):
            chat += _results_and_text(role, blocks, where, index < newest)
        else:
            raise invalid("messages", f"{where} has no known role. Use user, assistant or system.")
    return without_billing_line(chat)


def chat_tools(tools: list[Json]) -> list[Json]:
    functions = []
    for tool in tools:
        if tool.get("type") in (None, "custom"):
            functions.append(function_tool(*map(tool.get, ("name", "description", "input_schema", "strict"))))
        else:
            skip_hosted_tool(str(tool["type"]))
    return functions


def _blocks(content: Any, field: str, where: str) -> list[Any]:
    if isinstance(content, str):
        return [text_part(content)]
    if not isinstance(content, list):
        raise invalid(field, f"{where} has no content. Give a string or a list of blocks.")
    return content


def _assistant(blocks: list[Any], where: str) -> Json:
    parts, thoughts, calls = [], [], []
    for block in blocks:
        match block:
            case {"type": "thinking", "thinking": str(thought)}:
                thoughts.append(thought)
            case {"type": "redacted_thinking"}:  # Only Anthropic can read it.
                pass
            case {"type": "tool_use", "id": str(id), "name": str(name), "input": arguments}:
                calls.append(tool_call(id, name, arguments))
            case _:
                parts.append(_text_part(block, "messages", where, notes_media=True))
    optional = without_empty(reasoning_content="\n\n".join(thoughts), tool_calls=calls)
    return {"role": "assistant", "content": parts} | optional


def _results_and_text(role: str, blocks: list[Any], where: str, is_old: bool) -> list[Json]:
    """A chat has a message for each tool's result, and these come directly after the calls."""
    results: list[Json] = []
    parts = []
    for block in blocks:
        match block:
            case {"type": "tool_result", "tool_use_id": str(id)}:
                content = [_result_part(each, where) for each in _blocks(block.get("content") or [], "messages", where)]
                if block.get("is_error"):
                    content.insert(0, text_part("The call failed."))
                results.append({"role": "tool", "tool_call_id": id, "content": content})
            case _:  # An agent puts a file that its tool read beside the result.
                parts.append(_text_part(block, "messages", where, notes_media=is_old or bool(results)))
    return results if results and not parts else [*results, {"role": role, "content": parts}]


def _result_part(block: Any, where: str) -> Json:
    match block:
        case {"type": "tool_reference", "tool_name": str(name)}:
            return text_part(name)
    return _text_part(block, "messages", where, notes_media=True)


def _text_part(block: Any, field: str, where: str, notes_media: bool = False) -> Json:
    if (text := _text(block)) is not None:
        return text_part(text)
    match block:
        case {"type": "image", "source": {"type": "base64", "data": str(data)}} if field != "system":
            return url_part(f"data:;base64,{data}", notes_media)
        case {"type": "image"} if field != "system":
            return url_part(None, notes_media)
        case {"type": str(kind)} if notes_media and kind not in _READ_BLOCKS:
            return placeholder_part(kind)
    raise _unreadable(block, field, where)


def _text(block: Any) -> str | None:
    """The text of a block, with the title and the source where it has them. None if it is not all text."""
    match block:
        case {"type": "text", "text": str(text)} | {"type": "compaction", "content": str(text)}:
            return text
        case {"type": "document", "source": {"type": "text", "data": content} | {"content": content}}:
            labels = block.get("title"), block.get("context")
        case {"type": "search_result", "content": content}:
            labels = block.get("title"), block.get("source")
        case _:
            return None
    texts = [_text(each) for each in content] if isinstance(content, list) else [content]
    if not all(isinstance(text, str) for text in texts):
        return None
    return "\n".join(line for line in (*labels, *texts) if isinstance(line, str))


def _unreadable(block: Any, field: str, where: str) -> ApiError:
    match block:
        case {"type": kind} if kind in _READ_BLOCKS:
            cause = f"a {kind} block that lacks a field, or is in the wrong role. Correct it"
        case {"type": str(kind)}:
            cause = f"a block of type {kind!a:.50}, and this server reads only text and images. Remove that block"
        case _:
            cause = 'a block with no type. Write it as {"type": "text", "text": "..."}'
    return invalid(field, f"{where} has {cause}.")
