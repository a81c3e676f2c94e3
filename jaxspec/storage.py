"""Where jaxspec keeps what it saves for itself, and how it writes files."""

import os
import uuid
from pathlib import Path

import platformdirs


def home() -> Path:
    """Everything under it is safe to delete."""
    return Path(os.environ.get("JAXSPEC_HOME") or platformdirs.user_cache_dir("jaxspec")).expanduser()


def write_atomically(path: str | os.PathLike[str], text: str) -> None:
    """A reader sees the old file or the whole new one, whenever the writer dies."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        partial.write_text(text, encoding="utf-8")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
