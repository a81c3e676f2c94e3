"""Builds the right family from a checkpoint."""

from collections.abc import Callable
from typing import Any

import jax

from jaxspec.models.checkpoints import Checkpoint
from jaxspec.models.errors import InputError
from jaxspec.models.gpt2 import GPT2
from jaxspec.models.llama import Llama, Qwen2
from jaxspec.models.ops.interface import Ops
from jaxspec.models.settings import Settings
from jaxspec.models.target import Target
from jaxspec.models.weights import Weights

# By config.json's `model_type`, or a GGUF's `general.architecture`.
FAMILIES: dict[str, type[Target]] = {"gpt2": GPT2, "llama": Llama, "mistral": Llama, "qwen2": Qwen2}


def family_of(checkpoint: Checkpoint) -> type[Target]:
    name = checkpoint.config.get("general.architecture" if checkpoint.format == "gguf" else "model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise InputError(
            f"{checkpoint.name} has the architecture {name!r:.80}, which jaxspec does not know. "
            f"Use a model of one of these: {', '.join(FAMILIES)}."
        )
    return FAMILIES[name]


def build_target(
    checkpoint: Checkpoint, ops: Ops, quantize: str | None = None, on_read: Callable[[int], None] | None = None
) -> Target:
    """Without `on_read` the model has shapes and no weights, which checks a file before anything large is read."""
    family = family_of(checkpoint)
    weights = Weights(checkpoint, family.gguf_names, ops, quantize, on_read)
    target = family(Settings.of(checkpoint), weights)
    weights.require_all_used()
    return target


def byte_count(tree: Any) -> int:
    """The size of a pytree of arrays or of their shapes."""
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))
