"""Turns generated tokens into a reply as they arrive."""

import codecs
import re
from collections.abc import Iterable, Sequence

from jaxspec.errors import INVALID_VALUE, InputError
from jaxspec.text.calls.json_text import to_json
from jaxspec.text.calls.syntax import QUOTE, Tools
from jaxspec.text.replies.harmony_parser import HarmonyParser
from jaxspec.text.replies.parsers import Parser, TagParser
from jaxspec.text.reply import CallDelta, Reply, ToolCall
from jaxspec.text.templates.formats import ChatFormat
from jaxspec.text.tokens.tokenizer import Tokenizer

# Surrogates stand for control tokens while stop strings are matched. Decoded text never holds one.
_STAND_INS = range(0xD800, ord(QUOTE))
_WITHOUT_STAND_INS = dict.fromkeys(_STAND_INS)


class TextStream:
    """Releases text once it is whole characters and cannot be the start of a marker or a stop string.

    Without a `format`, all text is the answer. Tagged tool calls are read only where `tools` were offered.
    A reply that a grammar holds `is_guided`: only what the grammar holds as a call is read as one.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt_ids: Sequence[int],
        stop: str | Sequence[str] = (),
        format: ChatFormat | None = None,
        tools: Tools | None = None,
        is_guided: bool = False,
    ) -> None:
        self.tokenizer = tokenizer
        stops = [stop] if isinstance(stop, str) else list(stop)
        if not all(isinstance(text, str) and text for text in stops):
            raise InputError(
                "A stop string is empty or not text. Give each at least one character.", "stop", INVALID_VALUE
            )
        self._stop_tokens = {index: text for text in stops if (index := tokenizer.added_id(text)) is not None}
        self._stop_token: str | None = None
        named = (index for index in sorted(tokenizer.control_ids) if any(self._name(index) in text for text in stops))
        self._stand_ins = dict(zip(named, map(chr, _STAND_INS), strict=False))
        self._output = _Output({spelling: text for text in stops for spelling in (text, self._with_stand_ins(text))})
        self._parser = Parser(self._output)
        ending = tokenizer.ending_of(prompt_ids) if format else ""
        if format and format.name == "harmony":
            self._parser = HarmonyParser(self._output, format, tools or (), ending)
        elif format and (format.reasoning_tags or (format.calls and tools)):
            self._parser = TagParser(self._output, format, tools or (), ending, is_guided)
        # A marker that has a control token counts only as that token. Any other is looked for in the text.
        ids = {name: tokenizer.control_id(name) for name in self._parser.markers}
        self._marker_names = {index: name for name, index in ids.items() if index is not None}
        self._scanner = _Scanner(self._parser, [name for name, index in ids.items() if index is None])
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._drops_space = tokenizer.starts_with_space(prompt_ids)

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the reply."""
        return self._output.stop_string or self._stop_token

    @property
    def is_reasoning(self) -> bool:
        return self._parser.is_reasoning

    @property
    def may_reason(self) -> bool:
        return self._parser.may_reason

    @property
    def is_between_characters(self) -> bool:
        return not self._decoder.getstate()[0]

    def push(self, token_id: int) -> None:
        token_id = int(token_id)
        if token_id in self._stop_tokens:
            self._stop_token = self._stop_tokens[token_id]
        elif token_id in self._marker_names:
            self._flush()
            self._parser.marker(self._marker_names[token_id])
        elif token_id in self._stand_ins:
            self._flush()
            if self._parser.is_in_answer:
                self._parser.text(self._stand_ins[token_id])
        elif token_id not in self.tokenizer.control_ids:
            data = self.tokenizer.token_bytes(token_id)
            if self._drops_space and data:
                data, self._drops_space = data.removeprefix(b" "), False
            self._scanner.push(self._decoder.decode(data))

    def take(self) -> Reply:
        """What has become safe to show since the last call."""
        self._parser.report()
        reply, self._output.reply = self._output.reply, Reply()
        return reply

    def finish(self, is_cut_off: bool = False) -> Reply:
        """All that is not yet taken, with whatever was held back. `is_cut_off` says that a limit ended the reply."""
        self._flush()
        self._parser.finish(is_cut_off)
        self._output.flush()
        return self.take()

    def _name(self, index: int) -> str:
        return self.tokenizer.token_bytes(index).decode(errors="replace")

    def _with_stand_ins(self, text: str) -> str:
        for index, stand_in in self._stand_ins.items():
            text = text.replace(self._name(index), stand_in)
        return text

    def _flush(self) -> None:
        self._scanner.push(self._decoder.decode(b"", final=True))
        self._scanner.flush()


