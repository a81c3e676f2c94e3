"""Models and drafters as the user named them: checked by their headers first, and read only then."""

import dataclasses
import os
from collections.abc import Callable, Sequence

from jaxspec.drafters.interface import Drafter
from jaxspec.drafters.ngram import NgramDrafter
from jaxspec.drafters.small_model import ModelDrafter
from jaxspec.engine.options import ModelOptions
from jaxspec.models.checkpoints import Checkpoint, open_checkpoint
from jaxspec.models.errors import InputError
from jaxspec.models.loading import build_target
from jaxspec.models.ops.interface import Ops
from jaxspec.models.target import Target
from jaxspec.text.tokenizer import Tokenizer, load_tokenizer

OnRead = Callable[[int], None] | None  # Told of bytes as they are read. Without it, a module has shapes and no data.
DraftName = str | os.PathLike[str] | Drafter
Drafts = DraftName | Sequence[DraftName] | None


@dataclasses.dataclass(frozen=True)
class ModelSource:
    checkpoint: Checkpoint
    quantize: str | None

    @property
    def file_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.checkpoint.tensors.values())

    def build(self, ops: Ops, on_read: OnRead = None) -> Target:
        return build_target(self.checkpoint, ops, self.quantize, on_read)


@dataclasses.dataclass(frozen=True)
class DraftSource:
    name: str
    build: Callable[[Target, OnRead], Drafter]
    file_bytes: int = 0


def open_model(model: str | os.PathLike[str], quantize: str) -> ModelSource:
    return ModelSource(open_checkpoint(model), None if quantize == "none" else quantize.upper())


def open_drafts(drafts: Drafts, model: ModelSource, tokenizer: Tokenizer, options: ModelOptions) -> list[DraftSource]:
    names = drafts if isinstance(drafts, list | tuple) else [drafts]
    opened = [_open_draft(name, model, tokenizer, options) for name in names if name not in (None, "none")]  # type: ignore[arg-type]
    return sorted(opened, key=lambda draft: draft.file_bytes)  # Cheap drafters are asked first.


def _open_draft(name: DraftName, model: ModelSource, tokenizer: Tokenizer, options: ModelOptions) -> DraftSource:
    if isinstance(name, Drafter):
        return DraftSource(type(name).__name__, lambda target, on_read: name)
    if name in ("auto", "ngram"):
        return DraftSource("ngram", lambda target, on_read: NgramDrafter(target.ops))
    if name == "mtp":
        raise InputError(
            f"--draft mtp needs a multi-token prediction head, and {model.checkpoint.name} has none that jaxspec "
            "can run. Use --draft auto, or name a smaller model."
        )
    if isinstance(name, str) and name.isalnum() and not os.path.exists(name):
        raise InputError(f"--draft is {name!r}. Use auto, none, ngram, mtp, or the path or Hub id of a smaller model.")
    source = open_model(name, "q8_0" if options.draft_precision == "auto" else "none")
    tokenizer.require_same_vocabulary(load_tokenizer(source.checkpoint), source.checkpoint.name)
    return DraftSource(
        source.checkpoint.name,
        lambda target, on_read: ModelDrafter(source.build(target.ops, on_read), target.vocabulary_size),
        source.file_bytes,
    )
