"""A model's tokenizer as its files describe it, whatever their format."""

from dataclasses import dataclass, field
from typing import Any

import tokenizers


@dataclass(frozen=True)
class Vocabulary:
    backend: tokenizers.Tokenizer | None  # None where the files hold weights only
    size: int
    bos_id: int | None
    eos_ids: frozenset[int]
    chat_templates: dict[str, str] = field(default_factory=dict)  # by name: "default", perhaps "tool_use"
    named_tokens: dict[str, str] = field(default_factory=dict)  # what templates call bos_token, eos_token, ...


def valid_ids(size: int, *stated: Any) -> list[int]:
    """The usable ids among those that files state singly, as lists, as null or as -1."""
    flat = (item for value in stated for item in (value if isinstance(value, list) else [value]))
    return [item for item in flat if isinstance(item, int) and 0 <= item < size]