class _Scanner:
    """Finds markers in text, however tokens divide them."""

    def __init__(self, parser: Parser, markers: list[str]) -> None:
        self._parser, self._markers = parser, markers
        self._split = re.compile(f"({'|'.join(map(re.escape, markers)) or '(?!)'})").split
        self._held = ""

    def push(self, text: str) -> None:
        *parts, rest = self._split(self._held + text)
        for index in range(0, len(parts), 2):
            self._parser.text(parts[index])
            self._parser.marker(parts[index + 1])
        safe = _safe_length(rest, self._markers)
        self._held = rest[safe:]
        self._parser.text(rest[:safe])

    def flush(self) -> None:
        self._parser.text(self._held)
        self._held = ""


class _Output:
    """Gathers what the parser finds, up to the first stop string in the answer."""

    def __init__(self, stops: dict[str, str]) -> None:
        """`stops` maps each text to look for to the stop string that it spells."""
        self._stops, self._held = stops, ""
        self._calls_begun = 0
        self._reported: tuple[str, str] | None = None  # the open call's name, and its arguments so far
        self.reply = Reply()
        self.stop_string: str | None = None

    def answer(self, text: str) -> None:
        if not self.stop_string:
            self.reply.text += self._release(text).translate(_WITHOUT_STAND_INS) if self._stops else text

    def reason(self, text: str) -> None:
        if not self.stop_string:
            self.reply.reasoning += text

    def partial_call(self, name: str, arguments: str) -> None:
        if self.stop_string:
            return
        if self._reported is None:
            self.reply.call_deltas.append(CallDelta(self._calls_begun, name, arguments))
            self._calls_begun += 1
        elif self._extends_report(name, arguments) and (rest := arguments[len(self._reported[1]) :]):
            deltas, index = self.reply.call_deltas, self._calls_begun - 1
            last = deltas.pop() if deltas else CallDelta(index, None, "")  # one delta a call, in each part of a reply
            deltas.append(CallDelta(index, last.name, last.arguments + rest))
        else:
            return
        self._reported = name, arguments

    def call(self, call: ToolCall) -> None:
        if not self.stop_string:
            arguments = to_json(call.arguments)
            if not self._extends_report(call.name, arguments):  # a repeated key has replaced what was reported
                self.drop_call()
            self.partial_call(call.name, arguments)
            self.reply.tool_calls.append(call)
            self._reported = None

    def drop_call(self) -> None:
        self._reported = None

    def flush(self) -> None:
        self.reply.text += self._held.translate(_WITHOUT_STAND_INS)
        self._held = ""

    def _extends_report(self, name: str, arguments: str) -> bool:
        return self._reported is not None and name == self._reported[0] and arguments.startswith(self._reported[1])

    def _release(self, new_text: str) -> str:
        text = self._held + new_text
        # The stop string that ends first wins, so the result does not depend on how tokens divide the text.
        spans = [(start + len(stop), start, stop) for stop in self._stops if (start := text.find(stop)) >= 0]
        if spans:
            _, start, stop = min(spans)
            self.stop_string, self._held = self._stops[stop], ""
            return text[:start]
        safe = _safe_length(text, self._stops)
        self._held = text[safe:]
        return text[:safe]


def _safe_length(text: str, sought: Iterable[str]) -> int:
    """Of `text` without its longest ending that begins one of those sought."""
    length = len(text)
    for each in sought:
        start = text.find(each[0], max(len(text) - len(each), 0))
        while start >= 0 and not each.startswith(text[start:]):
            start = text.find(each[0], start + 1)
        length = length if start < 0 else min(length, start)
    return length
