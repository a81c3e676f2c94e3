"""A chat's messages and settings, and the answering of one turn."""

import dataclasses
from typing import TYPE_CHECKING

from jaxspec.cli.printing import Printer, cut_notice, fills_the_context
from jaxspec.engine.options import Request
from jaxspec.errors import CONTEXT_LENGTH_EXCEEDED, InputError, notices
from jaxspec.progress import PromptBar
from jaxspec.text.messages import Message
from jaxspec.text.reply import Reply

if TYPE_CHECKING:
    from jaxspec.engine.answer import Answer
    from jaxspec.engine.engine import Engine
    from jaxspec.engine.results import Result

_ANSWER_ROOM = 2048  # Tokens kept free for an answer of unstated length, until one has needed more.


class Conversation:
    """`messages` keeps every turn, even those that the model no longer sees. `request` has the settings."""

    def __init__(self, engine: "Engine", request: Request, printer: Printer) -> None:
        self.engine, self.request, self.printer = engine, request, printer
        self.start([])

    def start(self, messages: list[Message]) -> None:
        self.messages = messages
        self.attachments: list[str] = []  # They go before the next question.
        self.images: list[str] = []  # So do these, as data: addresses.
        self._first_seen = self._retries = 0
        self._room = min(_ANSWER_ROOM, self.engine.max_context // 4)

    def ask(self, text: str) -> None:
        text = "\n\n".join([*self.attachments, text])
        parts = [
            *({"type": "image_url", "image_url": {"url": url}} for url in self.images),
            {"type": "text", "text": text},
        ]
        question = {"role": "user", "content": parts if self.images else text}
        try:
            self._answer([*self.messages, question], retries=0)
        except InputError as error:
            if (
                self.attachments or self.images
            ) and error.code == CONTEXT_LENGTH_EXCEEDED:  # Or every later question would fail too.
                self.attachments, self.images = [], []
                raise InputError(f"{error} The files from /read and /image have been dropped.") from None
            raise
        finally:
            if self.messages[-2:-1] and self.messages[-2] is question:
                self.attachments, self.images = [], []

    def read_ahead(self) -> None:
        """Has the engine read all that is known of the next prompt, while the user types."""
        started = [{"role": "user", "content": "\n\n".join([*self.attachments, ""])}] if self.attachments else []
        if not self.request.raw:
            self.engine.read_ahead([*self.messages[self._first_seen :], *started], self.request)

    def answer_again(self) -> None:
        questions = _question_indices(self.messages)
        if not questions:
            raise InputError("There is no question to answer again. Ask one first.")
        self._answer(self.messages[: questions[-1] + 1], self._retries + 1)

    def _answer(self, chat: list[Message], retries: int) -> None:
        """The conversation becomes `chat` and its answer, if even a part of one is written."""
        request = self.request
        if request.seed is not None:  # The same seed would write the same answer.
            request = dataclasses.replace(request, seed=(request.seed + retries) % 2**64)
        if request.raw:
            chat = chat[-1:]
        first, answer = self._fitted(chat, request)
        if first > self._first_seen:
            count = len(_question_indices(chat[:first]))
            notices.warning("To make room in the context, the model no longer sees the oldest %s.", _turns(count))
        parts, bar = [], PromptBar()
        answer.on_progress = lambda progress: bar.update(*progress)
        try:
            for chunk in self.engine.run([answer]):
                parts.append(Reply(chunk.text, chunk.reasoning, chunk.tool_calls))
                self.printer.show(chunk)
                if chunk.result:
                    self._report_cut(chunk.result, request.max_tokens)
        except (KeyboardInterrupt, InputError):
            self.printer.interrupt()
            raise
        finally:
            bar.close()
            if parts:
                self.messages = [*chat, Reply.join(parts).as_message()]
                self._first_seen, self._retries = first, retries

    def _fitted(self, chat: list[Message], request: Request) -> "tuple[int, Answer]":
        """The first message to show the model, so that the answer has room; and that answer, prepared.

        Half of the earlier turns go at a time, because whatever stays must then be read again.
        """
        limit = self.engine.max_context
        room = min(request.max_tokens or self._room, limit // 2)
        first = min(self._first_seen, len(chat) - 1)
        while True:
            later = [index for index in _question_indices(chat) if index > first]
            try:
                [answer] = self.engine.prepare(chat[first:], request)
            except InputError as error:
                if error.code != CONTEXT_LENGTH_EXCEEDED or not later:
                    raise
            else:
                if len(answer.prompt) + room <= limit or not later:
                    return first, answer
            first = later[(len(later) - 1) // 2]

    def _report_cut(self, result: "Result", max_tokens: int | None) -> None:
        if fills_the_context(result, max_tokens):
            self._room = max(self._room, 2 * result.stats.generated_tokens)
            notices.warning("%s /regen tries again with more room, if there is any.", cut_notice(result))
        elif result.finish_reason == "length":
            notices.warning("The answer was cut at %s tokens. /set max_tokens changes that limit.", f"{max_tokens:,}")


def _question_indices(messages: list[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message["role"] == "user"]


def _turns(count: int) -> str:
    return "turn" if count == 1 else f"{count} turns"
