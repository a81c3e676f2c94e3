"""`jaxspec.load`."""

import os
from typing import Any

from jaxspec.engine.engine import Engine, LoadedModel
from jaxspec.engine.options import DEFAULT_MODEL, ModelOptions, require_draft_tokens
from jaxspec.engine.runtime import configure_jax
from jaxspec.engine.sources import Drafts, open_model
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
    checked = ModelOptions(**options)
    require_draft_tokens(draft_tokens)
    configure_jax()
    device = choose_device(None if checked.device == "auto" else checked.device)
    ops = choose_ops(checked.backend, device.platform)
    source = open_model(model, checked.quantize)
    outline = source.build(ops)
    return Engine(LoadedModel(source, outline, load_tokenizer(source.checkpoint), checked, device), draft, draft_tokens)
