"""`jaxspec.load`."""

import os
from typing import Any

from jaxspec.engine.engine import Engine
from jaxspec.engine.options import DEFAULT_MODEL, ModelOptions, require_draft_tokens
from jaxspec.engine.runtime import configure_jax
from jaxspec.engine.sources import Drafts, LoadedModel, open_model
from jaxspec.models.ops.selection import choose_device, choose_ops
from jaxspec.text.tokenizer import load_tokenizer


def load(
    model: str | os.PathLike[str] = DEFAULT_MODEL,
    draft: Drafts = "auto",
    *,
    draft_tokens: int | str = "auto",
    **options: Any,
) -> Engine:
    """Loads a Hub id, a folder or a GGUF file. The keyword arguments mirror the flags; docs/api.md lists them."""
    require_draft_tokens(draft_tokens)
    return Engine(outline_model(model, ModelOptions(**options)), draft, draft_tokens)


def outline_model(model: str | os.PathLike[str], options: ModelOptions) -> LoadedModel:
    """From its headers alone."""
    configure_jax()
    device = choose_device(None if options.device == "auto" else options.device)
    ops = choose_ops(options.backend, device.platform)
    source = open_model(model, options.quantize)
    return LoadedModel(source, source.build(ops), load_tokenizer(source.checkpoint), options, device)
