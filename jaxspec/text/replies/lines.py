"""Ends a completion of code at a line's end, as editors ask with llama.cpp's `n_indent` and `t_max_predict_ms`."""

import math
import time
from collections.abc import Sequence

from jaxspec.text.replies.stream import TextStream
from jaxspec.text.reply import Reply
from jaxspec.text.tokens.tokenizer import Tokenizer


class LineStream(TextStream):
    """It stops before a line of less than `indent`, and after the first line that ends past the time limit."""

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Sequence[int], stop: Sequence[str], indent: int, limit_ms: int
    ) -> None:
        super().__init__(tokenizer, prompt_ids, stop)
        self._indent, self._seconds = indent, limit_ms / 1000 if limit_ms > 0 else math.inf
        self._deadline: float | None = None
        self._ready, self._has_ended = "", False
        self._margin: str | None = None  # The white space of a new line that has nothing else yet.

    @property
    def stopped(self) -> bool:
        return self._has_ended or super().stopped

    def push(self, token_id: int) -> None:
        self._deadline = self._deadline or time.monotonic() + self._seconds
        super().push(token_id)
        self._read()

    def take(self) -> Reply:
        self._read()
        text, self._ready = self._ready, ""
        return Reply(text)

    def _read(self) -> None:
        for character in super().take().text:
            if self._has_ended:
                return
            if self._margin is not None and character in " \t\r":
                self._margin += character
            elif self._margin is not None and character != "\n" and len(self._margin) < self._indent:
                self._has_ended = True
            else:
                self._ready += (self._margin or "") + character
                self._margin = "" if character == "\n" else None
                self._has_ended = character == "\n" and time.monotonic() > (self._deadline or math.inf)
