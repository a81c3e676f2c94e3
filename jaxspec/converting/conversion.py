"""One conversion: every check first, then the file."""

import os
from collections.abc import Iterator
from pathlib import Path

import gguf

from jaxspec.converting.architecture import Architecture
from jaxspec.converting.output import Metadata, Tensor, require_new, write_gguf
from jaxspec.converting.tensors import float_tensor, gguf_tensors
from jaxspec.converting.vocabulary import vocabulary_metadata
from jaxspec.models.checkpoints import Checkpoint, open_checkpoint
from jaxspec.models.errors import InputError, notices
from jaxspec.models.loading import build_target
from jaxspec.models.ops.portable import PortableOps
from jaxspec.models.settings import Settings
from jaxspec.text.folder_tokenizer import read_folder_vocabulary

_SAMPLING_KEYS = {"temperature": "temp", "repeat_penalty": "penalty_repeat"}


def convert(source: str | os.PathLike[str], out: str | os.PathLike[str], type: str) -> Path:
    """`type` is that of the matrices: F32, F16, BF16, Q8_0 or Q4_0."""
    path = Path(os.path.expanduser(out))
    require_new(path)
    checkpoint = open_checkpoint(source)
    if checkpoint.folder is None:
        raise InputError(f"{checkpoint.name} is a GGUF already. Give a model in safetensors, or use llama-quantize.")
    target = build_target(checkpoint, PortableOps())
    architecture = Architecture(Settings.of(checkpoint).over(target.defaults), target)
    vocabulary = read_folder_vocabulary(checkpoint.folder, checkpoint.config)
    metadata = _general(checkpoint, type) | architecture.metadata
    metadata |= vocabulary_metadata(vocabulary, target.vocabulary_size, checkpoint.name)
    if any(name.startswith("mtp.") for name in checkpoint.tensors):
        notices.warning("The multi-token prediction head of %s is left out.", checkpoint.name)

    def tensors() -> Iterator[Tensor]:
        if architecture.rope_divisors is not None:
            yield float_tensor("rope_freqs.weight", architecture.rope_divisors)
        yield from gguf_tensors(checkpoint, target, architecture.expert_width, type)

    write_gguf(path, architecture.name, metadata, tensors)
    return path


def _general(checkpoint: Checkpoint, type: str) -> Metadata:
    name = Path(os.path.abspath(checkpoint.name)).name
    metadata = {
        "general.type": "model",
        "general.name": name.encode(errors="replace").decode(),
        "general.file_type": int(gguf.LlamaFileType["ALL_F32" if type == "F32" else f"MOSTLY_{type}"]),
        "general.quantization_version": gguf.GGML_QUANT_VERSION,
    }
    sampling = checkpoint.sampling_defaults
    return metadata | {f"general.sampling.{_SAMPLING_KEYS.get(key, key)}": value for key, value in sampling.items()}
