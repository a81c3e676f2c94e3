"""OpenAI's `POST /v1/completions`: text goes on from a prompt, with no template."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar

from pydantic import Field

from jaxspec.engine.options import MAX_LOGPROBS
from jaxspec.serving.errors import invalid, unsupported
from jaxspec.serving.events import Event
from jaxspec.serving.fields import Json, ListOf
from jaxspec.serving.peer_fields import LACKING
from jaxspec.serving.protocols.choices import MAX_CHOICES, ChoicesBody, ChoicesReply
from jaxspec.serving.protocols.logprobs import Columns
from jaxspec.text.tokens.tokenizer import Tokenizer


class Completion(ChoicesBody):
    field_names: ClassVar[Mapping[str, str]] = {"prompt_logprobs": "echo"}
    lacking: ClassVar[Mapping[str, Sequence[Any]]] = {**LACKING, "raw": (True,), "add_special_tokens": (True,)}

    prompt: str | ListOf[int] | ListOf[str] | ListOf[ListOf[int]]
    logprobs: Annotated[int, Field(ge=0, le=MAX_LOGPROBS)] | None = None
    suffix: str | None = None
    echo: bool = False
    best_of: int = 1

    def reply(self, model: str, tokenizer: Tokenizer, prompt_ids: list[list[int]]) -> "CompletionReply":
        echoes = {}
        if self.echo:
            texts = [each if isinstance(each, str) else tokenizer.decode(each) for each in self._prompts()]
            echoes = {choice: texts[choice // self.n] for choice in range(len(prompt_ids))}
        columns = None if self.logprobs is None else [Columns(tokenizer, ids) for ids in prompt_ids]
        return CompletionReply(self, model, echoes, columns)

    def _prompts(self) -> list[Any]:
        is_one = isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int)
        prompts = [self.prompt] if is_one else list(self.prompt)
        if len(prompts) * self.n > MAX_CHOICES:
            raise invalid("prompt", f"The prompts times n exceed the limit of {MAX_CHOICES}. Send fewer at once.")
        return prompts

    def _options(self) -> dict[str, Any]:
        if self.best_of not in (1, self.n):
            raise unsupported("best_of", "best_of is not supported. Ask for n choices with logprobs, and pick one.")
        if self.suffix and self.echo:
            raise unsupported("echo", "echo does not work with a suffix. Leave one out.")
        options: dict[str, Any] = {"raw": True, "logprobs": self.logprobs, "suffix": self.suffix or None}
        # The engine generates nothing only for a prompt that it scores.
        if self.echo and (self.logprobs is not None or self._token_limit() == 0):
            options["prompt_logprobs"] = self.logprobs or 0
        return options


class CompletionReply(ChoicesReply):
    """`echoes` has the prompt that each choice starts with."""

    id_prefix, whole_object, event_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: Completion, model: str, echoes: dict[int, str], columns: list[Columns] | None) -> None:
        super().__init__(body, model)
        self._echoes, self._columns = echoes, columns

    def _content(self, event: Event) -> Json:
        echo = self._echoes.pop(event.choice, None)
        text = (echo or "") + event.text
        if self._columns is None:
            return {"text": text, "logprobs": None}
        columns = self._columns[event.choice]
        before = {} if echo is None else columns.echo(echo, event.prompt_logprobs)
        generated = columns.generated(event.logprobs)
        return {"text": text, "logprobs": {name: before.get(name, []) + generated[name] for name in generated}}
