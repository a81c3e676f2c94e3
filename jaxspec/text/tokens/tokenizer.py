"""Text to token ids and back, for any checkpoint."""

import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers

from jaxspec.checkpoints import Checkpoint
from jaxspec.errors import ContextLengthError
from jaxspec.text.messages import Message, bad_prompt, checked_messages, checked_tools, require_shallow, require_unicode
from jaxspec.text.templates.chat_template import read_chat_template
from jaxspec.text.templates.chat_writer import ChatWriter
from jaxspec.text.templates.control_guard import ControlGuard
from jaxspec.text.templates.formats import ChatFormat, detect_format
from jaxspec.text.tokens.folder_tokenizer import read_folder_vocabulary
from jaxspec.text.tokens.gguf_tokenizer import read_gguf_vocabulary
from jaxspec.text.tokens.vocabulary import Spelling, Vocabulary, stop_ids

Spell = Callable[[str, Callable[[str], list[int]]], list[int]]

_ENDING_TOKENS = 24
_UNMERGED = "\x02"  # joins no token with what follows it, so it can take SentencePiece's leading space
# A text of more characters than this for each token of the context is first counted in pieces.
_CHARACTERS_PER_TOKEN = 8
_PIECE_LENGTH = 2**16
_TOKENS_PER_CUT = 128  # allowed for a token that a cut shatters: the longest have about so many bytes


