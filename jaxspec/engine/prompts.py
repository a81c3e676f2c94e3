"""From what a caller gives to the token ids that the target reads."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxspec.models.errors import InputError
from jaxspec.text.tokenizer import Tokenizer

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]


def encode_prompt(
    tokenizer: Tokenizer, prompt: Prompt, system: str | None, raw: bool, tools: Sequence[dict[str, Any]] | None
) -> Sequence[int]:
    if not isinstance(prompt, str | list | tuple | np.ndarray) or not len(prompt):
        raise InputError(
            "The prompt is empty, or of an unknown kind. Give text, a list of messages or a list of token ids."
        )
    if isinstance(prompt[0], numbers.Integral):
        return prompt  # type: ignore[return-value]
    messages: list[Any] = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
    if not raw:
        return tokenizer.encode_chat([{"role": "system", "content": system}] * (system is not None) + messages, tools)
    text = messages[0].get("content") if isinstance(messages[0], Mapping) else None
    if len(messages) > 1 or system is not None or not isinstance(text, str):
        raise InputError(
            "--raw continues one text, with no roles. Leave out --raw, or give plain text and no --system."
        )
    return tokenizer.encode(text)


def checked_ids(token_ids: Sequence[int], vocabulary_size: int) -> list[int]:
    ids = np.asarray(token_ids)
    if ids.ndim != 1 or not ids.size or ids.dtype.kind not in "iu" or ids.min() < 0 or ids.max() >= vocabulary_size:
        raise InputError(
            f"Token ids must be a list of at least one whole number, each from 0 to {vocabulary_size - 1:,}."
        )
    return ids.tolist()
