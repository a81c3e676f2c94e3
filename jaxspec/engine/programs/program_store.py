"""Finished executables on disk, so that a later start neither traces nor compiles.

An executable is stored under a digest of its lowered program, which holds for any code. Where only jaxspec's own files
traced it, a small entry under the program's *name* points to it, and that one is found without tracing.
"""

import contextlib
import functools
import hashlib
import math
import os
import pickle
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import flax
import jax
import jaxlib
import numpy as np
from jax._src import config as jax_settings  # JAX has no public way to keep one program out of its own cache.

import jaxspec
from jaxspec import cpu_kernels
from jaxspec.storage import PRIVATE_FOLDER, discard, is_own, open_to_others, replacing

MAX_BYTES = 512 << 20  # The least recently used files go first.
_HEADER = b"jaxspec stored program, format 1\n"
_DIGEST_BYTES = 32
# Setting an option, even to its default, gives a program a key in JAX's cache under which nothing is ever written.
_UNCACHED_OPTIONS = {"xla_embed_ir_in_executable": False}

Value = TypeVar("Value")


def executable(lower: Callable[[], jax.stages.Lowered], device: jax.Device, name: str | None) -> jax.stages.Compiled:
    """The stored program of this name, or else what `lower` gives, compiled for one CPU device and stored."""
    name = _with_sources(name)
    if (folder := _folder()) is None:
        return lower().compile()
    if name and (entry := _read(folder, name)) and (found := _load(folder, device, *entry)):
        return found
    lowered = lower()
    if (digest := _digest_of(lowered, device)) is None:
        return lowered.compile()
    entry = digest, lowered.in_tree, lowered.out_tree
    compiled = _load(folder, device, *entry) or _compile(folder, digest, lowered)
    if name and _are_sources_current():
        _write(folder, name, lambda: entry)
    return compiled


def remembered(trace: Callable[[], Value], name: str | None) -> Value:
    """What `trace` gives, which is asked once for each name."""
    if (name := _with_sources(name)) is None or (folder := _folder()) is None:
        return trace()
    if (value := _read(folder, name)) is None:
        value = trace()
        if _are_sources_current():
            _write(folder, name, lambda: value)
    return value


def has(name: str | None) -> bool:
    name, folder = _with_sources(name), _folder()
    return name is not None and folder is not None and _path(folder, name).exists()


def _with_sources(name: str | None) -> str | None:
    # Programs call the native kernels by name, and so depend only on how the library numbers the weight types.
    types = cpu_kernels.is_built() and cpu_kernels.weight_types()
    return f"{name} {sources_digest()} {types}" if name and _are_sources_current() else None


def _are_sources_current() -> bool:
    """A file that is newer than the import of jaxspec may not be what this process runs."""
    with contextlib.suppress(OSError):
        return max((path.stat().st_ctime for path in _sources()), default=math.inf) < jaxspec._IMPORTED_AT
    return False


@functools.cache
def _sources() -> list[Path]:
    folders = os.walk(os.path.dirname(jaxspec.__file__), followlinks=True)
    return sorted(Path(folder, name) for folder, _, names in folders for name in names if name.endswith(".py"))


@functools.cache
def sources_digest() -> str:
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in _sources())).hexdigest()


def _digest_of(lowered: jax.stages.Lowered, device: jax.Device) -> str | None:
    """None for a program with a callback, which holds addresses of this process."""
    text = lowered.as_text()
    # Unused arguments are left out of a program. Only its locations say which of them the others are.
    signature = re.search(r"@main\(.*", lowered.as_text(debug_info=True))
    if "python_cpu_callback" in text or signature is None:
        return None
    used = re.findall(r' loc\("(.*?)"\)', signature[0])
    if len(used) != len(re.findall(r"%arg\d+:", signature[0])):
        return None
    arguments = [(each.shape, each.dtype, each.donated) for each in jax.tree.leaves(lowered.args_info)]
    return hashlib.sha256(f"{device.id}{arguments}{used}{text}".encode()).hexdigest()


def _compile(folder: Path, digest: str, lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """Past JAX's own cache: an executable that came from there lacks its machine code when it is serialised again."""
    from jax.experimental import serialize_executable

    with jax_settings.persistent_cache_min_compile_time_secs(math.inf):
        compiled = lowered.compile(_UNCACHED_OPTIONS)  # type: ignore[arg-type]
    _write(folder, digest, lambda: serialize_executable.serialize(compiled)[0])
    with contextlib.suppress(OSError):  # Another process is evicting too.
        _evict(folder)
    return compiled


def _load(folder: Path, device: jax.Device, digest: str, *trees: Any) -> jax.stages.Compiled | None:
    from jax.experimental import serialize_executable

    if (serialized := _read(folder, digest)) is not None:
        if cpu_kernels.is_built():
            cpu_kernels.register()
        with contextlib.suppress(Exception):  # Whatever XLA refuses is compiled again.
            return serialize_executable.deserialize_and_load(serialized, *trees, device.client, [device])  # type: ignore[call-arg]
    return None


def _folder() -> Path | None:
    """Inside JAX's own cache. Whoever can write there, or above, can run code, so it must be this user's alone."""
    settings = jax.config.values
    cache = settings["jax_enable_compilation_cache"] and settings["jax_compilation_cache_dir"]
    if cache and jax.__version_info__ >= (0, 10):
        with contextlib.suppress(OSError):
            if (folder := Path(cache, "jaxspec")).is_file():
                folder.unlink()
            folder.mkdir(mode=PRIVATE_FOLDER, exist_ok=True)
            return None if open_to_others(folder := folder.resolve()) else folder
    return None


def _path(folder: Path, name: str) -> Path:
    """The same name is another file under other libraries or settings, or on another processor."""
    settings = sorted(item for item in jax.config.values.items() if "cache" not in item[0])
    flags = sorted(item for item in os.environ.items() if item[0].startswith(("XLA_", "FLAX_")))
    versions = sys.version, jax.__version__, jaxlib.__version__, flax.__version__, np.__version__
    return (
        folder
        / hashlib.sha256(repr((name, settings, flags, versions, cpu_kernels.processor_identity())).encode()).hexdigest()
    )


def _seal(path: Path, payload: bytes) -> bytes:
    return _HEADER + hashlib.sha256(path.name.encode() + payload).digest()


def _read(folder: Path, name: str) -> Any:
    """None for a file that is missing, damaged, misplaced or another's. Only what was written whole is unpickled."""
    path, start = _path(folder, name), len(_HEADER) + _DIGEST_BYTES
    with contextlib.suppress(Exception):
        data = path.read_bytes() if is_own(path) else b""
        if data[:start] == _seal(path, data[start:]):
            with contextlib.suppress(OSError):
                path.touch()
            return pickle.loads(data[start:])
    return None


def _write(folder: Path, name: str, value: Callable[[], Any]) -> None:
    path = _path(folder, name)
    with contextlib.suppress(Exception):  # A full disk, or what cannot be serialised, costs only the next start's time.
        payload = pickle.dumps(value())
        if path.is_dir():
            discard(path)
        with replacing(path, sync=False) as partial:
            partial.write_bytes(_seal(path, payload) + payload)


def _evict(folder: Path) -> None:
    files = [(each.stat().st_mtime, each.stat().st_size, each.path) for each in os.scandir(folder)]
    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += size
        if total > MAX_BYTES:
            Path(path).unlink(missing_ok=True)
