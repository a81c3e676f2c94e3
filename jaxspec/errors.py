"""The one exception for bad input, the one channel for notices, and what both call an option."""

import contextlib
import contextvars
import logging
from collections.abc import Iterator, Mapping

notices = logging.getLogger("jaxspec")

INVALID_VALUE = "invalid_value"
CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"
OUT_OF_MEMORY = "out_of_memory"

_is_command = False  # For all threads, whereas each request has its own fields.
_fields = contextvars.ContextVar[Mapping[str, str]]("fields")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def named(name: str, value: object = None) -> str:
    """An option as a message's reader writes it: `draft="ngram"` in Python, `--draft ngram`, or a request's field."""
    field = _fields.get({}).get(name)
    if _is_command and not field:
        return flag(name) if value is None else f"{flag(name)} {value}"
    setting = f"={value}" if isinstance(value, int) else f'="{value}"'
    return (field or name) + ("" if value is None else setting)


@contextlib.contextmanager
def naming_flags() -> Iterator[None]:
    global _is_command
    _is_command = True
    try:
        yield
    finally:
        _is_command = False


@contextlib.contextmanager
def naming_fields(fields: Mapping[str, str]) -> Iterator[None]:
    token = _fields.set(fields)
    try:
        yield
    finally:
        _fields.reset(token)


class InputError(ValueError):
    """Something the user gave cannot be used. The message names the cause and the remedy.

    For programs, `field` is the Python name of the option at fault, such as `max_tokens` or `prompt`, and `code` is
    the kind of fault. Either may be None.
    """

    def __init__(self, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.field, self.code = field, code

    @staticmethod
    @contextlib.contextmanager
    def about(subject: str) -> Iterator[None]:
        """Puts `subject` before the message of any `InputError` from the block."""
        try:
            yield
        except InputError as error:
            error.args = (f"{subject}: {error}",)
            raise


class ContextLengthError(InputError):
    """A prompt is too long for the context. Agents look for the wording, and then compact their history."""

    def __init__(self, prompt_tokens: int, max_context: int, remedy: str, is_lower_bound: bool = False) -> None:
        count = f"at least {prompt_tokens:,}" if is_lower_bound else f"{prompt_tokens:,}"
        message = (
            f"The prompt has {count} tokens, and the maximum context length is {max_context} tokens, "
            f"which must hold the answer too. {remedy}"
        )
        super().__init__(message, "prompt", CONTEXT_LENGTH_EXCEEDED)
        self.prompt_tokens, self.max_context = prompt_tokens, max_context
        self._remedy, self.is_lower_bound = remedy, is_lower_bound

    def __reduce__(self) -> tuple[type, tuple[int, int, str, bool]]:
        return type(self), (self.prompt_tokens, self.max_context, self._remedy, self.is_lower_bound)


class StuckError(InputError):
    """It leaves a thread waiting inside JAX, so a program that ends because of it must use `os._exit`."""


def is_exhaustion(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or (
        isinstance(error, RuntimeError | ValueError) and "RESOURCE_EXHAUSTED" in str(error)
    )


@contextlib.contextmanager
def reporting_exhaustion() -> Iterator[None]:
    """A plan can fit and the memory still run out, if another program takes some meanwhile."""
    try:
        yield
    except Exception as error:
        if not is_exhaustion(error):
            raise
        raise InputError(
            f"The device ran out of memory. Close other programs that use it, or use a smaller model, a shorter "
            f"{named('context')}, {named('kv_type', 'q8_0')} or {named('draft', 'ngram')}.",
            code=OUT_OF_MEMORY,
        ) from error


@contextlib.contextmanager
def restoring_interrupts() -> Iterator[None]:
    """JAX turns a Ctrl-C that comes while it compares a call's arguments into a `ValueError`."""
    try:
        yield
    except Exception as error:
        if isinstance(error.__cause__, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise
