"""A model's image encoder as an mmproj GGUF."""

from pathlib import Path

from jaxspec.checkpoints.encoders import GGUF_KEYS, PATCHES, POSITIONS, PROJECTION, stored_name
from jaxspec.checkpoints.parameters import Loaded
from jaxspec.converting.output import Metadata, Tensor, write_gguf
from jaxspec.converting.tensors import float_tensor, typed
from jaxspec.models.vision.encoder import Encoder
from jaxspec.models.vision.gemma import Gemma3Encoder, Gemma4Encoder
from jaxspec.ops.matrix import Matrix, decode


def encoder_path(model: Path) -> Path:
    return model.with_name(f"mmproj-{model.name}")


def write_encoder(path: Path, loaded: Loaded[Encoder], general: Metadata, type: str) -> None:
    """Four bits would blur what it sees, so it gets eight."""
    encoder, config, held = loaded.module, loaded.module.config, dict(loaded.tensors)
    values = {key: getattr(config, name) for name, key in GGUF_KEYS.items()}
    values |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3, "spatial_merge_size": config.merge}
    values["preproc_image_size"] = config.longest_edge or 4 * config.image_size
    frames, table = held.pop(f"{PATCHES}.frames"), held[POSITIONS]
    held |= dict(zip((PATCHES, f"{PATCHES}.1"), frames, strict=False)) | {POSITIONS: decode(table.type, table.read())}
    if isinstance(encoder, Gemma3Encoder):
        held[PROJECTION] = decode("F32", held[PROJECTION].read()).T
        held["mm.soft_emb_norm.weight"] = held["mm.soft_emb_norm.weight"] + 1
    if isinstance(encoder, Gemma4Encoder):  # llama.cpp centres its pixels in the graph.
        held[POSITIONS] = held[POSITIONS].reshape(2, -1, config.hidden_size)
        values |= {"image_mean": [0.0] * 3, "image_std": [1.0] * 3, "image_size": 224}
    tensors = [
        typed(Tensor(name, (each.rows, each.columns), each), "Q8_0" if type == "Q4_0" else type)
        if isinstance(each, Matrix)
        else float_tensor(stored_name(name), each)
        for name, each in held.items()
    ]
    kind = {"clip.has_vision_encoder": True, "clip.projector_type": encoder.projector_type, "clip.use_gelu": True}
    own = {f"clip.vision.{key}": value for key, value in values.items()}
    write_gguf(path, "clip", {"general.type": "mmproj", "general.name": general["general.name"]} | kind | own, tensors)
