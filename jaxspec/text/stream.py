"""Turns generated tokens into text as they arrive."""

import codecs
from collections.abc import Sequence

from jaxspec.models.errors import InputError
from jaxspec.text.tokenizer import Tokenizer


class TextStream:
    """Releases text once it is whole characters and cannot be the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], stop: Sequence[str] = ()) -> None:
        self._stops = [stop] if isinstance(stop, str) else list(stop)
        if not all(isinstance(text, str) and text for text in self._stops):
            raise InputError("A stop string is empty or not text. Give each at least one character.")
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        # SentencePiece's leading space is real where the output continues a text, and not where it starts one.
        starts_text = len(prompt_ids) == 0 or int(prompt_ids[-1]) in tokenizer.control_ids
        self._drops_space = tokenizer.adds_leading_space and starts_text
        self.stopped = False

    def push(self, token_id: int) -> str:
        """The text that this token makes safe to show."""
        token_id = int(token_id)
        if self.stopped or token_id in self._tokenizer.control_ids:
            return ""
        data = self._tokenizer.token_bytes(token_id)
        if self._drops_space and data:
            data, self._drops_space = data.removeprefix(b" "), False
        text = self._decoder.decode(data)
        return self._release(text) if self._stops else text

    def finish(self) -> str:
        """Whatever was held back."""
        if self.stopped:
            return ""
        text = self._release(self._decoder.decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def _release(self, new_text: str) -> str:
        text = self._held + new_text
        # The stop string that ends first wins, so the result does not depend on how tokens divide the text.
        spans = [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]
        if spans:
            self.stopped, self._held = True, ""
            return text[: min(spans)[1]]
        safe = min((_start_of_partial_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]


def _start_of_partial_match(text: str, stop: str) -> int:
    """Where the longest ending of `text` that begins `stop` starts; `len(text)` if there is none."""
    start = text.find(stop[0])
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
