"""Checks the text, messages and tools that callers hand in."""

from typing import Any

from jaxspec.errors import INVALID_VALUE, InputError
from jaxspec.files import MAX_JSON_DEPTH, is_nested_deeper

Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")


def bad_prompt(message: str) -> InputError:
    return InputError(message, "prompt", INVALID_VALUE)


def require_unicode(text: Any) -> None:
    if not isinstance(text, str):
        raise bad_prompt(f"Text must be a string, not {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise bad_prompt(
            f"The text is not valid Unicode: it has the lone surrogate U+{ord(text[error.start]):04X} at character "
            f"{error.start + 1}. Remove it, or give the text as UTF-8."
        ) from None


def checked_messages(messages: Any) -> list[Message]:
    """A copy of `messages` in which every content is one string."""
    if not isinstance(messages, list | tuple) or not messages:
        raise bad_prompt('Messages must be a non-empty list, such as [{"role": "user", "content": "Hello"}].')
    require_shallow(list(messages), "prompt")
    return [_checked_message(message, number) for number, message in enumerate(messages, 1)]


def checked_tools(tools: Any) -> list[dict[str, Any]] | None:
    if tools is None:
        return None
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, dict) for tool in tools):
        raise InputError(
            'Tools must be a list of objects, such as [{"type": "function", "function": {...}}].',
            "tools",
            INVALID_VALUE,
        )
    require_shallow(list(tools), "tools")
    return list(tools) or None


def require_shallow(value: list[Any] | dict[str, Any], field: str) -> None:
    if is_nested_deeper(value, MAX_JSON_DEPTH):
        raise InputError(
            f"The chat is nested deeper than the limit of {MAX_JSON_DEPTH} levels. Flatten it.", field, INVALID_VALUE
        )


def _checked_message(message: Any, number: int) -> Message:
    if not isinstance(message, dict):
        raise bad_prompt(f'Message {number} is not an object. Write it as {{"role": "user", "content": "..."}}.')
    if message.get("role") not in ROLES:
        raise bad_prompt(f"Message {number} has the role {message.get('role')!r:.80}. Use one of {', '.join(ROLES)}.")
    content = message.get("content")
    if content is None and message["role"] in ("assistant", "tool", "function"):  # the model or a tool said nothing
        content = ""
    elif isinstance(content, list):
        content = "\n".join(filter(None, (part_text(part, number) for part in content)))
    if not isinstance(content, str):
        raise bad_prompt(f"Message {number} has no text. Give its content as a string.")
    require_unicode(content)
    return message | {"content": content}


def part_text(part: Any, number: int) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
    raise bad_prompt(f"Message {number} has a part that is not text. Only text and images are read; remove that part.")
