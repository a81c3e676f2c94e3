"""Fill in the middle: the prompt that asks a code model for the text between a prefix and a suffix."""

from collections.abc import Sequence

from jaxspec.errors import INVALID_VALUE, InputError
from jaxspec.text.tokens.tokenizer import Tokenizer

# Each family's tokens for the prefix, the suffix and the middle.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
    ("<\uff5cfim\u2581begin\uff5c>", "<\uff5cfim\u2581hole\uff5c>", "<\uff5cfim\u2581end\uff5c>"),
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),
)
_FILE_SEPARATORS = ("<|file_sep|>", "<|file_separator|>", "<file_sep>", "<filename>")
_ENDINGS = (*_FILE_SEPARATORS, "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<|repo_name|>", "<reponame>", "\u2581<EOT>")
_ANSWER_ROOM = 512


def _markers(tokenizer: Tokenizer) -> tuple[str, ...]:
    for names in _MARKERS:
        if None not in map(tokenizer.added_id, names):
            return names
    raise InputError(
        "This model has no fill-in-the-middle tokens, so it cannot take a suffix. "
        "Use a code model, such as Granite 3.1 or Qwen2.5-Coder.",
        "suffix",
        INVALID_VALUE,
    )


def endings(tokenizer: Tokenizer) -> list[str]:
    """The tokens with which a model leaves the gap."""
    return [name for name in (*_markers(tokenizer), *_ENDINGS) if tokenizer.added_id(name) is not None]


def prompt_ids(
    tokenizer: Tokenizer, prefix: str, suffix: str, other_files: Sequence[Sequence[str]], context: int | None
) -> list[int]:
    """The line that is being typed starts the middle, so that a keystroke leaves the suffix in the prefix cache."""
    opener, hole, middle = map(tokenizer.added_id, _markers(tokenizer))
    assert opener is not None and hole is not None and middle is not None
    before, after = (tokenizer.encode_as_text(text, context) for text in (prefix, suffix))
    line = next((at for at in reversed(range(len(before))) if b"\n" in tokenizer.token_bytes(before[at])), 0)
    own = [opener, *before[:line], hole, *after, middle, *before[line:]]
    separator = [id for id in map(tokenizer.added_id, _FILE_SEPARATORS) if id is not None][:1]
    others: list[int] = []
    for name, text in reversed(other_files):  # The last are the newest. Those that do not fit are left out.
        ids = separator + tokenizer.encode_as_text(f"{name}\n{text}\n")
        if context and len(ids) + len(others) + len(own) + _ANSWER_ROOM > context:
            break
        others = ids + others
    return tokenizer.opening + others + own