class Tokenizer:
    """A model's tokenizer and chat template. `size` leaves out the padding that an embedding may have."""

    def __init__(self, vocabulary: Vocabulary, name: str) -> None:
        self.vocabulary = vocabulary
        self._name = name
        backend = vocabulary.backend
        self._added = backend.get_added_tokens_decoder() if backend else {}
        self._spelling = Spelling(backend, vocabulary.size) if backend else None
        self._added_ids = added = {token.content: index for index, token in self._added.items()}
        self._writers: dict[str, ChatWriter] = {}

        self.size: int = vocabulary.size
        self.bos_id: int | None = vocabulary.bos_id
        self.control_ids: frozenset[int] = frozenset(index for index, token in self._added.items() if token.special)
        self.stop_ids: frozenset[int] = stop_ids(vocabulary.eos_ids, added)
        self.has_chat_template: bool = bool(vocabulary.chat_templates.get("default"))
        # SentencePiece puts a space before a text, which is no part of it.
        self.adds_leading_space: bool = self._spelling is not None and self._spelling.adds_leading_space

    def with_chat_template(self, path: str | os.PathLike[str]) -> "Tokenizer":
        """A copy in which the template in this file replaces the model's own."""
        templates = {"default": read_chat_template(path)}
        return Tokenizer(dataclasses.replace(self.vocabulary, chat_templates=templates), self._name)

    def encode(self, text: str, add_special_tokens: bool = True, context: int | None = None) -> list[int]:
        """Token ids of `text`, in which a special token's name stands for that token.

        A text that is far longer than `context` tokens is refused, at the cost of tokenising about that many.
        """
        require_unicode(text)
        self._require_near(context, self._backend, text)
        return self._encode(self._backend, text, add_special_tokens)

    def encode_chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]] | None = None,
        reasoning: str | None = None,
        variables: Mapping[str, Any] | None = None,
        continue_final_message: bool | None = None,
        context: int | None = None,
    ) -> list[int]:
        """The prompt for the assistant's next words. A control token's name inside a message stays text."""
        return self.chat_prompt(messages, tools, reasoning, variables, continue_final_message, context)[0]

    def chat_prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]] | None = None,
        reasoning: str | None = None,
        variables: Mapping[str, Any] | None = None,
        continue_final_message: bool | None = None,
        context: int | None = None,
        spell: Spell = lambda text, encode: encode(text),
    ) -> tuple[list[int], ChatFormat]:
        """`encode_chat`'s ids, and the format of the output that follows them. `spell` puts in the ids of images."""
        require_shallow(variables := dict(variables or {}), "template_variables")
        tools, history = checked_tools(tools), checked_messages(messages)
        # An assistant's text may hold reasoning that the template drops. All other text reaches the prompt.
        kept = (message["content"].strip() for message in history if message["role"] != "assistant")
        self._require_near(context, self._backend, "\n".join(filter(None, kept)))
        text, format = self._writer(bool(tools)).write(history, tools, reasoning, variables, continue_final_message)
        require_unicode(text)
        self._require_near(context, backend := self._guard.backend_for(text), text)
        # Gemma cannot do without its BOS, which some GGUFs leave out of the template because llama.cpp adds it.
        is_framed = not self.has_chat_template or self.vocabulary.named_tokens.get("bos_token") == "<bos>"
        framing = iter([is_framed])
        return spell(text, lambda piece: self._encode(backend, piece, next(framing, False))), format

    def encode_as_text(self, text: str, context: int | None = None) -> list[int]:
        """Token ids that spell just `text`: a special token's name stays text, and no space is put before it."""
        require_unicode(text)
        self._require_near(context, self._backend, text)
        lead = _UNMERGED if self.adds_leading_space else ""
        backend = self._guard.backend_for(marked := self._guard.mark(text))
        skipped = len(_ids(backend, lead, False))
        parts = self._spaced_names.split(marked) if self._spaced_ids else [marked]
        return [index for part in parts for index in _ids(backend, lead + part, False)[skipped:]]

    def ending_of(self, prompt: Sequence[int]) -> str:
        """Enough of a prompt to show what it leaves open."""
        return self.decode(prompt[-_ENDING_TOKENS:])

    def starts_with_space(self, prompt: Sequence[int]) -> bool:
        """SentencePiece's leading space is real where the output continues a text, and not where it starts one."""
        return self.adds_leading_space and (len(prompt) == 0 or int(prompt[-1]) in self.control_ids)

    def chat_format(self, with_tools: bool = False) -> ChatFormat:
        return detect_format(self._template(with_tools), self._added_ids)

    def added_id(self, name: str) -> int | None:
        return self._added_ids.get(name)

    def control_id(self, name: str) -> int | None:
        index = self._added_ids.get(name)
        return index if index in self.control_ids else None

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        hidden = self.control_ids if skip_special_tokens else ()
        data, drops_space = bytearray(), self.adds_leading_space
        for index in map(int, ids):
            if index not in hidden and (spelt := self.token_bytes(index)):
                data += spelt.removeprefix(b" ") if drops_space else spelt
                drops_space = index in self._spaced_ids
        return data.decode("utf-8", "replace")

    def token_bytes(self, token_id: int) -> bytes:
        """The bytes of one token, which may be part of a character; none for an id outside the vocabulary."""
        return b"" if self._spelling is None else self._spelling[token_id]

    def is_fallback_byte(self, token_id: int) -> bool:
        """Such a token is used only for a character that has no token of its own."""
        return self._spelling is not None and self._spelling.is_fallback_byte(token_id)

    @property
    def reads_text(self) -> bool:
        """False for a model that has weights only, and takes token ids."""
        return self.vocabulary.backend is not None

    def encode_fragments(self, texts: list[str]) -> list[list[int]]:
        """The ids of many short texts, with nothing put around them."""
        return [each.ids for each in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def first_difference(self, other: "Tokenizer") -> int | None:
        """The first id that is another ordinary token in the two vocabularies, if there is one.

        Padding and added tokens may differ, as they do within a family. Files without a tokenizer cannot be compared.
        """
        ours, theirs = self.vocabulary.backend, other.vocabulary.backend
        if ours is None or theirs is None:
            return None
        differing = (
            index for index in range(max(self.size, other.size)) if ours.id_to_token(index) != theirs.id_to_token(index)
        )
        return next((index for index in differing if self._is_ordinary(index) or other._is_ordinary(index)), None)

    def _template(self, with_tools: bool) -> str:
        templates = self.vocabulary.chat_templates
        return templates.get("tool_use" if with_tools and "tool_use" in templates else "default", "")

    def _writer(self, with_tools: bool) -> ChatWriter:
        if (source := self._template(with_tools)) not in self._writers:
            format, named = self.chat_format(with_tools), self.vocabulary.named_tokens
            self._writers[source] = ChatWriter(source, format, self._name, named, self._guard)
        return self._writers[source]

    def _require_near(self, context: int | None, backend: tokenizers.Tokenizer, text: str) -> None:
        """Refuses a text as soon as a part of it overflows the context. A near miss is left to the exact count."""
        if context is None or len(text) <= _CHARACTERS_PER_TOKEN * context:
            return
        count = 0
        for start in range(0, len(text), _PIECE_LENGTH):
            count += len(_ids(backend, text[start : start + _PIECE_LENGTH], False)) - _TOKENS_PER_CUT
            if count > context:
                raise ContextLengthError(count, context, "Shorten the prompt.", is_lower_bound=True)

    def _is_ordinary(self, index: int) -> bool:
        return index not in self._added and bool(self.token_bytes(index))

    def _encode(self, backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
        ids = _ids(backend, text, add_special_tokens)
        opening = self.opening if add_special_tokens else []
        return ids[len(opening) :] if ids[: 2 * len(opening)] == opening * 2 else ids

    @cached_property
    def _spaced_ids(self) -> frozenset[int]:
        """The added tokens, if SentencePiece's leading space also goes before a text that follows one."""
        if not (self.adds_leading_space and self._added):
            return frozenset()
        ids = _ids(self._backend, f"{self._added[min(self._added)].content}a", False)
        return frozenset(self._added if b"".join(map(self.token_bytes, ids)).endswith(b" a") else ())

    @cached_property
    def _spaced_names(self) -> re.Pattern[str]:
        names = sorted((self._added[index].content for index in self._spaced_ids), key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, names))})")

    @cached_property
    def opening(self) -> list[int]:
        """What the tokenizer puts before a text, such as BOS or GLM's `[gMASK]<sop>`."""
        framed = self._backend.encode("a")
        return framed.ids[: [*framed.special_tokens_mask, 0].index(0)]

    @property
    def _backend(self) -> tokenizers.Tokenizer:
        if self.vocabulary.backend is None:
            raise bad_prompt(
                f"{self._name} has no tokenizer, so it takes token ids only. For text, use a GGUF that holds its "
                "vocabulary, or a folder with tokenizer.json."
            )
        return self.vocabulary.backend

    @cached_property
    def _guard(self) -> ControlGuard:
        return ControlGuard(self._backend)


def _ids(backend: tokenizers.Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    if len(text) < _PIECE_LENGTH:
        return backend.encode(text, add_special_tokens=add_special_tokens).ids
    # Only the batch methods let other threads run meanwhile. They also start a pool of threads.
    return backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids


def load_tokenizer(checkpoint: Checkpoint) -> Tokenizer:
    if checkpoint.folder is None:
        return Tokenizer(read_gguf_vocabulary(checkpoint.config, checkpoint.name), checkpoint.name)
    vocabulary = read_folder_vocabulary(checkpoint.folder, checkpoint.config)
    checkpoint.require_same_texts()
    return Tokenizer(vocabulary, checkpoint.name)
