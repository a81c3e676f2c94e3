"""Process-wide JAX settings. Whatever the program has set for itself stays."""

import contextlib
import functools
import os
from pathlib import Path
from typing import Any

import jax
from jax._src import compilation_cache  # JAX has no public way to check an entry, or to set its mode.

from jaxspec.errors import notices
from jaxspec.storage import PRIVATE_FILE, discard, home_folder, is_own, open_to_others

GPU_SHARE = 0.97


@functools.cache
def configure_jax() -> None:
    # Handing each round to another thread costs more than a small model's sampling. This setting is read
    # when JAX first starts its CPU backend.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    # JAX would take 75% of a GPU at once: too much beside other programs, and too little for a model that fills it.
    if not any(
        name.startswith(("XLA_CLIENT_", "XLA_PYTHON_CLIENT_")) and "PREALLOCATE" not in name for name in os.environ
    ):
        os.environ["XLA_CLIENT_MEM_FRACTION"] = str(GPU_SHARE)
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        with contextlib.suppress(OSError):  # Without a home that can be written, each start compiles.
            if folder := _own_cache_folder():
                jax.config.update("jax_compilation_cache_dir", str(folder))
                jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
                _guard_entries(folder)


def _own_cache_folder() -> Path | None:
    """An executable is code, so only this user may be able to put one there."""
    folder = home_folder("compiled")
    if open_to_others(folder.resolve()) == folder.resolve() and folder.stat().st_uid == os.getuid():
        discard(folder)  # Closing it would keep what was planted in it.
    folder = home_folder("compiled").resolve()
    if exposed := open_to_others(folder):
        notices.warning(
            "Each start compiles anew, since another user can write to %s. Set JAXSPEC_HOME to a folder of your own.",
            exposed,
        )
    return None if exposed else folder


def _guard_entries(folder: Path) -> None:
    """Discards an entry that another user could have written, or that cannot be read.

    JAX writes an entry in place and never replaces one, so one that a full disk cut would stay for ever.
    """
    read, write = compilation_cache.get_executable_and_time, compilation_cache.put_executable_and_time

    def read_or_discard(cache_key: str, *arguments: Any, **options: Any) -> Any:
        if jax.config.jax_compilation_cache_dir != str(folder):  # type: ignore[attr-defined]
            return read(cache_key, *arguments, **options)
        entry = folder / f"{cache_key}-cache"
        with contextlib.suppress(Exception):
            if not os.path.lexists(entry):
                return None, None
            if is_own(entry):
                return read(cache_key, *arguments, **options)
        with contextlib.suppress(OSError):
            discard(entry)
        return None, None

    def write_privately(cache_key: str, *arguments: Any, **options: Any) -> None:
        write(cache_key, *arguments, **options)
        with contextlib.suppress(OSError):
            (folder / f"{cache_key}-cache").chmod(PRIVATE_FILE)

    compilation_cache.get_executable_and_time = read_or_discard  # type: ignore[assignment]
    compilation_cache.put_executable_and_time = write_privately  # type: ignore[assignment]
