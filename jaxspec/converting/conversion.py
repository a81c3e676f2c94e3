"""One conversion: every check first, then the file."""

import os
from collections.abc import Callable
from pathlib import Path

import gguf

from jaxspec.checkpoints import Checkpoint, is_head, open_checkpoint
from jaxspec.checkpoints.checkpoint import names_an_assistant
from jaxspec.checkpoints.encoders import has_own_encoder, load_encoder
from jaxspec.checkpoints.gguf_file import SUPPRESSED_TOKENS_KEY
from jaxspec.checkpoints.heads.dflash import is_block_head
from jaxspec.checkpoints.heads.speculators_mtp import is_speculators_mtp
from jaxspec.checkpoints.hub_names import parse_hub_name
from jaxspec.checkpoints.loading import load_target
from jaxspec.converting.architecture import GgufForm, ModelForm
from jaxspec.converting.assistant import AssistantForm
from jaxspec.converting.dflash import DflashForm
from jaxspec.converting.eagle3 import Eagle3Form
from jaxspec.converting.encoder import encoder_path, write_encoder
from jaxspec.converting.output import Metadata, require_new, write_gguf
from jaxspec.converting.tensors import typed
from jaxspec.converting.vocabulary import vocabulary_metadata
from jaxspec.errors import InputError, notices
from jaxspec.models.target import Target
from jaxspec.text.tokens.folder_tokenizer import read_folder_vocabulary

SOURCE_KEY = "general.source.repo_url"
_SAMPLING_KEYS = {"temperature": "temp", "repeat_penalty": "penalty_repeat"}


def convert(
    source: str | os.PathLike[str], out: str | os.PathLike[str], type: str, target: str | os.PathLike[str] | None = None
) -> Path:
    """`type` is that of the matrices: F32, F16, BF16, Q8_0 or Q4_0. A head needs its `target`."""
    path = Path(os.path.expanduser(out))
    require_new(path)
    checkpoint = open_checkpoint(source)
    if checkpoint.folder is None:
        raise InputError(f"{checkpoint.name} is a GGUF already. Give a model in safetensors, or use llama-quantize.")
    if is_speculators_mtp(checkpoint):
        raise InputError(
            f"{checkpoint.name} is in speculators' mtp format, which is not converted. Give it as --draft."
        )
    if is_head(checkpoint) and target is None:
        raise InputError(f"{checkpoint.name} is a draft head, whose GGUF holds its model's tokenizer. Give --target M.")
    if target is not None and not is_head(checkpoint):
        raise InputError(f"--target is for draft heads, and {checkpoint.name} is a whole model. Leave it out.")
    whole = checkpoint if target is None else open_checkpoint(target)
    loaded = load_target(whole)
    model = loaded.module
    form = ModelForm(checkpoint, loaded) if target is None else _head_form(checkpoint)(checkpoint, model)
    metadata = _general(checkpoint, type) | _tokenizer(whole, model.vocabulary_size) | form.metadata
    whole.require_same_texts()
    if encoder := has_own_encoder(checkpoint) and load_encoder(checkpoint, checkpoint, model.width):
        require_new(encoder_path(path))
    write_gguf(path, form.name, metadata, [typed(tensor, type) for tensor in form.tensors])
    if encoder:
        write_encoder(encoder_path(path), encoder, metadata, type)
        notices.info("Wrote its image encoder to %s.", encoder_path(path))
    return path


def _head_form(checkpoint: Checkpoint) -> Callable[[Checkpoint, Target], GgufForm]:
    if names_an_assistant(checkpoint.config):
        return AssistantForm
    return DflashForm if is_block_head(checkpoint) else Eagle3Form


def _tokenizer(checkpoint: Checkpoint, size: int) -> Metadata:
    if checkpoint.folder is None:
        return {key: value for key, value in checkpoint.config.items() if key.startswith("tokenizer.") and value != []}
    return vocabulary_metadata(read_folder_vocabulary(checkpoint.folder, checkpoint.config), size, checkpoint.name)


def _general(checkpoint: Checkpoint, type: str) -> Metadata:
    name = Path(os.path.abspath(checkpoint.name)).name
    metadata = {
        "general.type": "model",
        "general.name": name.encode(errors="replace").decode(),
        "general.file_type": int(gguf.LlamaFileType["ALL_F32" if type == "F32" else f"MOSTLY_{type}"]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    if hub := parse_hub_name(checkpoint.name):
        metadata[SOURCE_KEY] = f"https://huggingface.co/{hub.repo}"
    if checkpoint.suppressed_tokens:
        metadata[SUPPRESSED_TOKENS_KEY] = list(checkpoint.suppressed_tokens)
    sampling = checkpoint.sampling_defaults
    return metadata | {f"general.sampling.{_SAMPLING_KEYS.get(key, key)}": value for key, value in sampling.items()}
