"""Finds a model's image encoder, in its own safetensors or in an mmproj GGUF, and pairs it with its tensors."""

import dataclasses
import math
import re
from typing import Any

import numpy as np

from jaxspec.checkpoints import Checkpoint, open_checkpoint
from jaxspec.checkpoints.choosing import encoder_beside
from jaxspec.checkpoints.hub_names import parse_hub_name
from jaxspec.checkpoints.loading import architecture_of
from jaxspec.checkpoints.parameters import Loaded
from jaxspec.checkpoints.settings import Settings, blaming
from jaxspec.checkpoints.tensor_reader import TensorReader
from jaxspec.errors import InputError, named
from jaxspec.files import read_optional_json
from jaxspec.models.gguf_table import GgufTable
from jaxspec.models.layers.linear import Embedding, Linear
from jaxspec.models.layers.norm import RMSNorm
from jaxspec.models.modules import own_variables, walk
from jaxspec.models.vision.encoder import Encoder, VisionConfig
from jaxspec.models.vision.gemma import Gemma3Encoder, Gemma4Encoder
from jaxspec.models.vision.qwen3_5 import Qwen3_5Encoder
from jaxspec.models.vision.smolvlm import SmolVlmEncoder
from jaxspec.ops.matrix import Matrix

# By config.json's `model_type`, and by a GGUF's `general.architecture`.
_ENCODERS: dict[str, type[Encoder]] = {
    **dict.fromkeys(("idefics3", "smolvlm", "llama"), SmolVlmEncoder),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen35", "qwen35moe"), Qwen3_5Encoder),
    **{"gemma3": Gemma3Encoder, "gemma4": Gemma4Encoder},
}
GGUF_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "layer_norm_eps": "attention.layer_norm_epsilon",
    "patch_size": "patch_size",
    "image_size": "image_size",
    "text_width": "projection_dim",
    "merge": "projector.scale_factor",
    "longest_edge": "preproc_image_size",
    "least_pixels": "image_min_pixels",
    "most_pixels": "image_max_pixels",
}
PATCHES, POSITIONS, PROJECTION = "v.patch_embd.weight", "v.position_embd.weight", "mm.input_projection.weight"
_USUAL_MERGE = {SmolVlmEncoder: 4, Qwen3_5Encoder: 2, Gemma3Encoder: 4, Gemma4Encoder: 3}


def has_own_encoder(model: Checkpoint) -> bool:
    has_tensors = any(re.search(r"vision_(model|tower)\.|visual\.", name) for name in model.tensors)
    return "vision_config" in model.config and architecture_of(model) in _ENCODERS and has_tensors


def encoder_files(model: Checkpoint, mmproj: Any = None, may_fetch: bool = True) -> Checkpoint | None:
    if mmproj is not None:
        return open_checkpoint(mmproj, vet=None)
    if has_own_encoder(model):
        return model
    if model.format != "gguf" or architecture_of(model) not in _ENCODERS:
        return None
    path, hub_name = model.files[0], parse_hub_name(model.name)
    if hub_name:
        from jaxspec.checkpoints.hub import encoder_in_repository

        found = encoder_in_repository(hub_name, path.name, may_fetch)
        return open_checkpoint(found, vet=None) if found else None
    name = encoder_beside(path.name, [each.name for each in path.parent.glob("*")])
    return open_checkpoint(path.with_name(name), vet=None) if name else None


def no_encoder(model: Checkpoint) -> InputError:
    remedy = "Leave the image out, or use SmolVLM, Qwen3.5, Qwen3.6, Gemma 3 or Gemma 4."
    if model.format == "gguf" and architecture_of(model) in _ENCODERS:
        remedy = (
            f"If its repository has an mmproj file, fetch that with jaxspec pull, put it beside the model, or name it "
            f"with {named('mmproj')}. Otherwise leave the image out."
        )
    return InputError(f"This model has no image encoder. {remedy}", "prompt", "no_encoder")


def stored_name(parameter: str) -> str:
    return re.sub(r"_((in|out)put_m(in|ax))$", r".\1", parameter)


def load_encoder(files: Checkpoint, model: Checkpoint, text_width: int) -> Loaded[Encoder]:
    """The tensors have `PATCHES` as a matrix, and under `PATCHES` + ".frames" as an mmproj holds it."""
    kind, is_gguf = _ENCODERS.get(architecture_of(model)), files.format == "gguf"
    stated = files.config.get("clip.vision.projector_type", files.config.get("clip.projector_type"))
    if kind is None or (stated != kind.projector_type if is_gguf else files is not model):
        raise InputError(f"{files.name} is no image encoder that jaxspec can run with this model. Use the model's own.")
    files = dataclasses.replace(files, tensors=_in_order(files) if is_gguf else _renamed(files, kind))
    reader = TensorReader(files, GgufTable("clip", {}))
    values = _gguf_values(files) if is_gguf else _published_values(files, text_width)
    values |= {"is_clipped": reader.has("v.blk.0.attn_q.input_min"), "standardize": reader.has("v.std_bias")}
    with blaming(files.name):
        values["merge"] = values["merge"] or _USUAL_MERGE[kind]
        if kind is not SmolVlmEncoder:  # The table's own size says what it covers.
            entries = reader.shape(POSITIONS)[-2]
            values["image_size"] = (values["patch_size"] or 0) * (
                entries if kind is Gemma4Encoder else math.isqrt(entries)
            )
        values["most_pixels"] = min(values.get("most_pixels") or math.inf, VisionConfig.most_pixels)
        encoder = kind(VisionConfig(**values), rngs=None)
    if encoder.config.text_width != text_width or any("deepstack" in name for name in files.tensors):
        raise InputError(f"{files.name} is the encoder of another model. Name this one's with {named('mmproj')}.")
    frames = _frames(reader, encoder)
    tensors: dict[str, Any] = {
        PATCHES: Matrix.of_floats(frames.sum(0).reshape(frames.shape[1], -1)),
        f"{PATCHES}.frames": frames,
    }
    for prefix, layer in walk(encoder):
        for name, variable in own_variables(layer).items():
            if prefix + name != PATCHES:
                tensors[prefix + name] = _read(reader, encoder, prefix + name, layer, variable.shape)
    return Loaded(encoder, tensors)


