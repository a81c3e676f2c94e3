"""The file that `generate --out` writes: a line of JSON for each answer, in the order of the prompts."""

import dataclasses
import fcntl
import hashlib
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxspec.checkpoints import fingerprint
from jaxspec.engine.options import Request
from jaxspec.engine.results import Result
from jaxspec.errors import InputError
from jaxspec.storage import PRIVATE_FILE
from jaxspec.text.prompt_files import PromptRecord

if TYPE_CHECKING:
    from jaxspec.engine.engine import Engine

FORMAT_VERSION = 1
_NOT_IN_THE_TEXT = ("prediction", "max_draft_tokens", "cache_salt", "cache_prompt")


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, default=str).encode()).hexdigest()[:16]


def model_digest(engine: "Engine") -> str:
    source = engine.model.source
    adapter = engine.model.options.lora and Path(engine.model.options.lora).name
    return _digest([fingerprint(source.checkpoint), source.quantize, adapter])


def line_start(prompt: PromptRecord, request: Request, choice: int, model: str) -> bytes:
    """All that is known of a line before its answer. Defaults are left out, so that new options change no digest."""
    stated = {
        field.name: value
        for field in sorted(dataclasses.fields(request), key=lambda field: field.name)
        if (value := getattr(request, field.name)) != field.default and field.name not in _NOT_IN_THE_TEXT
    }
    known = prompt.ids | {"line": prompt.line, "choice": choice, "request": _digest([prompt.messages, stated, model])}
    return json.dumps({"format_version": FORMAT_VERSION} | known)[:-1].encode() + b", "


class BatchFile:
    """Opening it finds the answers that are whole, and drops a last line that was cut off."""

    def __init__(self, path: Path, starts: list[bytes]) -> None:
        self._path, self._starts, self.done = path, starts, 0
        if path.exists() and not path.is_file():
            raise InputError(f"--out {path} is not a file. Name one, or use --json for stdout.")
        try:
            self._file = open(path, "a+b", opener=lambda name, flags: os.open(name, flags, PRIVATE_FILE))  # noqa: SIM115
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"Another run is writing {path}. Wait for it, or name another --out.") from None
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}. Name another --out.") from None
        try:
            self._file.truncate(self._whole_bytes())
        except InputError:
            self.close()
            raise

    def _whole_bytes(self) -> int:
        end = self._file.seek(0)
        for line in self._file:
            start = self._starts[self.done] if self.done < len(self._starts) else None
            if start is None or not (line.startswith(start) or start.startswith(line)):
                raise InputError(
                    f"{self._path} belongs to other prompts, settings or weights, from its line {self.done + 1} on. "
                    "Nothing was changed. Name another --out, or run the command that wrote it."
                )
            if line.endswith(b"\n"):
                self.done, end = self.done + 1, end + len(line)
        return end

    def add(self, result: Result) -> None:
        answer = {
            **{"text": result.text, "reasoning": result.reasoning},
            "tool_calls": list(map(dataclasses.asdict, result.tool_calls)),
            **{"finish_reason": result.finish_reason, "stop_string": result.stop_string},
            **{"prompt_tokens": result.stats.prompt_tokens, "generated_tokens": result.stats.generated_tokens},
        }
        self._file.write(self._starts[self.done] + json.dumps(answer)[1:].encode() + b"\n")
        self._file.flush()
        self.done += 1

    def close(self) -> None:
        self._file.close()
