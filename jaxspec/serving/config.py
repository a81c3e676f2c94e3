"""The flags of the server itself. Checking them needs no model and no web framework."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from pathlib import Path

from jaxspec.engine.options import check_options, option
from jaxspec.errors import InputError


def served_name(source: str) -> str:
    """Clients need not learn a model's path."""
    path = Path(source).expanduser()
    return path.absolute().name if path.exists() else source


@dataclasses.dataclass(frozen=True)
class ServerOptions:
    host: str = option("the address to listen on", "H", default="127.0.0.1")
    port: int = option("0 takes any free one", "P", default=8080, within=(0, 65535))
    queue: int = option("answers that may wait beyond those", default=64, within=(0,))
    api_key: str | None = option("what clients must send (default: JAXSPEC_API_KEY)", "KEY")
    api_key_file: str | None = option("a file with a key on each line", "FILE")
    models_dir: str | None = option("also serve the models in this folder", "DIR")
    sleep_idle_seconds: float | None = option("unload a model that is not used", within=(0.1, 1e9), unset=(-1,))
    offline: bool = option("download nothing", default=False)
    alias: str | None = option(
        "the model's name in replies and in /v1/models (default: that of its files)", "NAME", flags=["-a"]
    )
    cors: Sequence[str] = option(
        "let web pages of this origin call; may be repeated",
        "ORIGIN",
        default=(),
        parsing={"action": "append", "type": lambda origin: origin.lower().removesuffix("/")},
    )
    allow_host: Sequence[str] = option(
        "also answer to this name, such as a proxy's; repeatable",
        "NAME",
        default=(),
        parsing={"action": "append", "type": str.lower},
    )
    strict_fields: bool = option("refuse unknown fields of a request (default: log and ignore)", default=False)
    timeout: float = option("seconds for which a client may stall", "S", default=30, within=(0.1, 86400))

    @functools.cached_property
    def keys(self) -> list[str]:
        keys = [self.api_key] if self.api_key else []
        if self.api_key_file is None:
            return keys
        from jaxspec.text.prompt_files import read_text

        lines = map(str.strip, read_text(Path(self.api_key_file).expanduser()).splitlines())
        if not (listed := [line for line in lines if line and not line.startswith("#")]):
            raise InputError(f"{self.api_key_file} has no key, which would let everyone in. Put one on each line.")
        return keys + listed

    def __post_init__(self) -> None:
        check_options(self)
        _ = self.keys
        if self.api_key == "":
            raise InputError("--api-key is empty, which would let everyone in. Give a key, or leave the flag out.")
        if self.alias is not None and not self.alias.strip():
            raise InputError("--alias is empty. Give the name that clients should see, or leave the flag out.")
        for origin in self.cors:
            if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*\s]+", origin):
                raise InputError(f"--cors is {origin!r}. Give an origin such as http://localhost:3000, or * for any.")
        for name in self.allow_host:
            if not re.fullmatch(r"\*|[a-z0-9_.-]+", name):
                raise InputError(
                    f"--allow-host is {name!r}. Give a name with no scheme or port, such as llm.example.com, "
                    "or * for any."
                )
