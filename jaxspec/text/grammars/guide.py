"""Holds an answer to a grammar, through llguidance."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from jaxtyping import UInt32

from jaxspec.errors import INVALID_VALUE, InputError, named
from jaxspec.text.grammars.constraint import Constraint
from jaxspec.text.grammars.enforceable import cause_of, enforceable, require_quick
from jaxspec.text.grammars.lark import Grammar, is_needed
from jaxspec.text.replies.stream import TextStream
from jaxspec.text.templates.formats import ChatFormat
from jaxspec.text.tokens.tokenizer import Tokenizer

if TYPE_CHECKING:
    import llguidance

    from jaxspec.text.grammars.validation import ReplyCheck

_building = threading.Lock()


class Guide:
    def __init__(
        self,
        matcher: "llguidance.LLMatcher",
        stop_ids: frozenset[int],
        field: str,
        new_check: "Callable[[], ReplyCheck] | None",
    ) -> None:
        self._matcher, self._stop_ids, self._field = matcher, stop_ids, field
        self._new_check, self._check = new_check, new_check() if new_check else None

    def copy(self) -> "Guide":
        """For another answer to the same prompt."""
        return Guide(self._matcher.deep_copy(), self._stop_ids, self._field, self._new_check)

    def settle(self, proposed: list[int], room: int, masks: UInt32[np.ndarray, "rows words"]) -> list[int]:
        """The drafts to verify: tokens that the grammar forces, and the proposed ones for as long as they fit in.

        Fills in a mask for each of their rows, and for the one after. A mask depends only on the text before its row.
        """
        matcher, draft = self._matcher, list[int]()
        for mask in masks:
            mask[:] = np.frombuffer(matcher.compute_bitmask(), np.uint32)[: len(mask)]
            self._require_sound()
            [words] = np.nonzero(mask)
            is_forced = len(words) == 1 and int(mask[words[0]]).bit_count() == 1
            token = 32 * int(words[0]) + int(mask[words[0]]).bit_length() - 1 if is_forced else (proposed or [-1])[0]
            is_allowed = token >= 0 and int(mask[token // 32]) >> token % 32 & 1
            if len(draft) >= room or not is_allowed or token in self._stop_ids:
                break
            proposed = proposed[1:] if proposed[:1] == [token] else []
            draft.append(token)
            matcher.consume_token(token)
        matcher.rollback(len(draft))
        return draft

    def advance(self, tokens: list[int]) -> None:
        written = [token for token in tokens if token not in self._stop_ids]
        self._matcher.consume_tokens(written)
        self._require_sound()
        if self._check:
            self._check.read(written, is_last=len(written) < len(tokens))

    def _require_sound(self) -> None:
        if self._matcher.is_error():
            subject = "The JSON schema or the tools' parameters"
            subject = subject if self._field in ("tools", "json_schema") else named(self._field)
            message = f"{subject} cannot be enforced: {cause_of(self._matcher.get_error())}. Simplify that."
            raise InputError(message, self._field, INVALID_VALUE)


class _Vocabulary:
    """In the form that llguidance reads."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.tokens = [tokenizer.token_bytes(id) for id in range(tokenizer.size)]
        self.eos_token_id = min(tokenizer.stop_ids)
        self.special_token_ids = sorted(tokenizer.control_ids | tokenizer.stop_ids)

    def __call__(self, text: Any) -> list[int]:
        return self._tokenizer.encode_as_text(text.decode(errors="replace") if isinstance(text, bytes) else text)


@functools.lru_cache(maxsize=2)
def _token_tree(tokenizer: Tokenizer, size: int) -> "llguidance.LLTokenizer":
    import llguidance

    wrapped = llguidance.TokenizerWrapper(_Vocabulary(tokenizer))
    return llguidance.LLTokenizer(wrapped, n_vocab=max(size, tokenizer.size), eos_token=sorted(tokenizer.stop_ids))


def new_guide(
    tokenizer: Tokenizer, vocabulary_size: int, prompt: Sequence[int], format: ChatFormat | None, constraint: Constraint
) -> Guide | None:
    """None where the answer is free. Without a `format`, the output is bare text."""
    if format is None and constraint.must_call:
        raise InputError(
            "tool_choice acts through the chat template, which raw text and token ids skip. Leave it out.",
            "tool_choice",
            INVALID_VALUE,
        )
    if not is_needed(format or ChatFormat(), constraint) or (format is None and not constraint.holds_answer):
        return None
    field = constraint.pattern[0] if constraint.pattern else "tools" if constraint.schema is None else "json_schema"
    if not tokenizer.stop_ids:
        raise InputError(
            "A schema or a tool call needs an end token, and this model names none. Use another model.",
            field,
            INVALID_VALUE,
        )
    import llguidance

    from jaxspec.text.grammars.validation import ReplyCheck

    format = format or ChatFormat()
    grammar = Grammar(tokenizer, format, enforceable(constraint), prompt)
    if grammar.repeats_definitions:
        require_quick(grammar.text, "tools")
    with _building:
        tree = _token_tree(tokenizer, vocabulary_size)
    matcher = llguidance.LLMatcher(tree, grammar.text, log_level=0)

    def new_check() -> ReplyCheck:
        return ReplyCheck(
            constraint,
            TextStream(tokenizer, prompt, (), format, constraint.callable_tools, is_guided=True),
            format.continued_answer,
        )

    is_checked = constraint.schema is not None or any(function.get("strict") for function in constraint.functions)
    guide = Guide(matcher, tokenizer.stop_ids, field, new_check if is_checked else None)
    guide.advance([])
    is_begun = format.continued_answer and constraint.holds_answer and not constraint.must_call
    if is_begun and not matcher.consume_tokens(tokenizer.encode_as_text(format.continued_answer)):
        if constraint.pattern:
            raise InputError(f"The last message is continued, and breaks {named(field)}. Leave it out.", "prompt")
        raise InputError(
            "The last message is continued, but does not begin a value of the JSON schema. Write it on one line, with "
            'the properties in the schema\'s order and spaced as in {"a": 1, "b": 2}, or leave it out.',
            "prompt",
            INVALID_VALUE,
        )
    return guide
