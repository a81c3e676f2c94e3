"""Reads the settings in a row of a prompts file as the server reads a chat request's."""

import contextlib
import json
import re
from collections.abc import Collection
from typing import Any, ClassVar

from jaxspec.errors import InputError
from jaxspec.serving.errors import ApiError
from jaxspec.serving.events import Generation
from jaxspec.serving.fields import parse
from jaxspec.serving.protocols.chat import ChatBody
from jaxspec.text.prompt_files import PromptRecord
from jaxspec.text.reply import REASONING_LEVELS

_DECIMAL_COMMA = re.compile(r"\A(-?\d+),(\d\d?)\Z")  # With three digits after it, it may divide thousands.

# Servers have fields of these names, but in a row they hold data.
_DATA_COLUMNS = ("text", "task", "template", "guideline", "documents", "conversation", "raw", "choice")


class _AnyName(frozenset[str]):
    def __contains__(self, name: object) -> bool:
        return True


class _RowBody(ChatBody):
    ignored: ClassVar[Collection[str]] = _AnyName()  # A data set has columns of its own.


def row_generation(prompt: PromptRecord) -> Generation:
    stated = {name: _typed(name, value) for name, value in prompt.other_fields.items()}
    stated = {name: value for name, value in stated.items() if not _is_data(name, value)}
    for name in ("reasoning", "thinking"):  # As text, it is a level of --reasoning, or else a data set's own reasoning.
        if isinstance(stated.get(name), str) and (level := stated.pop(name)) in REASONING_LEVELS:
            stated["reasoning_effort"] = "none" if level == "off" else level
    try:
        return parse(_RowBody, stated | {"messages": prompt.messages, "tools": prompt.tools}).generation()
    except ApiError as error:
        raise InputError(str(error)) from None


def _is_data(name: str, value: Any) -> bool:
    if name == "prediction":  # A data set's may be a label or a score.
        return not (isinstance(value, str) or (isinstance(value, dict) and value.get("type") == "content"))
    return name in _DATA_COLUMNS or (name == "format" and isinstance(value, str) and value != "json")


def _typed(name: str, value: Any) -> Any:
    """A table's cells are all text, in which true may be TRUE, 3 may be 3.0, and 0.5 may be 0,5."""
    if isinstance(value, str) and (not name.startswith("stop") or value.startswith("[")):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value.lower() if value.isalpha() else _DECIMAL_COMMA.sub(r"\1.\2", value))
    return int(value) if isinstance(value, float) and value.is_integer() else value
