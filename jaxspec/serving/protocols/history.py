"""What is left out of a conversation, in any protocol: parts that are not text, and Claude Code's billing line."""

import contextlib
import re
from typing import Any

from jaxspec.errors import InputError
from jaxspec.serving.errors import notice_once
from jaxspec.serving.fields import Json
from jaxspec.serving.protocols.base import text_part
from jaxspec.text.images import has_images, is_image, open_image

# It changes with each request, so no prefix would be reused. A proxy may join the next block to it with no line break.
_BILLING_LINE = re.compile(r"^x-anthropic-billing-header:(?:(?: *[\w-]+=[^;\s]*;?)+|.*)\s*", re.MULTILINE)


def newest_input(items: list[Json]) -> int:
    """The index of the last message of the user, or result of a tool.

    Media is refused from there on. Before it, a refusal would end the chat, since clients keep their old turns.
    """
    for index in reversed(range(len(items))):
        if items[index].get("role") in ("user", "tool", "function") or str(items[index].get("type")).endswith("output"):
            return index
    return 0


def url_part(url: Any, is_optional: bool) -> Json:
    """An image. An optional one becomes a note where it cannot be read."""
    return {"type": "image_url", "image_url": {"url": url}, "is_optional": is_optional}


def with_notes(chat: list[Json], reads_images: bool) -> list[Json]:
    def settled(part: Any) -> Any:
        if not (is_image(part) and part.get("is_optional")):
            return part
        with contextlib.suppress(InputError):
            if reads_images and open_image(part["image_url"]["url"], reads_files=False):
                return part
        return placeholder_part("image")

    return [each | {"content": list(map(settled, each["content"]))} if has_images([each]) else each for each in chat]


def placeholder_part(kind: str) -> Json:
    notice_once(f"A chat had a part of type {kind!a:.50}. The model is told that it was left out.")
    return text_part(f"[A part of type {kind:.50} was left out: this model cannot read it.]")


def without_billing_line(chat: list[Json]) -> list[Json]:
    kept = []
    for message in chat:
        content = message.get("content")
        if message.get("role") in ("system", "developer") and (rest := _unbilled(content)) != content:
            notice_once("Leaving the line x-anthropic-billing-header out of system prompts, for the prefix cache.")
            kept += [message | {"content": rest}] if rest else []
        else:
            kept.append(message)
    return kept


def _unbilled(content: Any) -> Any:
    match content:
        case str():
            return _BILLING_LINE.sub("", content)
        case {"type": "text", "text": str(text)} if text:
            return content | {"text": rest} if (rest := _unbilled(text)) else None
        case list():
            return [rest for part in content if (rest := _unbilled(part)) or rest is part]
    return content