def _read(reader: TensorReader, encoder: Encoder, name: str, layer: Any, shape: tuple[int, ...]) -> Any:
    if name == PROJECTION and isinstance(encoder, Gemma3Encoder):
        return Matrix.of_floats(reader.values(name, *shape[::-1]).T)
    if name == POSITIONS and isinstance(encoder, Gemma4Encoder):
        return reader.matrix(name, 2, shape[0] // 2, shape[1])
    if isinstance(layer, Linear | Embedding) and len(shape) == 2:
        return reader.matrix(name, *shape)
    is_scalar = reader.shape(name := stored_name(name)) == ()
    values = reader.values(name, *(() if is_scalar else shape)).reshape(shape)
    return values - layer.offset if isinstance(layer, RMSNorm) and reader.from_gguf else values


def _frames(reader: TensorReader, encoder: Encoder) -> np.ndarray:
    """The first layer as [frames, width, 3, patch, patch]. Qwen's takes two frames, which for an image are alike."""
    width, patch = encoder.config.hidden_size, encoder.config.patch_size
    if reader.from_gguf:
        names = [PATCHES, f"{PATCHES}.1"][: 1 + isinstance(encoder, Qwen3_5Encoder)]
        return np.stack([reader.values(name, width, 3, patch, patch) for name in names])
    if isinstance(encoder, Qwen3_5Encoder):
        return np.moveaxis(reader.values(PATCHES, width, 3, 2, patch, patch), 2, 0)
    if isinstance(encoder, Gemma4Encoder):
        return np.moveaxis(reader.values(PATCHES, width, 3 * patch**2).reshape(1, width, patch, patch, 3), 4, 2)
    return reader.values(PATCHES, width, 3, patch, patch)[None]


def _renamed(files: Checkpoint, kind: type[Encoder]) -> dict[str, Any]:
    tensors = {}
    for name, tensor in files.tensors.items():
        for pattern, replacement in kind.published_names.items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    return tensors


def _in_order(files: Checkpoint) -> dict[str, Any]:
    """Older files call the MLP's first layer down, and its second up."""
    bias, width = files.tensors.get("v.blk.0.ffn_down.bias"), files.config.get("clip.vision.embedding_length")
    if bias is None or bias.shape == (width,):
        return files.tensors
    other = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
    return {
        re.sub("ffn_up|ffn_down", lambda found: other[found[0]], name): each for name, each in files.tensors.items()
    }


def _gguf_values(files: Checkpoint) -> dict[str, Any]:
    values = {name: files.config.get(f"clip.vision.{key}") for name, key in GGUF_KEYS.items()}
    return values | {"merge": values["merge"] or files.config.get("clip.vision.spatial_merge_size")}


def _published_values(files: Checkpoint, text_width: int) -> dict[str, Any]:
    assert files.folder
    outer = Settings(files.config, files.name)
    vision, processor = outer.section("vision_config"), read_optional_json(files.folder / "preprocessor_config.json")
    nested = Settings(read_optional_json(files.folder / "processor_config.json"), files.name).section("image_processor")
    size = nested.over(processor).section("size")
    vision.require("hidden_act", "gelu_pytorch_tanh")
    text = outer.section("text_config").section("rope_parameters", "rope_scaling")
    if max(sections := text.items("mrope_section") or [0]) - min(sections) > 1:
        raise text.invalid("mrope_section", "three level shares, to read images")
    values = {name: vision.get(name) for name in GGUF_KEYS} | {"text_width": text_width}
    values["merge"] = outer.get("scale_factor") or vision.get("spatial_merge_size") or vision.get("pooling_kernel_size")
    values["layer_norm_eps"] = vision.get("layer_norm_eps", vision.get("rms_norm_eps"))
    if tokens := outer.get("mm_tokens_per_image"):
        values["merge"] = vision.size("image_size") // vision.size("patch_size") // math.isqrt(tokens)
    if "depth" in vision.table:
        values |= {"num_hidden_layers": vision.get("depth"), "num_attention_heads": vision.get("num_heads")}
        return values | {"least_pixels": size.get("shortest_edge"), "most_pixels": size.get("longest_edge")}
    # SmolVLM's files leave out what equals transformers' defaults.
    defaults = {"intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 16, "hidden_size": 1152}
    return (
        values
        | {name: vision.get(name, usual) for name, usual in defaults.items()}
        | {"longest_edge": size.get("longest_edge")}
    )
