"""Sorts a stream of text and markers into answer, reasoning and tool calls.

No decision depends on where one piece of text ends and the next begins, so every split of a stream reads the same.
"""

import re
from typing import Protocol

from jaxspec.text.calls import CallSyntax, Tools, json_arguments
from jaxspec.text.reply import ToolCall


class Sink(Protocol):
    def answer(self, text: str) -> None: ...
    def reason(self, text: str) -> None: ...
    def call(self, call: ToolCall) -> None: ...


class Parser:
    """Plain text: all of it is the answer."""

    markers: tuple[str, ...] = ()

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def text(self, text: str) -> None:
        self._sink.answer(text)

    def marker(self, name: str) -> None:
        self.text(name)

    def finish(self) -> None:
        """Gives up whatever is held back."""


class TagParser(Parser):
    """Reasoning between tags at the start, then an answer with calls in it. A marker out of place is text."""

    def __init__(
        self, sink: Sink, tags: tuple[str, str] | None, calls: CallSyntax | None, tools: Tools, prompt_ending: str
    ) -> None:
        super().__init__(sink)
        self._calls, self._tools = calls, tools
        self._think, self._unthink = tags or ("", "")
        call_markers = (calls.opener, calls.closer, *calls.separators) if calls else ()
        self.markers = tuple(filter(None, (self._think, self._unthink, *call_markers)))
        self._is_reasoning = bool(self._think and prompt_ending.rstrip().endswith(self._think))
        self._at_start = True  # nothing but white space and an opening tag so far
        self._has_answer = False
        self._follows_marker = bool(self._unthink and prompt_ending.rstrip().endswith(self._unthink))
        self._gap = ""  # white space, which is layout if a marker comes next
        self._call: list[str] | None = None  # the opener, then the text so far

    def text(self, text: str) -> None:
        if self._call is not None:
            self._call.append(text)
        elif not (body := text.rstrip()):
            self._hold(text)
        elif self._is_reasoning:
            self._sink.reason(body.lstrip() if self._at_start else self._gap + body)
            self._at_start, self._gap = False, text[len(body) :]
        elif self._at_start and self._calls and self._calls.opener_is_optional and body.lstrip()[0] == "{":
            self._gap += text[: -len(text.lstrip())]
            self._at_start, self._call = False, ["", text.lstrip()]
        else:
            self._answer(text)

    def marker(self, name: str) -> None:
        calls = self._calls
        if self._call is not None and calls:
            if name not in (calls.opener, calls.closer) or calls.ends_inside_value("".join(self._call[1:])):
                self._call.append(name)
            elif name == calls.closer:
                self._end_call(name)
            else:
                self._end_call("")
                self._call = [name]
        elif name == self._think and self._at_start:
            self._is_reasoning = True
        elif name == self._unthink and (self._is_reasoning or self._at_start):
            self._is_reasoning, self._at_start, self._follows_marker, self._gap = False, False, True, ""
        elif calls and name == calls.opener and not self._is_reasoning:
            self._at_start, self._call = False, [name]
        else:
            self.text(name)

    def finish(self) -> None:
        if self._call is not None:
            self._end_call("")
        if not self._is_reasoning and not self._follows_marker:
            self._sink.answer(self._gap)

    def _hold(self, space: str) -> None:
        if self._has_answer and not self._calls:  # no marker can follow, so a stop string need not wait
            self._sink.answer(space)
        else:
            self._gap += space

    def _answer(self, text: str) -> None:
        body = text.rstrip()
        shown = self._gap + body
        self._sink.answer(shown.lstrip("\r\n") if self._follows_marker and not self._has_answer else shown)
        self._at_start, self._has_answer, self._follows_marker, self._gap = False, True, False, ""
        self._hold(text[len(body) :])

    def _end_call(self, closer: str) -> None:
        assert self._call is not None and self._calls
        opener, body, self._call = self._call[0], "".join(self._call[1:]), None
        try:
            found = self._calls.read(body, self._tools)
        except ValueError:
            found = []
        if not found:
            self._answer(opener + body + closer)
            return
        for call in found:
            self._sink.call(call)
        self._follows_marker, self._gap = True, ""


_START, _CHANNEL, _MESSAGE = "<|start|>", "<|channel|>", "<|message|>"
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")
_BARE_HEADER = re.compile(r"\s*(<\|start\|>\w*)?\s*(<\|channel\|>\w*)?\s*")


class HarmonyParser(Parser):
    """GPT-OSS writes a run of messages. Each one's header says whether it is reasoning, a call or for the user."""

    markers = (_START, _CHANNEL, _MESSAGE, "<|constrain|>", *_ENDS)

    def __init__(self, sink: Sink, prompt_ending: str) -> None:
        super().__init__(sink)
        self._header, self._has_marker = "", False
        self._kind: str | None = None  # of the open message: reasoning, answer or call; None inside a header
        self._arguments: list[str] = []
        self._breaks = {"reasoning": "", "answer": ""}  # what parts a message from the last of its kind
        self._shown: set[str] = set()
        opened = prompt_ending.rpartition(_START)[2]
        if _MESSAGE in opened and not any(end in opened for end in _ENDS):
            self._open(opened)

    def text(self, text: str) -> None:
        if self._kind == "call":
            self._arguments.append(text)
        elif self._kind:
            self._show(self._kind, text)
        else:
            self._header += text
            start = self._header.lstrip()[:3]
            if not "to=".startswith(start) and not self._has_marker:  # the model has left out the header
                self._kind, header, self._header = "answer", self._header, ""
                self._show("answer", header)

    def marker(self, name: str) -> None:
        if name in (_START, *_ENDS) or (name == _CHANNEL and self._kind):
            self.finish()
        if self._kind:
            self.text(name)
        elif name == _MESSAGE:
            self._open(self._header)
        elif name not in _ENDS:
            self._header, self._has_marker = self._header + name, True

    def finish(self) -> None:
        """Ends the open message."""
        if self._kind == "call":
            self._end_call("".join(self._arguments))
        elif not self._kind and not _BARE_HEADER.fullmatch(self._header):
            self._show("answer", self._header)
        self._breaks |= dict.fromkeys(self._shown, "\n")
        self._header, self._has_marker, self._kind, self._arguments = "", False, None, []

    def _open(self, header: str) -> None:
        is_reasoning = f"{_CHANNEL}analysis" in header
        self._header = header
        self._kind = "call" if _RECIPIENT.search(header) else "reasoning" if is_reasoning else "answer"

    def _show(self, kind: str, text: str) -> None:
        if text:
            (self._sink.reason if kind == "reasoning" else self._sink.answer)(self._breaks[kind] + text)
            self._breaks[kind] = ""
            self._shown.add(kind)

    def _end_call(self, arguments: str) -> None:
        try:
            if not arguments.strip():
                raise ValueError("cut off before its arguments")
            self._sink.call(ToolCall(_RECIPIENT.findall(self._header)[0], json_arguments(arguments)))
        except ValueError:
            self._show("answer", self._header + _MESSAGE + arguments)
