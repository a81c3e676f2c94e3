"""`jaxspec.load`."""

import os
from typing import Any

from jaxspec.engine.engine import Engine
from jaxspec.engine.model import outline_model
from jaxspec.engine.options import DEFAULT_MODEL, ModelOptions, require_draft_tokens
from jaxspec.engine.sources import Drafts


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
