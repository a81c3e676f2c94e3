"""Turns the messages of OpenAI's chats into those that the engine reads."""

from typing import Any

from jaxspec.serving.fields import Json
from jaxspec.serving.protocols.base import text_part
from jaxspec.serving.protocols.history import newest_input, placeholder_part, url_part, without_billing_line


def chat_messages(messages: list[Json]) -> list[Json]:
    newest, chat = newest_input(messages), []
    for index, stated in enumerate(messages):
        message = _with_image_part(_with_tool_calls(stated))
        if isinstance(parts := message.get("content"), list):
            is_optional = index < newest or message.get("role") == "tool"
            message = message | {"content": [_part(part, is_optional) for part in parts]}
        chat.append(message)
    return without_billing_line(chat)


def _with_tool_calls(message: Json) -> Json:
    """Puts a call or a result of the older form into today's."""
    match message:
        case {"function_call": dict(function), **rest} if not rest.get("tool_calls"):
            return rest | {"tool_calls": [{"type": "function", "function": function}]}  # type: ignore[return-value]
        case {"role": "function"}:
            return message | {"role": "tool"}
    return message


def _with_image_part(message: Json) -> Json:
    """Ollama's clients put images beside the content, where a template would pass over them."""
    match message:
        case {"images": [_, *_] as images, "content": str(text), **rest}:
            urls = ({"type": "image_url", "image_url": f"data:;base64,{each}"} for each in images)
            return rest | {"content": [*urls, text_part(text)]}  # type: ignore[return-value]
    return message


def _part(part: Any, is_optional: bool) -> Any:
    match part:
        case {"type": "image_url", "image_url": {"url": url} | url}:
            return url_part(url, is_optional)
        case {"type": "image" | "image_url"}:
            return url_part(None, is_optional)
        case {"type": str(kind)} if is_optional and kind not in ("text", "refusal") and "text" not in part:
            return placeholder_part(kind)
    return part
