"""`POST /tokenize`, `/detokenize` and `/apply-template`, with the field names of llama.cpp and of vLLM."""

from jaxspec.errors import InputError
from jaxspec.serving.backend import Backend
from jaxspec.serving.errors import ApiError, invalid
from jaxspec.serving.events import Generation
from jaxspec.serving.fields import Body, Count, Json, ListOf, either
from jaxspec.serving.protocols.chat_input import chat_messages
from jaxspec.serving.protocols.templated import TemplatedBody


class Tokenize(TemplatedBody):
    content: str | None = either("content", "prompt")
    messages: ListOf[Json] | None = None
    tools: ListOf[Json] | None = None
    add_special: bool | None = either("add_special", "add_special_tokens")

    def answer(self, backend: Backend) -> Json:
        if self.messages is not None:
            options = self._template_options() | {"tools": self.tools}
            stated = {name: value for name, value in options.items() if value is not None}
            tokens = backend.encode(
                Generation([chat_messages(self.messages)], stated, {"prompt": "messages"}, 1, stream=False)
            )
        elif self.content is not None:
            try:
                tokens = backend.tokenizer.encode(self.content, bool(self.add_special))
            except InputError as error:
                raise ApiError.of(error, {"prompt": "content"}) from None
        else:
            raise invalid("content", "content is missing. Give it, or messages.")
        return {"tokens": tokens, "count": len(tokens)}


class ApplyTemplate(Tokenize):
    messages: ListOf[Json]

    def answer(self, backend: Backend) -> Json:
        return {"prompt": backend.tokenizer.decode(super().answer(backend)["tokens"])}


class Detokenize(Body):
    tokens: ListOf[Count]

    def answer(self, backend: Backend) -> Json:
        if max(self.tokens, default=0) >= backend.vocabulary_size:
            raise invalid("tokens", f"tokens must be below {backend.vocabulary_size:,}.")
        text = backend.tokenizer.decode(self.tokens)
        return {"content": text, "prompt": text}  # llama.cpp's name for it, and vLLM's.
