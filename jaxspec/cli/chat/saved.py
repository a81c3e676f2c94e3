"""The file that /save writes and /load reads."""

import json
from pathlib import Path
from typing import Any

from jaxspec.errors import InputError
from jaxspec.storage import require_format, write_atomically
from jaxspec.text.images import has_images, marked
from jaxspec.text.messages import Message, checked_messages, require_unicode
from jaxspec.text.prompt_files import read_text

FORMAT, FORMAT_VERSION = "jaxspec-chat", 1


def save_chat(path: Path, messages: list[Message], model: str) -> None:
    """Replaces an earlier chat, and no other kind of file."""
    if path.exists():
        try:
            _contents(path)
        except InputError:
            raise InputError(f"{path} exists, and is not a saved chat. Choose another name, or delete it.") from None
    contents = {"format": FORMAT, "format_version": FORMAT_VERSION, "model": model, "messages": messages}
    try:
        write_atomically(path.resolve(), json.dumps(contents, indent=2, ensure_ascii=False) + "\n")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another place.") from None


def load_chat(path: Path) -> list[Message]:
    messages = _contents(path).get("messages")
    with InputError.about(f"{path} is damaged"):
        checked = [] if messages == [] else _checked(messages)
        require_unicode(json.dumps(checked, ensure_ascii=False))
    return checked


def _checked(messages: Any) -> list[Message]:
    """Those with images keep their parts. A file that was sent by someone else must not name files to read."""
    if not has_images(messages):
        return checked_messages(messages)
    texts = checked_messages(marked(messages, reads_files=False)[0])
    return [whole if has_images([whole]) else text for whole, text in zip(messages, texts, strict=True)]


def _contents(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        contents = json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else error
        raise InputError(f"{path} is damaged, or not a saved chat ({cause}). Correct it, or name another.") from None
    require_format(contents, path, FORMAT, FORMAT_VERSION)
    return contents
