"""Process-wide JAX settings. Whatever the program has set for itself stays."""

import contextlib
import functools

import jax

from jaxspec.storage import home


@functools.cache
def configure_jax() -> None:
    # Handing each round to another thread costs more than a small model's sampling. This setting is read
    # when JAX first starts its CPU backend.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        with contextlib.suppress(OSError):  # Without a home that can be written, each start compiles.
            folder = home() / "compiled"
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Whoever can write there can run code.
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
