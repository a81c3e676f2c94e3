"""`jaxspec.load`. Importing JAX takes most of a start, so that waits until the weights are being read."""

import contextlib
import gc
import importlib.util
import os
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from jaxspec.engine.options import DEFAULT_MODEL, ModelOptions, require_draft_tokens
from jaxspec.errors import reporting_exhaustion

if TYPE_CHECKING:
    from jaxspec.checkpoints import Checkpoint
    from jaxspec.engine.engine import Engine
    from jaxspec.engine.loading.drafters import Drafts
    from jaxspec.engine.loading.model import ModelName, TokenizerName

_ACCELERATOR_PACKAGES = ("jax_plugins", "libtpu")


def load(
    model: "ModelName" = DEFAULT_MODEL,
    draft: "Drafts" = "auto",
    *,
    draft_tokens: int | str = "auto",
    tokenizer: "TokenizerName | None" = None,
    **options: Any,
) -> "Engine":
    """An engine for a Hub id, a folder, a GGUF file or a module. The keyword arguments mirror the flags.

    A module has no tokenizer of its own, so `tokenizer` names the files that have one. docs/api.md lists the rest.
    """
    require_draft_tokens(draft_tokens)
    checked = ModelOptions(**options)
    with reporting_exhaustion(), _collector_paused(), _opened_early(model, checked) as opened:
        from jaxspec.engine.engine import Engine
        from jaxspec.engine.loading.model import open_target
        from jaxspec.text.templates.chat_template import start_sandbox

        target = open_target(opened, checked, tokenizer)
        if target.tokenizer.has_chat_template:
            start_sandbox()
        return Engine(target, draft, draft_tokens)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Loading makes a million long-lived objects, and looking through them for cycles takes a sixth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _opened_early(model: "ModelName", options: ModelOptions) -> "Iterator[ModelName | Checkpoint]":
    """Reads ahead in a process's first load. Later ones have no imports to overlap, and share the kernels' threads."""
    from jaxspec import cpu_kernels

    is_first = "jaxspec.engine.engine" not in sys.modules
    if not (is_first and isinstance(model, str | os.PathLike) and cpu_kernels.is_built() and _runs_as_stored(options)):
        yield model
        return
    from jaxspec.checkpoints.read_ahead import reading_ahead
    from jaxspec.checkpoints.sources import open_checkpoint, require_target

    cpu_kernels.set_threads(max(1, (options.threads or cpu_kernels.usable_cores()) - 1))  # One core imports.
    checkpoint = open_checkpoint(model, require_target)
    with reading_ahead(checkpoint, with_experts=not options.expert_memory):
        yield checkpoint


def _runs_as_stored(options: ModelOptions) -> bool:
    """Whether the native kernels will take whole matrices in their stored types, as far as that shows without JAX."""
    has_accelerator = any(map(importlib.util.find_spec, _ACCELERATOR_PACKAGES))
    is_on_cpu = options.device == "cpu" or (options.device == "auto" and not has_accelerator)
    is_whole = (options.devices or 1) == 1 and not options.coordinator
    is_native = options.backend in ("auto", "native") and not os.environ.get("JAXSPEC_ISA")  # Each set has its layout.
    return is_on_cpu and is_whole and is_native and options.quantize == "none" and not options.lora
